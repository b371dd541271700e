"""Clipped sums, seen in an enclave that was built without noise, against a loop over the rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from privately import Sums, forms_of, without
from support import Served, record_requests
from twins import classes, compiled, rows

import glovebox as gb
from glovebox.core.secret import constant
from glovebox.primitives.index import scatter_add

ROWS = 12


@pytest.fixture(scope="module")
def noiseless():
    with Served(command=without("noise")) as served, served.connect() as box:
        yield box, served


def stacked(shape, *parts, dtype="float32"):
    return lambda: keras.Sequential([keras.Input(shape, dtype=dtype), *(part() for part in parts)])


def twice():
    x = keras.Input((6,))
    shared = layers.Dense(6, "tanh")
    return keras.Model(x, layers.Dense(1)(shared(shared(x))))


def two_lookups():
    ids = keras.Input((4,), dtype="int32")
    shared = layers.Embedding(5, 3)
    both = shared(ids[:, :2]) * shared(ids[:, 2:])
    return keras.Model(ids, layers.Dense(1)(layers.Flatten()(both)))


class Tied(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((5, 3), "random_normal")

    def call(self, ids):
        found = keras.ops.tanh(keras.ops.take(self.table, ids, 0))
        return keras.ops.mean(found @ keras.ops.transpose(self.table) * 9, (1, 2))[:, None]


def attention():
    x = keras.Input((3, 8))
    mixed = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    return keras.Model(x, layers.Dense(1)(layers.Flatten()(mixed)))


def last():
    return layers.Dense(1)


IDS = classes(ROWS, 5, 4)
# Each with its input, and the ways in which its weights' norms must be found.
MODELS = {
    "dense": (stacked((6,), lambda: layers.Dense(5, "relu"), last), rows(ROWS, 6), "PWPW"),
    "dense on a sequence": (
        stacked((3, 6), lambda: layers.Dense(7, "tanh"), layers.Flatten, last),
        rows(ROWS, 3, 6),
        "PWPW",
    ),
    "embedding": (
        stacked((4,), lambda: layers.Embedding(5, 3), layers.Flatten, last, dtype="int32"),
        IDS,
        "LPW",
    ),
    "convolution": (
        stacked(
            (7, 7, 2),
            lambda: layers.Conv2D(8, 3, padding="same", activation="tanh"),
            layers.MaxPooling2D,
            lambda: layers.Conv2D(4, 2, activation="relu"),
            layers.Flatten,
            last,
        ),
        rows(ROWS, 7, 7, 2),
        "WWPWPW",
    ),
    "shared dense": (twice, rows(ROWS, 6), "PWPW"),
    "shared embedding": (two_lookups, IDS, "LPW"),
    "tied embedding": (stacked((4,), Tied, dtype="int32"), IDS, "W"),
    "recurrent": (stacked((3, 2), lambda: layers.LSTM(3), last), rows(ROWS, 3, 2), "PPWPW"),
    "recurrent, with stacked gradients": (
        stacked((9, 2), lambda: layers.GRU(3), last),
        rows(ROWS, 9, 2),
        "WWWPW",
    ),
    "attention": (attention, rows(ROWS, 3, 8), "PW" * 4 + "WWPW"),
}


def loop(model, x, y):
    """Each row's gradient, flat, by TensorFlow."""
    found = []
    for row in range(len(x)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x[row : row + 1])[0] - y[row]) ** 2)
        own = tape.gradient(loss, model.trainable_weights)
        found.append(np.concatenate([np.ravel(tf.convert_to_tensor(g)) for g in own]))
    return np.array(found, float)


def flat(model):
    return np.concatenate([w.ravel() for w in model.get_weights()]).astype(float)


@pytest.mark.parametrize("name", MODELS)
def test_the_clipped_sum_is_that_of_a_loop_over_the_rows(noiseless, owner, name, monkeypatch):
    build, x, forms = MODELS[name]
    y, (box, served) = rows(ROWS, seed=3), noiseless
    model = compiled(build, lambda: keras.optimizers.SGD(1.0))
    gradients, before = loop(model, x, y), flat(model)
    norms = np.linalg.norm(gradients, axis=1)
    clip = float(np.median(norms))
    expected = np.minimum(1, clip / norms) @ gradients / ROWS

    table = owner.lend({"x": x, "y": y}, box, served, epsilon=1, delta=1e-5)
    net, requests = gb.keras.SecretModel(model, box), record_requests(box, monkeypatch)
    net.fit(table["x"], table["y"], ROWS, verbose=0, privacy=gb.Privacy(1, 1e-5, clip))
    np.testing.assert_allclose(before - flat(net.to_keras()), expected, atol=2e-5 * clip)
    assert np.abs(expected - gradients.mean(0)).max() > 1e-2 * clip, "clipping changed too little"
    (request,) = [request for request in requests if request["type"] == "private"]
    assert forms_of(request, monkeypatch) == forms


