"""A GradientTape within traced code gives what TensorFlow's own gives, None included."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from twins import assert_close, rows

import glovebox as gb

X, W, V = rows(3, 2), tf.Variable(rows(2, 2, seed=1)), tf.Variable(rows(2, seed=2))
FROZEN = tf.Variable(rows(2, seed=3), trainable=False)
CASES = []


def case(function):
    CASES.append(tf.autograph.experimental.do_not_convert(function))  # It is quicker.
    return function


@case
def unwatched_and_unconnected(x):
    with tf.GradientTape(persistent=True) as tape:
        y = tf.tanh(x @ W) * FROZEN + tf.round(V) + tf.stop_gradient(V)
        alone = x * x
    zeros = tape.gradient(y, V, unconnected_gradients="zero")
    return tape.gradient(y, {"w": W, "v": V, "frozen": FROZEN}), tape.gradient(alone, x), zeros


@case
def an_unwatched_operand(x):
    with tf.GradientTape() as tape:
        y = x * V
    return tape.gradient(y, [x, V])


@case
def only_what_is_watched_and_from_then_on(x):
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        early = x * x
        tape.watch([x, FROZEN])
        y = early * x * V * FROZEN
    assert [id(v) for v in tape.watched_variables()] == [id(FROZEN)]
    return tape.gradient(y, [x, V, FROZEN])


@case
def pauses_and_resets(x):
    with tf.GradientTape() as tape:
        forgotten = x * V
        tape.reset()
        with tape.stop_recording():
            unseen = tf.sin(x @ W)
        y = unseen * (x @ W) * forgotten
    with tape:
        y = y * y
    return tape.gradient(y, [W, V])


@case
def a_copy_and_an_intermediate_value(x):
    with tf.GradientTape() as tape:
        hidden = x @ W
        copy = tf.identity(hidden)
        y = copy * hidden**2
        z = tf.sin(hidden)
    return tape.gradient([y, z], [copy, hidden, W], [x, x * x])


@case
def a_constant_source(x):
    change = tf.zeros_like(x)
    with tf.GradientTape() as tape:
        tape.watch(change)
        y = tf.nn.softmax(x + change)[:, 0]
    return tape.gradient(y, change)


@case
def a_second_derivative(x):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = tf.tanh(x @ W) + V
        penalty = inner.gradient(y, x) ** 2
    return outer.gradient(penalty, [W, V])


@case
def a_persistent_tape_within_its_own_block(x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        slope = tape.gradient(tf.sin(x * V), x)
    return tape.gradient(slope, [x, V])


@case
def jacobians(x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = tf.tanh(x @ W)
    options = {"experimental_use_pfor": False}
    return tape.jacobian(y, [W, V], **options), tape.batch_jacobian(y, x, **options)


@case
def a_custom_gradient(x):
    @tf.custom_gradient
    def straight_through(x):
        return tf.round(x), lambda g: 3 * g

    with tf.GradientTape() as tape:
        y = straight_through(x @ W) * V
    return tape.gradient(y, [W, V])


@case
def asked_for_in_a_branch(x):
    with tf.GradientTape() as tape:
        y = tf.cond(x[0, 0] > 0, lambda: x @ W, lambda: x * V) ** 2
    return tf.cond(x[0, 0] > 0, lambda: tape.gradient(y, W), lambda: 0 * W)


@case
def in_each_turn_of_a_loop(x):
    def turn(count, x):
        with tf.GradientTape() as tape:
            y = tf.sin(x * V)
        return count + 1, x * V + tape.gradient(y, V)

    return tf.while_loop(lambda count, _: count < 3, turn, (0, x))[1]


@case
def a_subclass_around_a_plain_tape(x):
    class Doubling(tf.GradientTape):
        def gradient(self, *args):
            return 2 * super().gradient(*args)

    with Doubling() as outer:
        with tf.GradientTape() as inner:
            y = tf.sin(x * V)
        slope = inner.gradient(y, V)
    return outer.gradient(slope, V)


RECURRENT = keras.layers.SimpleRNN(2, return_sequences=True)
RECURRENT.build((None, 3, 2))


@case
def a_sequence_from_outside_the_tape(x):
    outside = RECURRENT(x[None])
    with tf.GradientTape() as tape:
        y = RECURRENT(outside)
    return tape.gradient(y, RECURRENT.trainable_weights)


@pytest.mark.parametrize("function", CASES)
def test_gradients_are_tensorflow_s(box, function):
    expected = tf.nest.flatten(function(tf.constant(X)))
    found = tf.nest.flatten(gb.tensorflow.function(function)(box.encrypt(X)))
    assert [g is None for g in found] == [g is None for g in expected]
    found = box.decrypt([g for g in found if g is not None])
    assert_close(list(map(np.asarray, found)), [g.numpy() for g in expected if g is not None])


def test_a_misused_tape_is_explained(box):
    def twice(x):
        with tf.GradientTape() as tape:
            y = x * V
        return tape.gradient(y, V), tape.gradient(y, V)

    def half_nested(x):
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = tf.tanh(tf.tanh(x @ W) @ W)
        with tf.GradientTape() as outer:
            slope = inner.gradient(y, x, output_gradients=x @ W)
        return outer.gradient(slope, W)

    def mixed(x):
        with tf.GradientTape() as tape:
            y = tf.sin(x * V)
        return tf.gradients(tape.gradient(y, V) + x, x)

    with pytest.raises(gb.UnsupportedError, match="Use an outer GradientTape"):
        gb.tensorflow.function(mixed)(box.encrypt(X))
    with pytest.raises(RuntimeError, match="persistent=True"):
        gb.tensorflow.function(twice)(box.encrypt(X))
    with pytest.raises(gb.UnsupportedError, match="inner tape's whole `with` block"):
        gb.tensorflow.function(half_nested)(box.encrypt(X))
    assert type(tf.GradientTape()) is tf.GradientTape
