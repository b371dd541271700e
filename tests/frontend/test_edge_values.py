"""Traced ops give TensorFlow's results for NaN, infinities, odd indices and narrow integers."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from twins import rows

import glovebox as gb

m, raw, nan, inf = tf.math, tf.raw_ops, np.nan, np.inf
FLOATS = np.float32([nan, inf, -inf, 0, 1, -1, 0.1, -0.1, 0.5, 2.5, 89.2, -89.2, 3e38, 1e-30])
INTEGERS = np.int32([1, -1, 2, -2, 7, -7, 200, 2**31 - 1, -(2**31) + 1, -(2**31)])


def combinations(values, count):
    return np.array(list(itertools.product(values, repeat=count))).T.copy()


def secretly(box, function, *inputs):
    return box.decrypt(gb.tensorflow.function(function)(*map(box.encrypt, inputs)))


def check(box, function, *inputs):
    expected = tf.nest.flatten(function(*map(tf.constant, inputs)))
    found = tf.nest.flatten(secretly(box, function, *inputs))
    for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if theirs.dtype.is_floating:
            np.testing.assert_allclose(ours, theirs, 2e-5, 2e-6, err_msg=str(place), strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=str(place))


def check_with_gradients(box, function, *inputs):
    tensors = list(map(tf.constant, inputs))
    floats = [x for x in tensors if x.dtype.is_floating]

    def gradients(run):
        with tf.GradientTape() as tape:
            tape.watch(floats)
            weighted = [y * rows(*y.shape) for y in tf.nest.flatten(run(*tensors))]
        return tape.gradient(weighted, floats, unconnected_gradients="zero")

    check(box, function, *inputs)
    found = gradients(lambda *xs: secretly(box, function, *xs))
    for ours, theirs in zip(found, gradients(function), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_functions_of_one_float(box):
    names = "Ceil Cosh Erf Erfc Expm1 Floor Log1p Reciprocal Round Rsqrt Sign Sinh Tan Tanh"
    check(box, lambda x: [getattr(raw, name)(x=x) for name in names.split()], FLOATS)


def test_functions_of_two_floats(box):
    names = "DivNoNan FloorDiv FloorMod Maximum Minimum MulNoNan Pow Xdivy Xlog1py Xlogy"
    pairs = combinations(FLOATS, 2)
    check(box, lambda x, y: [getattr(raw, name)(x=x, y=y) for name in names.split()], *pairs)


def test_functions_of_two_integers(box):
    def apply(x, y):
        names = ("Div", "FloorDiv", "FloorMod", "Mul", "LeftShift", "RightShift")
        return [getattr(raw, name)(x=x, y=y) for name in names]

    x, y = combinations(INTEGERS, 2)
    overflows = (x == -(2**31)) & (y == -1)
    check(box, apply, x[~overflows], y[~overflows])


def test_clipping_between_limits_that_cross_or_are_nan(box):
    triples = combinations(FLOATS[:6], 3)
    check(box, lambda x, a, b: raw.ClipByValue(t=x, clip_value_min=a, clip_value_max=b), *triples)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_reductions_of_floats(box, dtype):
    reductions = tf.argmax, tf.argmin, tf.reduce_max, tf.reduce_min, tf.reduce_prod, m.cumprod
    x = combinations(FLOATS[:6], 3).astype(dtype)
    check(box, lambda x: [(f(x, 0), f(tf.transpose(x), 1)) for f in reductions], x)


def test_reductions_of_integers_are_exact_and_may_be_empty(box):
    reductions = tf.reduce_mean, tf.reduce_max, tf.reduce_min
    x = np.array([[2**60 + 1, 2**60 + 4], [-3, 0]])
    check(box, lambda x: [(f(x, 1), f(x[:, :0], 1)) for f in reductions], x)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_float_that_no_integer_holds_becomes_the_lowest(box, dtype):
    found = secretly(
        box, lambda x: tf.cast(x, dtype), np.float32([nan, inf, -inf, 3e38, 1.7, -1.7])
    )
    assert found.tolist() == [np.iinfo(dtype).min] * 4 + [1, -1]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_narrow_integers_wrap(box, dtype):
    def apply(x, y, fractions):
        x, y = tf.cast(x, dtype), tf.cast(y, dtype)
        shifts = tf.bitwise.left_shift(x, y), tf.bitwise.right_shift(x, y)
        results = x + y, x - y, x * y, tf.bitwise.invert(x), tf.reduce_sum(x), tf.reduce_mean(x)
        return [
            tf.cast(z, "float32") for z in (*shifts, *results, x < y, tf.cast(fractions, dtype))
        ]

    check(box, apply, *combinations(INTEGERS, 2), np.float32([1.7, 0.2, 126.9]))


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_wide_unsigned_integers_are_refused(box, dtype):
    with pytest.raises(gb.UnsupportedError, match=f"dtype {dtype}"):
        secretly(box, lambda x: tf.cast(tf.cast(x, dtype), "float32"), np.float32([1.7]))


def test_the_bits_of_a_narrow_integer_are_not_read_as_wider_ones(box):
    with pytest.raises(gb.UnsupportedError, match="uint8 read as float32"):
        secretly(box, lambda x: tf.bitcast(tf.cast(x, "uint8"), "float32"), INTEGERS[:4])


@pytest.mark.parametrize("dtype", ["float32", "int32", "bool"])
def test_the_last_update_of_a_repeated_index_wins(box, dtype):
    ids = np.array([[3], [0], [3], [4], [3], [4]])
    updates = np.float32([nan, 1, 5, inf, 0, -inf] if dtype == "float32" else [9, 1, 5, 0, 0, 7])
    check(box, tf.tensor_scatter_nd_update, np.ones(6, dtype), ids, updates.astype(dtype))


def test_every_update_of_a_repeated_index_has_a_gradient(box):
    inputs = rows(3, 2, 4), np.array([[2, 1], [0, 0], [2, 1]]), rows(3, 4, seed=1)
    check_with_gradients(box, tf.tensor_scatter_nd_update, *inputs)


RESIZES = [
    *({"method": name} for name in ("bilinear", "nearest", "bicubic", "area", "lanczos3")),
    {"method": "bilinear", "antialias": True},
]


@pytest.mark.parametrize("options", RESIZES, ids=str)
def test_a_bad_pixel_spreads_as_far_as_in_tensorflow(box, options):
    def resize(x):
        return [
            tf.image.resize(x, size, **options) for size in ([5, 23], [12, 10], [24, 5], [1, 1])
        ]

    images = rows(3, 12, 10, 2)
    has_gradient = options["method"] != "area"
    (check_with_gradients if has_gradient else check)(box, resize, images)
    images[0, 5, 4, 0] = images[1, 0, 9, 1] = nan
    images[2, 6, 5, 0] = inf
    check(box, resize, images)


def test_the_older_ways_to_resize_and_integer_images(box):
    def resize(x):
        ops = raw.ResizeBilinear, raw.ResizeBicubic, raw.ResizeNearestNeighbor
        return [op(images=x, size=[7, 3], align_corners=a) for op in ops for a in (False, True)]

    check(box, resize, rows(1, 4, 5, 2))
    check(box, resize, 2**30 + np.arange(20, dtype=np.int32).reshape(1, 4, 5, 1))


def test_a_slice_may_start_at_a_secret_place(box):
    def slices(x, at):
        back = at - 4
        return (
            x[at : at + 2],
            x[None, ..., back : back + 2, 1:],
            x[1, at : 3 + at],
            tf.slice(x, [1, at, 0], [2, 3, -1]),
        )

    check_with_gradients(box, slices, rows(4, 5, 3), np.int32(1))


@pytest.mark.parametrize("start", [3, -1, -9])
def test_such_a_slice_is_nan_if_it_leaves_its_axis(box, start):
    found = secretly(box, lambda x, at: x[at : at + 2], rows(4), np.int32(start))
    np.testing.assert_array_equal(found, np.float32([nan, nan]), strict=True)


def test_a_slice_of_a_secret_size_is_refused(box):
    with pytest.raises(gb.UnsupportedError, match=r"start : start \+ size"):
        secretly(box, lambda x, at: x[:at], rows(4), np.int32(2))


def test_seeded_integers_are_tensorflows(box):
    def draw(seed):
        ranges = [(0, 10, "int32"), (-(2**31), 2**31 - 1, "int32"), (-5, 2**61, "int64")]
        return [tf.random.stateless_uniform([3, 3], seed, *limits) for limits in ranges]

    check(box, draw, np.array([-7, 2**40]))


def test_seeded_gamma_samples_are_tensorflows(box):
    alpha = np.float32([0.2, 0.9, 1, 1.1, 30])
    check(box, lambda s, a: tf.random.stateless_gamma([200, 5], s, a), np.int32([3, 4]), alpha)


def test_a_bad_weight_stays_in_its_own_bin(box):
    ids = np.int32([0, 1, 2, 2, 9])
    check(box, lambda i, w: raw.DenseBincount(input=i, size=4, weights=w), ids, FLOATS[:5])


def test_nan_is_the_largest_in_max_pooling_and_top_k(box):
    def largest(x):
        return tf.nn.max_pool1d(x[None, :, None], 2, 2, "VALID")[0, :, 0], m.top_k(x, 2).indices

    pooled, places = secretly(box, largest, np.float32([1, nan, 3, 2]))
    np.testing.assert_array_equal(pooled, [nan, 3])
    assert places.tolist() == [1, 2]
