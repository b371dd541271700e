"""Layers and losses that call `tf.linalg`, against plain TensorFlow and Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from twins import assert_close, compiled, rows, train_both

import glovebox as gb

L = tf.linalg
A = tf.constant(rows(2, 3, 3) + 3 * np.eye(3, dtype="f4")[[1, 2, 0]] + 2 * np.eye(3, dtype="f4"))
B = tf.constant(rows(2, 3, 2, seed=1))
FIXED = A.numpy()


def gram(a):
    return L.matmul(a, a, transpose_b=True)


FUNCTIONS = {
    "inv": lambda a, b: (L.inv(a), L.inv(a, adjoint=True)),
    "det": lambda a, b: L.det(a) / 50,
    "slogdet": lambda a, b: L.slogdet(a * [-1, 1, 1])[1] * tf.stop_gradient(L.slogdet(-a)[0]),
    "logdet": lambda a, b: L.logdet(gram(a)),
    "solve": lambda a, b: (L.solve(a, b), L.solve(a, b, adjoint=True)),
    "solve with a constant": lambda a, b: (L.solve(FIXED, b, adjoint=True), L.solve(a, FIXED)),
    "triangular_solve": lambda a, b: [
        L.triangular_solve(a, b, lower, adjoint)
        for lower in (True, False)
        for adjoint in (True, False)
    ],
    "triangular_solve broadcasts": lambda a, b: L.triangular_solve(a[0], b),
    "cholesky": lambda a, b: L.cholesky(gram(a)),
    "cholesky_solve": lambda a, b: L.cholesky_solve(L.cholesky(gram(a)), b),
    "set_diag": lambda a, b: [L.set_diag(x, a[:, 0, :2]) for x in (b, L.matrix_transpose(b))],
    "keras.ops": lambda a, b: (keras.ops.inv(a), keras.ops.solve_triangular(a, b, lower=True)),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_and_gradients_are_those_of_tensorflow(box, function):
    def secretly(*tensors):
        return box.decrypt(gb.tensorflow.function(function)(*map(box.encrypt, tensors)))

    def run(version):
        with tf.GradientTape() as tape:
            tape.watch([A, B])
            outputs = tf.nest.flatten(version(A, B))
            weighted = [y * rows(1, *y.shape, seed=at)[0] for at, y in enumerate(outputs)]
        gradients = tape.gradient(weighted, [A, B], unconnected_gradients="zero")
        return [tensor.numpy() for tensor in (*outputs, *gradients)]

    assert_close(run(secretly), run(function))


def test_a_singular_matrix_gives_nan_and_spoils_no_other(box):
    a = np.array([[[1, 2], [2, 4]], [[2, 0], [0, 4]]], "f4")
    found = box.decrypt(gb.tensorflow.function(lambda a: L.inv(a))(box.encrypt(a)))
    np.testing.assert_array_equal(found, [np.full((2, 2), np.nan), [[0.5, 0], [0, 0.25]]])


def mixture_loss(y, parameters):
    """The negative log-likelihood of two Gaussians in the plane, with full covariances."""
    logits, means, roots = tf.split(tf.reshape(parameters, [-1, 2, 7]), [1, 2, 4], -1)
    covariances = gram(tf.reshape(roots, [-1, 2, 2, 2])) + 0.5 * tf.eye(2)
    gaps = (y[:, None] - means)[..., None]
    distances = tf.reduce_sum(gaps * L.cholesky_solve(L.cholesky(covariances), gaps), [-2, -1])
    logs = tf.nn.log_softmax(logits[..., 0]) - (distances + L.logdet(covariances)) / 2
    return -tf.reduce_logsumexp(logs, -1)


def mixture_network():
    return keras.Sequential([keras.layers.Dense(6, "tanh"), keras.layers.Dense(14)])


class LinearFlow(keras.layers.Layer):
    """An invertible linear map. Gives each row's negative log-density under a standard normal."""

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1],) * 2, "orthogonal")

    def call(self, x):
        z = L.solve(self.kernel, tf.transpose(x))
        return (tf.reduce_sum(z * z, 0) / 2 + L.slogdet(self.kernel)[1])[:, None]


def flow():
    return keras.Sequential([LinearFlow()])


def density_loss(_, negative_log_density):
    return negative_log_density[:, 0]


MODELS = {"mixture": (mixture_network, mixture_loss), "flow": (flow, density_loss)}
X, Y = rows(24, 3) * [1, 2, 0.5], rows(24, 2, seed=1)


@pytest.mark.parametrize(("build", "loss"), MODELS.values(), ids=MODELS)
def test_it_trains_to_the_weights_of_keras(box, build, loss):
    train_both(box, build, X.astype("f4"), Y, compile={"loss": loss}, epochs=3)


@pytest.mark.parametrize(("build", "loss"), MODELS.values(), ids=MODELS)
def test_it_trains_privately(owner, remote, served, build, loss):
    """With every row in the batch, no clipping and little noise, the step is that of Keras."""
    x, y = np.tile(X, (500, 1)).astype("f4"), np.tile(Y, (500, 1))
    plain = compiled(build, lambda: keras.optimizers.SGD(0.1), loss)
    plain.build(x.shape)
    before = plain.get_weights()
    plain.fit(x, y, batch_size=len(x), verbose=0)

    table = owner.lend({"x": x, "y": y}, remote, served, epsilon=50, delta=1e-5)
    model = compiled(build, lambda: keras.optimizers.SGD(0.1), loss)
    model.build(x.shape)
    net = gb.keras.SecretModel(model, remote)
    privacy = gb.Privacy(50, 1e-5, clip_norm=50)
    net.fit(table["x"], table["y"], batch_size=len(x), verbose=0, privacy=privacy)
    assert_close(net.to_keras().get_weights(), plain.get_weights(), 1e-3)
    assert max(np.abs(a - b).max() for a, b in zip(before, plain.get_weights(), strict=True)) > 1e-2
