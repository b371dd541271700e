"""Edge cases, NumPy's rules for indices and dtypes, and mistakes that are refused at once."""

import itertools
import math
import operator

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import glovebox as gb
from glovebox.core.secret import as_secret
from glovebox.core.types import DTYPES
from glovebox.core.widening import widen


@pytest.fixture(params=["float32", "float64"])
def run(box, request):
    """A function's value at x, and the gradient of its sum."""

    def value_and_gradient(function, values):
        y = function(x := box.encrypt(np.array(values, request.param)))
        return box.decrypt([y, gb.grad(gb.sum(y), x)])

    return value_and_gradient


def test_sigmoid_at_its_extremes(run):
    y, gradient = run(gb.nn.sigmoid, [-1000, -10, 0, 10, 1000])
    assert_allclose(y, [0, 4.539787e-5, 0.5, 0.9999546, 1], rtol=1e-6)
    assert np.isfinite(gradient).all()
    assert gradient[2] == 0.25


def test_relu_is_exact_and_flat_at_zero(run):
    y, gradient = run(gb.nn.relu, [-40, -0.25, 0, 0.25, 40])
    assert (y.tolist(), gradient.tolist()) == ([0, 0, 0, 0.25, 40], [0, 0, 0, 1, 1])


def test_softmax_of_large_logits(run):
    y, _ = run(gb.nn.softmax, [[1000, 1000, -1000], [-1e4, 0, 1]])
    assert_allclose(y, [[0.5, 0.5, 0], [0, 0.268941, 0.731059]], atol=1e-6)


def test_sigmoid_cross_entropy_of_a_hopeless_logit(run):
    assert run(lambda x: gb.nn.sigmoid_cross_entropy_with_logits(1, x), -1e4) == [1e4, -1]


def test_repeated_indices_add_their_gradients(run):
    assert run(lambda x: gb.take(x, [0, 0, 3]), [1, 2, 3, 4])[1].tolist() == [2, 0, 0, 1]


def test_a_broadcast_operand_sums_its_gradient(run):
    x = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
    assert run(lambda w: x * w, [[1, 1]])[1].tolist() == [[9, 12]]
    assert run(lambda w: x * w, [[1], [1], [1]])[1].tolist() == [[3], [7], [11]]


def test_cross_entropy_with_an_integer_label(run):
    y, gradient = run(lambda x: gb.nn.sparse_softmax_cross_entropy_with_logits([2], x), [[1, 2, 3]])
    assert_allclose(y, [0.407606], atol=1e-6)
    assert_allclose(gradient, [[0.090031, 0.244728, -0.334759]], atol=1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gb.abs, tf.abs),
        (gb.max, tf.reduce_max),
        (gb.min, tf.reduce_min),
        (gb.prod, tf.reduce_prod),
        (lambda x: gb.prod(x[1:]), lambda x: tf.reduce_prod(x[1:])),
        (lambda x: gb.maximum(x, 0), lambda x: tf.maximum(x, 0)),
        (lambda x: gb.minimum(2, x), lambda x: tf.minimum(2.0, x)),
        (lambda x: gb.clip(x, 0, 2), lambda x: tf.clip_by_value(x, 0, 2)),
        (lambda x: x**2, lambda x: x**2),
        (lambda x: x * gb.stop_gradient(x), lambda x: x * tf.stop_gradient(x)),
        (gb.nn.elu, tf.nn.elu),
        (gb.nn.selu, tf.nn.selu),
        (gb.nn.leaky_relu, tf.nn.leaky_relu),
        (lambda x: gb.nn.softplus(x * 500), lambda x: tf.nn.softplus(x * 500)),
        (lambda x: gb.nn.elu(x * 500), lambda x: tf.nn.elu(x * 500)),
        (
            lambda x: gb.nn.max_pool(x[None, :, None], 2, 1, "SAME"),
            lambda x: tf.nn.max_pool(x[None, :, None], 2, 1, "SAME"),
        ),
    ],
)
def test_ties_kinks_and_zeros_go_as_in_tensorflow(run, ours, theirs):
    values = [0.0, 0.0, 2.0, 2.0, -1.0, -1.0]
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(values))
        y = theirs(x)
    for found, expected in zip(run(ours, values), (y, tape.gradient(y, x)), strict=True):
        assert_allclose(found, expected, rtol=1e-6, atol=1e-38)  # TensorFlow ran in float32.


