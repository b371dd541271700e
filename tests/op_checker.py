"""Checks one call's value and gradients, in a real enclave."""

import numpy as np
import tensorflow as tf

import glovebox as gb
from glovebox.core import tree

STEP = 1e-6


def is_float(x):
    return x.dtype.kind == "f"


def close(found, expected, tolerance, what):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=what)


def check_value(box, call):
    if call.numpy:
        expected = tree.leaves(call.numpy(*call.inputs))
    else:
        expected = tree.leaves(call.tensorflow(*map(tf.constant, call.inputs)))
    found = tree.leaves(box.decrypt(call.ours(*map(box.encrypt, call.inputs))))
    for ours, theirs in zip(found, expected, strict=True):
        close(ours, theirs, 1e-9 if ours.dtype == np.float64 else 2e-5, "value")


def check_gradient(box, call):
    """Of a random weighted sum of the outputs. The inputs must be float64."""
    random = np.random.default_rng(0)
    places = [place for place, x in enumerate(call.inputs) if is_float(x)]
    outputs = tree.leaves(call.ours(*map(box.encrypt, call.inputs)))
    if not places or not all(map(is_float, outputs)):
        return
    weights = [random.uniform(0.5, 1.5, y.shape) for y in outputs]

    def total(function, reduce, inputs):
        pairs = zip(tree.leaves(function(*inputs)), weights, strict=True)
        return sum(reduce(y * weight) for y, weight in pairs)

    def slopes(arrays):
        """The sum, its gradients, and the Secrets that it was computed from."""
        xs = list(map(box.encrypt, arrays))
        y = total(call.ours, gb.sum, xs)
        return y, gb.grad(y, [xs[place] for place in places]), xs

    _, gradients, xs = slopes(call.inputs)
    found = box.decrypt(gradients)
    for place, gradient, secret in zip(places, found, gradients, strict=True):
        direction = random.uniform(0.5, 1.5, gradient.shape)
        sides = []
        for sign in (1, -1):
            moved = list(call.inputs)
            moved[place] = moved[place] + sign * STEP * direction
            sides.append(tree.leaves(box.decrypt(slopes(moved)[:2])))
        first, *second = ((a - b) / (2 * STEP) for a, b in zip(*sides, strict=True))
        close(np.sum(gradient * direction), first, 1e-5, "finite differences")
        again = gb.grad(gb.sum(secret * direction), [xs[place] for place in places])
        for ours, theirs in zip(box.decrypt(again), second, strict=True):
            close(ours, theirs, 1e-5, "second order")

    def taped(function):
        tensors = list(map(tf.constant, call.inputs))
        sources = [tensors[place] for place in places]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = total(function, tf.reduce_sum, tensors)
        return map(tf.convert_to_tensor, tape.gradient(y, sources, unconnected_gradients="zero"))

    through = taped(lambda *tensors: box.decrypt(call.ours(*map(box.encrypt, tensors))))
    for ours, by_tape, theirs in zip(found, through, taped(call.tensorflow), strict=True):
        close(ours, theirs, 1e-7, "TensorFlow's gradient")
        close(by_tape, theirs, 1e-7, "through the tape")
