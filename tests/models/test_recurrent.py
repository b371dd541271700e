"""Recurrent layers and other scans are unrolled from one recorded turn, with Keras's results."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from twins import assert_close, classes, compiled, rows, train_both

import glovebox as gb
from glovebox.core.graph import Constant
from glovebox.core.lower import lower
from glovebox.core.secret import node_of, placeholder
from glovebox.core.types import FLOAT32, TensorType
from glovebox.rows.rowwise import RowWise
from glovebox.tensorflow import loops
from glovebox.training import scan

ROWS, LENGTH = 12, 9
X = rows(ROWS, LENGTH, 3)
# Gaps at the start, in the middle and at the end.
GAPPED = X * (classes(ROWS, 4, LENGTH, 1) > 0).astype(np.float32)


@pytest.fixture(autouse=True)
def scans(monkeypatch):
    """The length of each loop that was a scan. A batch of 8 rows takes blocks of 4 and 5 turns."""
    lengths = []
    monkeypatch.setattr(scan, "_BLOCK_ROWS", 40)
    monkeypatch.setattr(loops, "scan", lambda *args: lengths.append(args[-1]) or scan.scan(*args))
    return lengths


class GatedCell(layers.Layer):
    """A user's own cell, with two products of its input in a row."""

    state_size = 4

    def build(self, shape):
        self.first, self.second, self.back = (
            self.add_weight(size) for size in [(shape[-1], 5), (5, 4), (4, 4)]
        )

    def call(self, x, states):
        h = ops.tanh(ops.relu(x @ self.first) @ self.second + states[0] @ self.back)
        return h * ops.sigmoid(ops.sum(x, -1, keepdims=True)), [h]


def encoder_and_decoder(x):
    _, *state = layers.LSTM(4, return_state=True)(x)
    return layers.LSTM(4, return_sequences=True)(x, initial_state=state)


DROPOUT = {"dropout": 0.3, "recurrent_dropout": 0.3}
BODIES = {
    "LSTM backwards, with dropout": lambda x: layers.LSTM(4, go_backwards=True, dropout=0.3)(x),
    "LSTM with recurrent dropout": lambda x: layers.LSTM(4, **DROPOUT)(x),
    "both ways": lambda x: layers.Bidirectional(layers.GRU(4, return_sequences=True))(x),
    "GRU that resets first": lambda x: layers.GRU(4, reset_after=False, **DROPOUT)(x),
    "SimpleRNN": lambda x: layers.SimpleRNN(4, use_bias=False, **DROPOUT)(x),
    "initial state": encoder_and_decoder,
    "stacked cells": lambda x: layers.RNN([layers.GRUCell(3), layers.LSTMCell(4)])(x),
    "own cell": lambda x: layers.RNN(GatedCell(), return_sequences=True)(x),
}


def regression(body, masked=False, batch_size=None):
    def build():
        x = keras.Input((LENGTH, 3), batch_size)
        y = body(layers.Masking()(x) if masked else x)
        y = layers.GlobalAveragePooling1D()(y) if y.ndim == 3 else y
        return keras.Model(x, layers.Dense(1)(y))

    return build


FAST = {"optimizer": lambda: keras.optimizers.SGD(0.3)}


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("name", BODIES)
def test_training_on_sequences_with_gaps(box, scans, name):
    build = regression(BODIES[name], masked=True)
    # Some rows end in a gap, and none is all gaps.
    train_both(box, build, GAPPED[:8], rows(8, 1, seed=2), compile=FAST, epochs=2)
    assert set(scans) == {LENGTH}


def test_a_state_that_outlasts_its_batch(box, scans):
    build = regression(lambda x: layers.LSTM(4, stateful=True)(x), batch_size=4)
    train_both(box, build, X, rows(ROWS, 1, seed=2), compile=FAST, batch_size=4)
    assert scans == [LENGTH]


def test_a_layer_that_keras_unrolls(box):
    build = regression(lambda x: layers.LSTM(4, unroll=True)(x))
    train_both(box, build, X[:8], rows(8, 1, seed=2), compile=FAST, epochs=2)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x, training=True) - y) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"error": loss}


def test_a_layer_under_the_tape_of_a_users_step(box, scans):
    def build():
        return OwnStep([keras.Input((LENGTH, 3)), layers.LSTM(4), layers.Dense(1)])

    train_both(box, build, X[:8], rows(8, 1, seed=2), compile=FAST, epochs=2)
    assert set(scans) == {LENGTH}


def test_a_block_of_turns_keeps_the_rows_of_a_table_apart(box, owner, scans):
    layer = compiled(regression(lambda x: layers.GRU(4)(x))).layers[1]
    table = owner.lend({"x": X}, box)
    states = gb.tensorflow.function(layer)(table["x"])
    leaves = {node_of(leaf.value) for leaf in RowWise([states]).leaves}
    assert {node for node in leaves if not isinstance(node.op, Constant)} == {node_of(table["x"])}
    assert scans


def test_the_gradient_of_a_gradient(box, scans):
    layer = compiled(regression(lambda x: layers.GRU(4)(x))).layers[1]
    with tf.GradientTape() as outer:
        outer.watch(plain := tf.constant(X))
        with tf.GradientTape() as inner:
            inner.watch(plain)
            total = tf.reduce_sum(layer(plain) ** 2)
        penalty = tf.reduce_sum(inner.gradient(total, plain) ** 2)
    x = box.encrypt(X)
    slopes = gb.grad(gb.sum(gb.tensorflow.function(layer)(x) ** 2), x)
    found = box.decrypt(gb.grad(gb.sum(slopes**2), x))
    assert_close(found, outer.gradient(penalty, plain).numpy(), 1e-5)
    assert scans