def test_log_loss_equals_tensorflows(box):
    labels, p, weights = np.float32([[0, 1, 1], [0, 0.3, 1], [2, 1, 0.5]])
    expected = tf.compat.v1.losses.log_loss(labels, p, weights)
    assert_allclose(box.decrypt(gb.nn.log_loss(labels, box.encrypt(p), weights)), expected, 1e-6)


def test_the_error_function_is_exact_over_its_whole_range(box):
    x = np.concatenate([np.linspace(-7, 26, 4001), np.logspace(-300, 0, 100), [0, np.inf, -np.inf]])
    for name, tolerance in (("erf", 2e-14), ("erfc", 2e-13)):
        found = box.decrypt(gb.core.registry.FUNCTIONS[name](box.encrypt(x)))
        assert_allclose(found, list(map(getattr(math, name), x)), rtol=tolerance)
    single = x.astype(np.float32)
    flushed = np.where(abs(single) < np.finfo(np.float32).tiny, 0, single)
    assert_allclose(box.decrypt(gb.erf(single)), list(map(math.erf, flushed)), 5e-7)


def test_long_float32_sums_do_not_drift(box):
    x = box.encrypt(np.full((2_000_000, 2), 0.1, np.float32))
    mean, running = box.decrypt([gb.mean(x, 0), gb.cumsum(x, 0)[-1]])
    assert_allclose([mean, running], [[0.1] * 2, [200_000] * 2], rtol=1e-6)


def test_the_documented_values_of_undefined_cases(box):
    ids, rows = box.encrypt([-9, -1, 1, 2, 2**62]), np.array([[1.0, 2], [3, 4]])
    cases = [
        (gb.take(rows[0], ids), [0, 2, 2, 0, 0]),
        (gb.nn.embedding_lookup(rows, ids)[:, 0], [0, 0, 3, 0, 0]),
        (as_secret(rows)[0, ids], [0, 2, 2, 0, 0]),
        (as_secret(rows)[ids * 0, ids], [0, 2, 2, 0, 0]),
        (gb.one_hot(ids, 2).sum(1), [0, 0, 1, 0, 0]),
        (ids // 0 + ids % 0, [0] * 5),
        (gb.power([2, 1, -1, -1, 0], box.encrypt([-1, -2, -2, -3, -1])), [0, 1, 1, -1, 0]),
        (box.encrypt([np.nan, np.inf, -1e30, -1.9]).astype("int32"), [0, 2**31 - 1, -(2**31), -1]),
        (gb.sort(box.encrypt([np.nan, 1, -np.inf])), [-np.inf, 1, np.nan]),
        (gb.mean(box.encrypt(np.zeros(0))), np.nan),
        (
            gb.nn.sparse_softmax_cross_entropy_with_logits(ids, np.zeros((5, 2))) / math.log(2),
            [np.nan, np.nan, 1, np.nan, np.nan],
        ),
    ]
    for secret, expected in cases:
        assert_array_equal(box.decrypt(secret), expected)


def test_where_keeps_the_other_sides_nan_out(run):
    y, gradient = run(lambda x: gb.where(gb.isnan(x), 0, x) * 2, [np.nan, 3])
    assert (y.tolist(), gradient.tolist()) == ([0, 6], [0, 2])


INDEX_PARTS = [
    *(0, -1, None, ..., slice(None), slice(1, None), slice(None, None, -2), slice(5, 9)),
    *([2, 0, -1], np.array([[1], [0]]), np.array(1), [], np.array([True, False, True])),
    np.eye(3, dtype=bool),
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(INDEX_PARTS), max_size=4).map(tuple), st.booleans())
def test_indexing_follows_numpy(box, index, secretly):
    def hide(part):
        is_ids = isinstance(part, np.ndarray) and part.dtype != bool
        return box.encrypt(part) if secretly and is_ids else part

    x = np.arange(81.0).reshape(3, 3, 3, 3)
    try:
        expected = x[index]
    except IndexError:
        with pytest.raises(gb.ShapeError):
            as_secret(x)[index]
    else:
        found = box.decrypt(as_secret(x)[tuple(map(hide, index))])
        assert_array_equal(found, np.asarray(expected), strict=True)


OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "and_",
    "or_",
    "xor",
    "matmul",
]


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_promote_as_numpy_does(box, name):
    apply, arrays = getattr(operator, name), [np.array([3, 1], dtype) for dtype in DTYPES]
    others = [*arrays, 3, 2.5, True, np.float32(2), np.int8(2), [1, 2]]
    for a, b, flipped in itertools.product(arrays, others, (False, True)):
        order = slice(None, None, -1 if flipped else 1)
        try:
            expected = np.asarray(apply(*(a, b)[order]))
        except (TypeError, ValueError):
            with pytest.raises(gb.ShapeError):
                apply(*(as_secret(a), b)[order])
            continue
        found = box.decrypt(apply(*(as_secret(a), b)[order]))
        assert found.dtype == widen(expected.dtype), (a, b)
        assert_allclose(found.astype(float), expected, rtol=1e-6)


def test_an_integer_compares_with_a_python_number_beyond_its_range(box):
    assert box.decrypt(box.encrypt(np.int32([5])) < 2**40).tolist() == [True]


def test_numpys_own_functions_and_the_methods_work(box):
    def story(x):
        y = np.exp(np.abs(-x)).T.reshape(-1, 2).astype(np.float32)
        joined = np.concatenate([y, np.where(y > 3, y, 0)], axis=1)
        return [np.sum(joined, axis=0), joined.mean(1), joined.argmax(), np.maximum(1, x), *x]

    x = np.arange(6.0).reshape(2, 3)
    for found, expected in zip(box.decrypt(story(box.encrypt(x))), story(x), strict=True):
        assert_allclose(found, expected, rtol=1e-6)