def test_a_regularizer_is_added_whole_after_the_noise(noiseless, owner):
    regularized = lambda: layers.Embedding(5, 3, embeddings_regularizer=keras.regularizers.L2(0.2))  # noqa: E731
    model = compiled(
        stacked((4,), regularized, layers.Flatten, last, dtype="int32"),
        lambda: keras.optimizers.SGD(1.0),
    )
    table = owner.lend({"x": IDS, "y": rows(ROWS)}, *noiseless, epsilon=1, delta=1e-5)
    net, before = gb.keras.SecretModel(model, noiseless[0]), model.get_weights()[0]
    net.fit(table["x"], table["y"], ROWS, verbose=0, privacy=gb.Privacy(1, 1e-5, 1e-9))
    np.testing.assert_allclose(net.to_keras().get_weights()[0], 0.6 * before, atol=1e-8)


def sums(noiseless, owner, columns, gradients, clip=1.0, **options):
    table = owner.lend(columns, *noiseless, epsilon=1, delta=1e-5)
    privacy = gb.Privacy(1, 1e-5, clip)
    return Sums(noiseless[0], [table[name] for name in columns], gradients, privacy, **options)


FORMS = {
    "whole": lambda a, b: [a * b],
    "product": lambda a, b: [a.T @ b],
    "products": lambda a, b: [a.T @ b + b.T @ a],
    "lookup": lambda a, b: [
        scatter_add(
            constant(np.broadcast_to(np.zeros((), a.dtype), (3, 4))),
            constant([1, 1]),
            gb.concatenate([a * b, a * b]),
        )
    ],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("steps", [1, 2])
def test_a_row_that_is_not_finite_counts_as_zero(noiseless, owner, form, steps):
    a, b = rows(6, 4), rows(6, 4, seed=1)
    (clean,) = sums(noiseless, owner, {"a": a[:3], "b": b[:3]}, FORMS[form]).step()
    a[3, 0], b[4, 2], a[5, 1], b[5] = np.nan, np.inf, -np.inf, 0
    (found,) = sums(noiseless, owner, {"a": a, "b": b}, FORMS[form], steps=steps).step()
    np.testing.assert_allclose(found, clean, rtol=0, atol=1e-6)  # Of a clipping norm of 1.
    assert clean.any()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sizes", [(1e-25, 1e35), (1e18, 1e18), (1e-160, 1e170), (3e38, 1e-3)])
def test_no_scale_of_factors_lets_a_row_count_for_more(noiseless, owner, form, dtype, sizes):
    """Squares that overflow or underflow would give a norm that is too small."""
    with np.errstate(over="ignore"):
        columns = {
            name: np.full((1, 4), size).astype(dtype)
            for name, size in zip("ab", sizes, strict=True)
        }
    (found,) = sums(noiseless, owner, columns, FORMS[form], clip=1e-6).step()
    assert np.linalg.norm(found.astype(float)) <= 1.00001e-6


def test_terms_that_cancel_cannot_wipe_out_the_other_rows(noiseless, owner):
    """Their norm is 0, but in the sum they would absorb all that was added before them."""
    gradient = lambda a, b: [a.T @ b + (-a).T @ b + (a * 0 + 0.01).T @ (a * 0 + 1)]  # noqa: E731
    columns = {"a": np.zeros((200, 8), "f4"), "b": np.zeros((200, 8), "f4")}
    (before,) = sums(noiseless, owner, columns, gradient).step()
    columns["a"][100] = columns["b"][100] = 1e18
    (after,) = sums(noiseless, owner, columns, gradient).step()
    assert np.linalg.norm(before) > 15
    assert np.linalg.norm(after - before) <= 1.0001


def test_each_row_draws_random_numbers_of_its_own(noiseless, owner):
    def gradient(x):
        return [gb.nn.dropout(x, 0.5, seed=1), gb.nn.random_normal(x.shape, x * 0, seed=1)]

    run = sums(noiseless, owner, {"x": np.ones((400, 500), "f4")}, gradient, clip=1e6, steps=2)
    (kept, normal), (again, _) = run.step(), run.step()
    assert (kept.mean(), kept.std(), normal.std()) == pytest.approx((400, 20, 20), abs=4)
    assert (kept != again).mean() > 0.8


@pytest.mark.parametrize("memory", ["1G", "8M"])
def test_batches_are_poisson_samples_of_the_chosen_rows_even_in_parts(owner, memory):
    command = (
        *without("noise")[:1],
        without("noise")[1].replace("'serve'", f"'serve', '--memory', '{memory}'"),
    )
    with Served(command=command) as served, served.connect() as box:
        table = owner.lend({"id": np.arange(600)}, box, served, epsilon=1, delta=1e-5)
        part, _ = table.split(0.5, seed=0)
        marks = lambda id: [gb.one_hot(id, 3000)]  # noqa: E731
        run = Sums(box, [part["id"]], marks, gb.Privacy(1, 1e-5, 2), rate=0.25, steps=100)
        taken = np.rint([run.step()[0][0] for _ in range(100)])
    chosen = np.random.RandomState(0).permutation(600)[:300]
    assert (taken.max(), set(np.flatnonzero(taken.sum(0)))) == (1, set(chosen))
    assert (taken.sum(1).mean(), taken.sum(1).std()) == pytest.approx((75, 7.5), abs=4)
