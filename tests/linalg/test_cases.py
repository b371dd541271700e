"""Hard cases, for arrays, Secrets and TensorFlow tensors alike."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import glovebox as gb
from glovebox import linalg
from glovebox.core import tree
from glovebox.core.lower import lower
from glovebox.primitives import factorizations

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=["array", "secret", "tensor", "graph"])
def on(request, box):
    """Runs a function on one kind of operand, and gives arrays."""

    def run(function, *arrays):
        arrays = list(map(np.asarray, arrays))
        if request.param == "array":
            return function(*arrays)
        if request.param == "secret":
            return box.decrypt(function(*map(box.encrypt, arrays)))
        if request.param == "graph":
            specs = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in arrays]
            function = tf.function(function, input_signature=specs, autograph=False)
        return tree.map_leaves(lambda y: y.numpy(), function(*map(tf.constant, arrays)))

    return run


@pytest.fixture(params=["secret", "tensor"])
def gradient(request, box):
    def of(function, a):
        if request.param == "secret":
            x = box.encrypt(np.array(a, float))
            return box.decrypt(gb.grad(function(gb, x), x))
        with tf.GradientTape() as tape:
            y = function(tf.experimental.numpy, x := tf.Variable(a, dtype=tf.float64))
        return tape.gradient(y, x).numpy()

    return of


def test_singular_matrices(on):
    for a in (np.ones((4, 4)), np.zeros((2, 2)), np.full((30, 30), 49, np.float32)):
        assert tuple(on(linalg.slogdet, a)) == (0, -np.inf)
        assert on(linalg.det, a) == 0
        logdet, inverse = on(linalg.logdet_inverse, a)
        assert logdet == -np.inf
        assert np.isnan(inverse).all()


def test_signs_and_logs(on):
    found = on(linalg.slogdet, [[[2, 1], [4, 3]], [[0, 2], [3, 0]]])
    assert found.sign.tolist() == [1, -1]
    assert_allclose(found.logabsdet, [0.693147, 1.791759], atol=1e-6)
    assert found.logabsdet.dtype == np.float64


@pytest.mark.parametrize("index", [0, 1])
def test_the_gradient_of_the_log_is_the_inverse_transposed(gradient, index):
    function = (lambda m, a: linalg.logdet_inverse(a)[0], lambda m, a: linalg.slogdet(a)[1])[index]
    assert_allclose(gradient(function, [[2, 1], [4, 3]]), [[1.5, -2], [-0.5, 1]])


def test_the_gradient_of_det_at_a_singular_matrix_is_its_cofactors(gradient):
    assert_array_equal(gradient(lambda m, a: linalg.det(a), [[1, 2], [2, 4]]), [[4, -2], [-2, 1]])
    stack = [[[0, 1], [0, 0]], [[0, 0], [0, 0]], [[2, 1], [4, 3]]]
    found = gradient(lambda m, a: m.sum(linalg.det(a) * np.array([1.0, 2, 3])), stack)
    assert_allclose(found, [[[0, 0], [-1, 0]], [[0, 0], [0, 0]], [[9, -12], [-3, 6]]])


def test_a_determinant_far_outside_the_range_of_float32(on):
    a = np.float32([0.001, 1000])[:, None, None] * np.eye(200, dtype=np.float32)
    sign, log = on(linalg.slogdet, a)
    assert (sign.tolist(), log.dtype) == ([1, 1], np.float32)
    assert_allclose([log, on(linalg.logdet_inverse, a)[0]], [[-1381.551, 1381.551]] * 2, atol=5e-4)
    assert on(linalg.det, a).tolist() == [0, np.inf]


def test_nan_in_each_place(on):
    a = np.where(np.eye(4, dtype=bool), np.nan, [2, 1, 4, 3]).reshape(4, 2, 2)
    for function in (linalg.slogdet, linalg.logdet_inverse, linalg.det, linalg.inv):
        assert all(np.isnan(y).all() for y in tree.leaves(on(function, a)))


def test_a_singular_matrix_spoils_only_its_own_result_and_gradient(on, gradient):
    eye = np.eye(3)
    a = np.array([2 * eye, np.ones((3, 3)), 4 * eye])
    assert_array_equal(on(linalg.inv, a), [eye / 2, eye * np.nan, eye / 4])
    found = gradient(lambda m, a: m.sum(linalg.inv(a) * eye), a)
    assert_array_equal(found, [-eye / 4, eye * np.nan, -eye / 16])


@pytest.mark.parametrize("shape", [(0, 0), (3, 0, 0), (0, 3, 3)])
def test_empty_shapes(on, shape):
    a = np.zeros(shape)
    assert_array_equal(on(linalg.slogdet, a), np.linalg.slogdet(a), strict=True)
    assert_array_equal(on(linalg.det, a), np.ones(shape[:-2]), strict=True)
    assert_array_equal(on(linalg.logdet_inverse, a)[0], np.zeros(shape[:-2]), strict=True)
    for function in (linalg.inv, linalg.cholesky, lambda a: linalg.solve(a, a)):
        assert on(function, a).shape == shape


def test_choleskys_gradient_is_symmetric(on, gradient):
    a = [[4.0, 2], [2, 3]]
    assert_allclose(2 * np.log(np.diag(on(linalg.cholesky, a))).sum(), 2.079442, atol=1e-6)
    found = gradient(lambda m, a: 2 * m.log((f := linalg.cholesky(a))[0, 0] * f[1, 1]), a)
    assert_allclose(found, [[0.375, -0.25], [-0.25, 0.5]])


def test_solve_takes_only_a_one_dimensional_right_side_for_a_vector(on):
    a, b = np.array([2 * np.eye(2), 4 * np.eye(2)]), np.array([[2.0, 4], [8, 12]])
    assert_array_equal(on(linalg.solve, a, b), [b / 2, b / 4])
    assert_array_equal(on(linalg.solve, a, b[0]), [[1, 2], [0.5, 1]])


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_what_is_no_square_matrix_is_refused(box, shape):
    for wrap in (np.asarray, box.encrypt, tf.constant):
        with pytest.raises(gb.ShapeError, match=r"slogdet\(float64 \(.*(square|matrices)"):
            linalg.slogdet(wrap(np.ones(shape)))
    program = [[["float64", shape]], [["slogdet", [], [0]]], [1]]
    request = {"type": "run", "program": -1, "define": program, "inputs": [], "keep": []}
    with pytest.raises(gb.ShapeError, match="slogdet"):
        box._session.request(request)
    assert box.decrypt(np.linalg.det(box.encrypt(np.eye(2)))) == 1


def test_any_strides_and_mixed_operands(box):
    random = np.random.default_rng(0)
    whole = random.normal(size=(4, 6, 10, 5))
    unaligned = np.ndarray((5, 5), float, bytearray(201), offset=1)
    unaligned[...] = whole[0, 0, :5]
    square = whole[::-1, ::2, ::2]
    views = [square, square.mT, np.broadcast_to(square[0, 0], (3, 5, 5)), unaligned]
    for a in [*views, square.astype(">f8"), np.asfortranarray(square)]:
        before = a.copy()
        assert_allclose(linalg.inv(a), np.linalg.inv(a), rtol=1e-9)
        assert_array_equal(a, before)
    b = random.normal(size=(3, 5, 2)).astype(np.float32)
    for found in (
        box.decrypt(linalg.solve(square, box.encrypt(b))),
        linalg.solve(tf.constant(square), b),
    ):
        assert_allclose(found, np.linalg.solve(square, b), rtol=1e-9, strict=True)


def test_the_gradient_reuses_the_one_factorization(box, monkeypatch):
    logdet, inverse = linalg.logdet_inverse(x := box.encrypt(np.eye(3)))
    program, _ = lower([logdet, gb.grad(logdet + inverse.sum(), x)])
    assert [op.name for op, _ in program.instructions].count("logdet_inverse") == 1
    names = {op.name for op, _ in lower([gb.grad(logdet, x)]).program.instructions}
    assert names.isdisjoint(["matmul", "inv"])

    calls, factor = [], factorizations._invert
    monkeypatch.setattr(factorizations, "_invert", lambda *a: calls.append(a) or factor(*a))
    with tf.GradientTape() as tape:
        logdet, inverse = linalg.logdet_inverse(a := tf.Variable(tf.eye(3)))
    assert_array_equal(tape.gradient([logdet, inverse], a), np.eye(3) - 1)
    assert len(calls) == 1


def all_of(m, a):
    spd = a @ tf.linalg.matrix_transpose(a)
    factor = m.cholesky(spd)
    if m is linalg:
        logdet, inverse = m.logdet_inverse(a)
        triangular = m.solve_triangular(factor, a, lower=True)
    else:
        logdet, inverse, triangular = (
            tf.math.log(abs(m.det(a))),
            m.inv(a),
            m.triangular_solve(factor, a),
        )
    parts = [inverse * logdet[:, None, None], triangular, m.solve(spd, a), m.inv(spd), m.det(a)]
    return sum(tf.reduce_sum(tf.sin(part)) for part in parts)


@pytest.mark.parametrize("graph", [False, True])
def test_two_orders_of_gradients_for_tensorflows_tensors(graph):
    def two_orders(m, a):
        with tf.GradientTape() as outer:
            outer.watch(a)
            with tf.GradientTape() as inner:
                inner.watch(a)
                y = all_of(m, a)
            first = inner.gradient(y, a)
            size = tf.reduce_sum(first**2)
        return y, first, outer.gradient(size, a)

    ours = lambda a: two_orders(linalg, a)  # noqa: E731
    if graph:
        ours = tf.function(ours, [tf.TensorSpec([None, 3, 3], tf.float64)], autograph=False)
    a = tf.constant(np.random.default_rng(0).normal(size=(4, 3, 3)) / 2 + 2 * np.eye(3))
    for found, expected in zip(ours(a), two_orders(tf.linalg, a), strict=True):
        assert_allclose(found, expected, rtol=1e-8)


def test_arrays_need_neither_tensorflow_nor_an_enclave():
    code = (
        "import sys; sys.modules['keras'] = None; import glovebox as gb;"
        "print(gb.linalg.det([[2, 1], [4, 3]]), {'tensorflow', 'glovebox.client'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2.0 set()\n"


def test_lists_of_tensors_give_tensors():
    with tf.GradientTape() as tape:
        x = tf.Variable(2.0)
        y = linalg.solve([x * tf.eye(2)], [x * x, x])
    assert (y.numpy().tolist(), float(tape.gradient(y, x))) == ([[2, 1]], 1)


def test_without_the_core_the_first_use_says_that_it_is_slow():
    code = (
        "import sys; sys.modules['glovebox._native'] = None; import glovebox as gb;"
        "print(gb.linalg.det([[2, 1], [4, 3]]), gb.linalg.det([[5]]))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr.count("gb.linalg is slow")) == ("2.0 5.0\n", 1)