X, IDS = as_secret(np.zeros((2, 3), np.float32)), as_secret(np.zeros(2, np.int32))
IMAGE = as_secret(np.zeros((1, 4, 4, 3), np.float32))
MISTAKES = {
    r"add\(float32 \(2, 3\), int32 \(2,\)\): shapes \(2, 3\) and \(2,\) do not": lambda: X + IDS,
    r"matmul\(float32 \(2, 3\), float32 \(2, 3\)\): .*3 columns .* 2 rows": lambda: X @ X,
    r"sum\(float32 \(2, 3\)\): axis 2 is out of range": lambda: gb.sum(X, 2),
    r"mean\(.*\): axes .* twice": lambda: gb.mean(X, (0, -2)),
    r"max\(float32 \(0, 3\)\): an empty axis": lambda: gb.max(X[:0], 0),
    r"reshape\(float32 \(2, 3\)\): cannot reshape \(2, 3\) to \(4, -1\)": lambda: X.reshape(4, -1),
    r"reshape\(.*plain integer, not Secret": lambda: X.reshape(IDS[0], -1),
    r"transpose\(.*each of 2 axes": lambda: gb.transpose(X, [0]),
    r"concatenate\(.*\(2, 3\) and \(3, 2\) may differ only": lambda: gb.concatenate([X, X.T]),
    r"stack\(.*same shape": lambda: gb.stack([X, IDS]),
    r"split\(.*3 does not split into 2": lambda: gb.split(X, 2, 1),
    r"pad\(.*negative": lambda: gb.pad(X, -1),
    r"take\(.*indices must be integers, not float32": lambda: gb.take(X, X),
    r"take\(.*outside an axis of 6": lambda: gb.take(X, [6]),
    r"getitem\(.*index 2 is outside": lambda: X[2],
    r"getitem\(.*secret mask.*gb\.where": lambda: X[X > 0],
    r"getitem\(.*slice takes plain integers": lambda: X[: IDS[0]],
    r"one_hot\(float32 \(2, 3\)\).*astype": lambda: gb.one_hot(X, 3),
    r"einsum\(.*sizes 3 and 2": lambda: gb.einsum("ij,jk", X, X),
    r"astype\(.*float16 is not supported": lambda: X.astype("float16"),
    r"negative\(bool \(2, 3\)\).*astype": lambda: -(X > 0),
    r"add\(.*expected numbers": lambda: X + "1",
    r"add\(.*expected numbers.*complex": lambda: X + 1j,
    r"log_loss\(.*labels' shape \(2,\) must equal": lambda: gb.nn.log_loss(IDS, X[:, :1]),
    r"log_loss\(.*reduction must be": lambda: gb.nn.log_loss(X, X, reduction="avg"),
    r"dropout\(.*rate must be": lambda: gb.nn.dropout(X, 1.0),
    r"conv2d\(.*3 channels do not fit": lambda: gb.nn.conv2d(
        IMAGE, np.ones((2, 2, 2, 4)), 1, "SAME"
    ),
    r"conv2d\(.*window of 5 does not": lambda: gb.nn.conv2d(
        IMAGE, np.ones((5, 5, 3, 1)), 1, "VALID"
    ),
    r"max_pool\(.*padding must be": lambda: gb.nn.max_pool(IMAGE, 2, 2, "FULL"),
    r"grad: y must be a scalar, got shape \(2, 3\)": lambda: gb.grad(X, [X]),
    r"grad: only floats": lambda: gb.grad(X.sum(), [IDS]),
    r"grad: expected a Secret, got ndarray": lambda: gb.grad(X.sum(), [np.ones(3)]),
}


@pytest.mark.parametrize(("message", "mistake"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_is_refused_when_recorded_with_the_ops_name_and_shapes(message, mistake):
    with pytest.raises(gb.ShapeError, match=f"^{message}"):
        mistake()


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [
        (bool, "gb.where"),
        (float, "box.decrypt"),
        (np.asarray, "gb.tensorflow.function"),
        (tf.nn.relu, "gb.tensorflow.function"),
        (lambda x: tf.keras.layers.Dense(3)(x), "gb.tensorflow.function"),
        (np.median, "compose it"),
        (lambda x: operator.iadd(np.ones(3), x), "array = array"),
        (lambda x: operator.setitem(x, 0, 1), "immutable"),
    ],
)
def test_treating_a_secret_as_plain_names_the_remedy(misuse, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        misuse(X)


def test_options_that_change_nothing_are_taken_and_the_others_refused(box):
    x = box.encrypt([[3.0, 1, 2]])
    found = [np.clip(x, a_min=1.5, a_max=2), np.argsort(x, kind="stable"), gb.nn.relu(x, name="a")]
    assert_array_equal(box.decrypt(found), [[[2, 1.5, 2]], [[1, 2, 0]], [[3, 1, 2]]])
    assert gb.nn.embedding_lookup([x.T], [0, 0]).shape == (2, 1)
    assert gb.nn.max_pool2d(IMAGE, 2, 2, "SAME", data_format="NHWC").shape == (1, 2, 2, 3)
    with pytest.raises(gb.ShapeError, match="data_format can only be"):
        gb.nn.max_pool2d(IMAGE, 2, 2, "SAME", data_format="NCHW")
    with pytest.raises(gb.ShapeError, match="order can only be"):
        np.reshape(x, (3, 1), order="F")
