"""Keras models use workers with no change, and agree with Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from crew import error, keys, normal

import glovebox as gb

X, Y = normal(256, 256), normal(256, 1)


def wide():
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(256, "tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input([256]), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


def test_predict_needs_two_workers_and_sends_each_weight_once(away, lend, workers):
    net, x = gb.keras.SecretModel(model := wide(), away), lend(X, workers[:2])
    for _ in range(2):
        assert error(away.decrypt(net.predict(x, batch_size=64, verbose=0)), model(X)) < 2e-3
    assert ["right" in r for r in workers[0].seen()] == [True] * 2 + [False] * 14


def test_frozen_layers_give_input_gradients_through_two_workers(away, lend, workers):
    model, x = wide(), lend(X, workers[:2])
    model.trainable = False
    (found,) = gb.grad(gb.sum(gb.tensorflow.function(model)(x)), [x])
    with tf.GradientTape() as tape:
        tape.watch(plain := tf.constant(X))
        total = tf.reduce_sum(model(plain))
    assert error(away.decrypt(found), tape.gradient(total, plain)) < 2e-3
    assert [len(worker.seen()) for worker in workers] == [4, 4, 0]


@pytest.mark.parametrize("frozen", [False, True])
def test_training_steps_agree_with_keras(away, lend, workers, frozen):
    model, twin, options = wide(), wide(), {"batch_size": 64, "shuffle": False, "verbose": 0}
    for each in (model, twin):
        each.layers[1].trainable = not frozen
    net, start = gb.keras.SecretModel(model, away), twin.get_weights()
    losses = [each.fit(x, Y, **options).history["loss"] for each, x in [(net, lend(X)), (twin, X)]]
    np.testing.assert_allclose(*losses, 2e-3)
    for ours, theirs, old in zip(
        net.to_keras().get_weights(), twin.get_weights(), start, strict=True
    ):
        assert np.linalg.norm(ours - theirs) <= 2e-3 * np.linalg.norm(theirs - old)
    # In each of four steps: a frozen layer, and the gradient of its input.
    assert [len(worker.seen()) for worker in workers] == ([8, 8, 0] if frozen else [0] * 3)


def test_private_training_never_uses_workers(away, owner, hub, workers):
    policy = {"epsilon": 1.0, "delta": 1e-5, "workers": keys(workers)}
    table = owner.lend({"x": X, "y": Y}, away, hub, **policy)
    net, privacy = (
        gb.keras.SecretModel(wide(), away),
        gb.Privacy(epsilon=1.0, delta=1e-5, clip_norm=1.0),
    )
    net.fit(table["x"], table["y"], batch_size=128, verbose=0, privacy=privacy)
    assert not any(worker.seen() for worker in workers)
    net.predict(table["x"], batch_size=128, verbose=0)
    assert workers[0].seen()
