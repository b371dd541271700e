"""encrypt and decrypt under TensorFlow's tape, eagerly and in graphs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import people, record_requests
from twins import assert_close, compiled, rows

import glovebox as gb

X, W = tf.constant(rows(5, 3)), tf.constant(rows(3, 2, seed=1))
ANY_BATCH = [tf.TensorSpec([None, 3])]
MODES = {
    "eager": lambda f: f,
    "graph": tf.function,
    "graph with an unknown batch": lambda f: tf.function(f, input_signature=ANY_BATCH),
}


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


def formula(m, nn, x, w):
    """The same text serves Glovebox and tf.experimental.numpy."""
    hidden = nn.sigmoid(x @ w)
    centred = hidden - m.mean(hidden, axis=0)
    return m.reshape(m.concatenate([centred[::-1], hidden[:2] ** 3]), [-1])


def second_order(function, x, w):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = function(tf.sin(x))
            loss = tf.reduce_sum(tf.exp(y))
        first = inner.gradient(loss, [x, w])
        penalty = sum(tf.reduce_sum(g**2) for g in first)
    return y, first, outer.gradient(penalty, [x, w])


def test_values_and_two_orders_of_gradients(box, mode):
    w = tf.Variable(W)
    ours = mode(lambda x: second_order(lambda x: secret(x), x, w))

    def secret(x):
        return box.decrypt(formula(gb, gb.nn, box.encrypt(x), w))

    for x in (X, X[:1], X):
        w.assign_add(tf.ones_like(w) / 4)
        expected = second_order(lambda x: formula(tf.experimental.numpy, tf.nn, x, w), x, w)
        found = ours(x)
        assert isinstance(found[0], tf.Tensor)
        assert_close(found, expected, 1e-5)


def test_a_tape_outside_the_graph(box, mode):
    w = tf.Variable(W)
    secret = mode(lambda x: box.decrypt(formula(gb, gb.nn, box.encrypt(x), w)))
    expected = second_order(lambda x: formula(tf.experimental.numpy, tf.nn, x, w), X, w)
    assert_close(second_order(secret, X, w), expected, 1e-5)


def test_one_round_trip_forward_and_one_backward(box, mode, monkeypatch):
    w = tf.Variable(W)

    @mode
    def step(x):
        with tf.GradientTape() as tape:
            y = formula(gb, gb.nn, box.encrypt(x), w)
            parts = box.decrypt({"y": y, "top": gb.argmax(y), "unused": y * 2})
        return tape.gradient(parts["y"], w), parts["top"]

    requests = record_requests(box, monkeypatch)
    for _ in range(3):
        step(X)
    assert len(requests) == 6
    assert not any("define" in request for request in requests[2:])


def test_every_side_of_an_operator_may_be_tensorflows(box):
    variable, weight = tf.Variable(W), keras.Variable(W)
    with tf.GradientTape(persistent=True) as tape:
        s = box.encrypt(W.numpy())
        ours = box.decrypt((variable * s + s / weight - W) @ (tf.transpose(W) @ s))
        theirs = (variable * W + W / weight - W) @ (tf.transpose(W) @ W)
    assert_close(*[[y, tape.gradient(y, [variable, weight])] for y in (ours, theirs)], 1e-5)


def test_encrypt_takes_a_snapshot_of_a_variable(box):
    secret = box.encrypt(variable := tf.Variable(1.0))
    variable.assign(5.0)
    assert box.decrypt(secret) == 1


def test_gradients_pass_compute_and_gb_grad(box, mode):
    @mode
    def slopes(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            secret = box.encrypt(x)
            y = box.decrypt(gb.grad(gb.sum(box.compute(secret**3)), secret))
        return y, tape.gradient(y, x)

    assert_close(slopes(X), (3 * X**2, 6 * X), 1e-5)


def test_no_gradient_where_tensorflow_has_none(box):
    ids, stopped, used = tf.constant([0, 0, 2]), tf.Variable(2.0), tf.Variable(W)
    with tf.GradientTape() as tape:
        y = box.decrypt(gb.nn.embedding_lookup(used, box.encrypt(ids)) * gb.stop_gradient(stopped))
    none, gradient = tape.gradient(y, [stopped, used])
    assert none is None
    assert gradient.numpy().tolist() == [[4, 4], [0, 0], [2, 2]]


def test_eagerly_only_watched_tensors_have_their_gradients_released(box, monkeypatch):
    with tf.GradientTape() as tape:
        y = box.decrypt(box.encrypt(X) @ (w := tf.Variable(W)))
    requests = record_requests(box, monkeypatch)
    tape.gradient(y, w)
    assert [len(request["keep"]) for request in requests] == [1]


def test_a_graph_decrypts_each_time_it_runs(box, monkeypatch):
    secret = box.encrypt(np.float32(3))
    graph = tf.function(lambda: box.decrypt(secret * 2))
    requests = record_requests(box, monkeypatch)
    assert [float(graph()), float(graph()), len(requests)] == [6, 6, 2]


@pytest.mark.parametrize("seed", [None, 7])
def test_dropout_in_a_graph_changes_each_step_and_backward_sees_the_same_mask(box, seed):
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = box.decrypt(gb.nn.dropout(box.encrypt(x), 0.5, seed=seed))
        return y, tape.gradient(y, x)

    (first, gradient), (second, _) = step(tf.ones(100)), step(tf.ones(100))
    np.testing.assert_array_equal(first, gradient)
    assert (first.numpy() != second.numpy()).any()


def test_shapes_with_none_are_inferred_and_checked_while_tracing(box):
    @tf.function(input_signature=[tf.TensorSpec([None, None, 6])])
    def trace(x):
        s = box.encrypt(x)
        results = [s[:, 0], s[:5], s.reshape(-1, 4), s.sum((0, 1)), s + np.ones((7, 1, 1)), s.T]
        results += [*gb.split(s, 2, -1), gb.nn.conv1d(s, np.ones((3, 6, 2)), 2, "VALID")]
        assert [result.shape for result in results] == [
            *[(None, 6), (None, None, 6), (None, 4), (6,), (7, None, 6), (6, None, None)],
            *[(None, None, 3), (None, None, 3), (None, None, 2)],
        ]
        with pytest.raises(gb.ShapeError, match=r"matmul\(float32 \(None, None, 6\)"):
            s @ np.ones((5, 2))
        with pytest.raises(gb.ShapeError, match="not fully known"):
            len(s)
        return box.decrypt(results[4])

    assert trace(tf.zeros((7, 2, 6))).shape == (7, 2, 6)


class Mixed(keras.Model):
    """Plain layers around a part that is secret if there is a box."""

    def __init__(self, box=None):
        super().__init__()
        self.box = box
        self.before, self.after = keras.layers.Dense(4, "relu"), keras.layers.Dense(1)
        self.inner = keras.Sequential(
            [keras.layers.Dense(4, activity_regularizer="l2"), keras.layers.Dropout(0.3)]
        )
        self.inner.build((None, 4))
        self.wrapped = gb.tensorflow.function(self.inner)
        self.kernel = self.add_weight((4, 4), "glorot_uniform")

    def call(self, x, training=False):
        x = self.before(x)
        if self.box is None:
            return self.after(tf.nn.softmax(self.inner(x) @ self.kernel))
        secret = gb.nn.softmax(self.wrapped(self.box.encrypt(x)) @ self.kernel)
        return self.after(self.box.decrypt(secret))


@pytest.mark.parametrize("eager", [False, True])
def test_a_model_with_a_secret_part_trains_with_ordinary_fit(box, eager, monkeypatch):
    x, y, results = rows(21, 3), rows(21, 1, seed=2), []
    for where in (None, box):
        model = compiled(lambda where=where: Mixed(where), keras.optimizers.Adam, run_eagerly=eager)
        history = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
        results.append([history.history, model.get_weights(), model.predict(x[:1], verbose=0)])
    assert_close(*results, 1e-5)


def test_the_policy_holds_under_the_tape(owner, remote, served):
    table = owner.lend(people(), remote, served)
    with tf.GradientTape(), pytest.raises(gb.PolicyError):
        remote.decrypt(table["hours"] * tf.Variable(1.0))
    with pytest.raises(tf.errors.OpError, match="PolicyError"):
        tf.function(lambda: remote.decrypt(table["hours"]))()


def test_xla_is_refused_with_its_remedy(box):
    with pytest.raises(gb.UnsupportedError, match="jit_compile=False"):
        tf.function(lambda x: box.decrypt(box.encrypt(x)), jit_compile=True)(X)


def test_a_secret_that_escapes_its_graph_is_refused(box):
    escaped = []
    tf.function(lambda x: escaped.append(box.encrypt(x)))(X)
    with pytest.raises(gb.UnsupportedError, match="same function"):
        box.decrypt(escaped[0])


def test_forward_mode_is_refused_and_not_silently_wrong(box, mode):
    def jvp(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            return accumulator.jvp(box.decrypt(box.encrypt(x) ** 2) + x)

    with pytest.raises(gb.UnsupportedError, match="forward-mode"):
        mode(jvp)(X)


def test_tensorflows_tensors_serve_as_sizes_and_axes(box, mode):
    def formula(m, reshape, x, value):
        grown = m.tile(reshape(value, (tf.shape(x)[0], -1, 1)), tf.constant([1, 1, 2]))
        return reshape(m.sum(grown**2, axis=tf.constant(2)), tf.shape(x))

    @mode
    def ours(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = box.decrypt(formula(gb, gb.reshape, x, box.encrypt(x)))
        assert y.shape[1:] == (3,)
        return y, tape.gradient(y, x)

    for x in (X, X[:2]):
        assert_close(ours(x), (2 * x**2, 4 * x), 1e-6)


def test_a_keras_mask_travels_in_through_layers_and_out(box, mode):
    embed = keras.layers.Embedding(4, 3, mask_zero=True)
    inner, outer = keras.layers.GRU(2, return_sequences=True), keras.layers.LSTM(2)
    expected = outer(inner(embed(ids := tf.constant([[1.0, 2, 0], [3, 0, 0]]))))

    def ours(ids):
        hidden = gb.tensorflow.function(inner)(box.encrypt(embed(ids)))
        return outer(box.decrypt(box.compute(hidden)))

    assert_close(mode(ours)(ids), expected, 1e-6)


def test_the_tape_says_that_it_needs_decrypt(box):
    with tf.GradientTape() as tape:
        loss = box.encrypt(w := tf.Variable(1.0)) ** 2
    with pytest.raises(gb.UnsupportedError, match=r"box\.decrypt"):
        tape.gradient(loss, w)


def test_a_tensor_of_too_many_axes_is_refused_and_the_connection_lives(remote):
    deep, x = tf.ones((1,) * 32 + (2,)), remote.encrypt(np.float32(1))
    for attempt in (
        lambda: remote.decrypt(remote.encrypt(deep)),
        lambda: remote.decrypt(x + gb.sum(tf.Variable(deep))),
        lambda: remote.decrypt(gb.tensorflow.function(lambda x: x + tf.reshape(deep, [2]))(x)),
        lambda: tf.function(lambda t: remote.decrypt(x + gb.sum(t)), autograph=False)(deep),
    ):
        with pytest.raises(gb.ShapeError, match=r"at most 32 axes, not 33.*reshape"):
            attempt()
    assert remote.decrypt(x + gb.sum(tf.reshape(deep, [2]))) == 3
