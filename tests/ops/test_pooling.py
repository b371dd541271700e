"""The gradient of max pooling whose windows do not overlap, which has a rule of its own."""

import numpy as np
import pytest
import tensorflow as tf

import glovebox as gb


@pytest.mark.parametrize(
    ("shape", "window", "padding"),
    [
        ((2, 8, 3), [2], "VALID"),
        ((2, 7, 9, 5), [2, 3], "VALID"),
        ((2, 7, 8, 1), [3, 3], "SAME"),
        ((1, 4, 6, 2), [1, 2], "SAME"),
    ],
)
def test_the_first_largest_of_each_window_gets_the_gradient(box, shape, window, padding):
    random = np.random.default_rng(0)
    values = random.integers(3, size=shape).astype("f4")  # Most windows have a tie.
    with tf.GradientTape() as tape:
        tape.watch(plain := tf.constant(values))
        pooled = tf.nn.max_pool(plain, window, window, padding)
        weights = random.normal(size=pooled.shape).astype("f4")
        total = tf.reduce_sum(pooled * weights)
    x = box.encrypt(values)
    y = gb.nn.max_pool(x, window, window, padding)
    found = box.decrypt([y, gb.grad(gb.sum(y * weights), x)])
    np.testing.assert_array_equal(found[0], pooled)
    np.testing.assert_array_equal(found[1], tape.gradient(total, plain))


def test_three_axes_are_pooled_and_the_gradient_differentiates_again(box):
    values = np.random.default_rng(0).permutation(64).reshape(1, 4, 4, 4, 1).astype("f4")
    x = box.encrypt(values)
    slope = gb.grad(gb.sum(gb.nn.max_pool(x, 2, 2, "VALID") ** 2), x)
    windows = values.reshape(2, 2, 2, 2, 2, 2)
    won = (windows == windows.max((1, 3, 5), keepdims=True)).reshape(values.shape)
    first, second = box.decrypt([slope, gb.grad(gb.sum(slope), x)])
    np.testing.assert_array_equal(first, 2 * values * won)
    np.testing.assert_array_equal(second, 2 * won)