def test_each_turn_takes_one_product_forwards_and_one_back(box):
    layer, blocks = compiled(regression(lambda x: layers.LSTM(4)(x))).layers[1], 2
    x = box.encrypt(X[:8])
    gradient = gb.grad(gb.sum(gb.tensorflow.function(layer)(x)), x)
    names = [op.name for op, _ in lower([gradient]).program.instructions]
    # The first state is a constant, and needs no gradient.
    assert names.count("matmul") == 2 * LENGTH - 1 + 2 * blocks
    assert "slice_add" not in names


@tf.custom_gradient
def scaled_gradient(x, scale):
    return x * 1.0, lambda g: (g * scale, None)


def counting(body, start=0, step=1):
    def run(x):
        items = tf.TensorArray(x.dtype, ROWS, clear_after_read=False).unstack(x)
        turn = lambda t, total: (t + step, body(t, total, items))  # noqa: E731
        return tf.while_loop(lambda t, _: t < 7, turn, (start, x[0]))[1]

    return run


def swapping(x):
    turn = lambda t, a, b: (t + 1, b, tf.sin(a + b))  # noqa: E731
    return tf.while_loop(lambda t, *_: t < 5, turn, (0, x[0], x[1]))[1]


def growing(x):
    turn = lambda t, a: (t + 1, tf.concat([a, tf.sin(a)], 0))  # noqa: E731
    shapes = (tf.TensorShape([]), tf.TensorShape([None, 3]))
    return tf.while_loop(lambda t, _: t < 3, turn, (0, x[0]), shapes)[1]


def doubling_a_size(x):
    size = tf.while_loop(lambda t, _: t < 3, lambda t, n: (t + 1, n * 2), (0, 1))[1]
    return x[:size]


def choosing(t, total, items):
    x = items.read(t)
    return tf.cond(x[0, 0] > 0, lambda: total * x, lambda: total + x)


# Each with whether it is a scan.
LOOPS = {
    "fewer turns than items": (counting(lambda t, h, xs: tf.sin(h) + xs.read(t)), True),
    "states that swap": (swapping, True),
    "tf.scan": (lambda x: tf.scan(lambda h, x: tf.sin(h) * x, x, tf.ones_like(x[0])), True),
    "tf.map_fn": (lambda x: tf.map_fn(tf.cumsum, x), True),
    "a late start": (counting(lambda t, h, xs: tf.sin(h) + xs.read(t), start=2), False),
    "long strides": (counting(lambda t, h, xs: tf.sin(h) + xs.read(t), step=2), False),
    "the next item": (counting(lambda t, h, xs: tf.sin(h) + xs.read(t + 1)), False),
    "one item": (counting(lambda t, h, xs: tf.sin(h) + xs.read(3)), False),
    "the counter's value": (counting(lambda t, h, xs: tf.sin(h) * tf.cast(t, h.dtype)), False),
    "a custom gradient": (counting(lambda t, h, xs: scaled_gradient(h, xs.read(t))), False),
    "a condition": (counting(choosing), False),
    "a state that grows": (growing, False),
    "a known state": (doubling_a_size, False),
}


@pytest.mark.parametrize("name", LOOPS)
def test_any_loop_gives_tensorflows_values_and_gradients(box, scans, name):
    function, is_scan = LOOPS[name]
    with tf.GradientTape() as tape:
        tape.watch(plain := tf.constant(X))
        expected = function(plain)
        total = tf.reduce_sum(expected**2)
    x = box.encrypt(X)
    y = gb.tensorflow.function(function)(x)
    found = box.decrypt([y, gb.grad(gb.sum(y**2), x)])
    assert_close(found, [expected.numpy(), tape.gradient(total, plain).numpy()], 1e-5)
    assert bool(scans) == is_scan


def test_shared_weights_get_one_product_for_their_gradient(box):
    def loss(w, b, h, library):
        for _ in range(6):
            h = library.tanh(h @ w + b)
        return h[:, :1] * h[:, 1:2] + h[:, 2:]

    values = [rows(3, 3), rows(3, seed=1), rows(5, 3, seed=2)]
    with tf.GradientTape() as tape:
        tape.watch(plain := list(map(tf.constant, values)))
        total = tf.reduce_sum(loss(*plain, tf))
    secrets = list(map(box.encrypt, values))
    found = box.decrypt(gb.grad(gb.sum(loss(*secrets, gb)), secrets))
    assert_close(found, [g.numpy() for g in tape.gradient(total, plain)], 1e-5)

    w, b, h = inputs = [placeholder(TensorType(x.shape, FLOAT32)) for x in values]
    program, _ = lower([gb.grad(gb.sum(loss(w, b, h, gb)), w)], inputs)
    assert [op.name for op, _ in program.instructions].count("matmul") == 6 + 5 + 1


@pytest.mark.parametrize(
    "cuts",
    [
        [np.s_[3:], np.s_[:1], np.s_[1:3]],
        [np.s_[:, 1:], np.s_[:, :1], np.s_[:, 1:]],
        [np.s_[:2], np.s_[3:]],
        [np.s_[:3], np.s_[2:4]],
        [np.s_[:4:2], np.s_[2:]],
        [np.s_[:2], np.s_[2:, :2]],
        [np.s_[:2, ::-1], np.s_[2:]],
        [np.s_[:0], np.s_[:2], np.s_[2:]],
    ],
)
def test_the_gradients_of_slices_whether_or_not_they_make_up_the_whole(box, cuts):
    x, expected, total = box.encrypt(rows(5, 4)), np.zeros((5, 4), np.float32), 0
    for seed, cut in enumerate(cuts):
        weights = rows(*expected[cut].shape, seed=seed)
        expected[cut] += weights
        total += gb.sum(x[cut] * weights)
    assert_close(box.decrypt(gb.grad(total, x)), expected, 1e-6)
