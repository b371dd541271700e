"""A mixed-precision model gives what the same model gives in float32, and stays as it was."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from twins import assert_close, compiled, mlp, rows

import glovebox as gb

X, Y = rows(16, 4), rows(16, 1, seed=2)
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


@pytest.fixture(autouse=True)
def global_policy():
    yield
    keras.config.set_dtype_policy("float32")


def under(policy, build):
    def made():
        keras.config.set_dtype_policy(policy)
        return build()

    return compiled(made, keras.optimizers.Adam)


def functional():
    x = keras.Input((4,))
    # In float16 this variance is infinite.
    scaled = layers.Normalization(mean=0.1234, variance=1e6)(x * 1000)
    hidden = layers.BatchNormalization()(layers.Dense(5, use_bias=False)(scaled))
    gated = hidden * ops.cast(hidden > 0, hidden.dtype)
    return keras.Model(x, mlp()(gated))


class Scaling(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            scaled = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(scaled, self.trainable_weights), self.trainable_weights)
        return {"last": loss}


@pytest.mark.parametrize(
    ("policy", "build"),
    [
        ("mixed_float16", functional),
        ("mixed_bfloat16", mlp),
        ("mixed_float16", lambda: Scaling([layers.Dense(3, "tanh"), layers.Dense(1)])),
    ],
)
def test_a_global_policy(box, policy, build):
    expected = (plain := under("float32", build)).fit(X, Y, validation_data=(X, Y), **FIT).history
    net = gb.keras.SecretModel(model := under(policy, build), box)
    optimizer = model.optimizer
    with pytest.warns(UserWarning, match="mixed-precision model in float32") as notes:
        found = net.fit(X, Y, validation_data=(X, Y), **FIT).history
    assert [note.filename for note in notes if "float32" in str(note.message)] == [__file__]
    assert_close(found, expected, 1e-5)
    assert_close(box.decrypt(net.predict(X, verbose=0)), plain(X).numpy(), 1e-5)
    assert_close(net.to_keras().get_weights(), plain.get_weights(), 1e-5)
    assert model.optimizer is optimizer
    assert int(optimizer.iterations) == 2
    assert model(X).dtype.name == policy.removeprefix("mixed_")
    assert keras.config.dtype_policy().name == policy


def test_one_layer_s_policy_in_a_wrapped_function(box):
    (layer := layers.Dense(3, dtype="mixed_float16")).build((None, 4))
    expected = X @ layer.kernel.numpy()
    for function in (layer, lambda x: layer(x)):
        with pytest.warns(UserWarning, match="in float32"):
            found = box.decrypt(gb.tensorflow.function(function)(box.encrypt(X)))
        assert_close(np.asarray(found), expected, 1e-6)
    assert layer(X).dtype == tf.float16


def test_a_private_run_and_a_checkpoint(owner, remote, served):
    table = owner.lend({"x": X, "y": Y}, remote, served, epsilon=1, delta=1e-5)
    first, second = (gb.keras.SecretModel(under("mixed_float16", mlp), remote) for _ in range(2))
    with pytest.warns(UserWarning, match="in float32"):
        first.fit(table["x"], table["y"], privacy=gb.Privacy(1, 1e-5, 1), **FIT)
    first.save(path := owner.path())
    second.restore(path)
    with pytest.warns(UserWarning, match="in float32"):
        second.predict(X, verbose=0)
    assert int(second.to_keras().optimizer.iterations) == 2
    assert_close(second.to_keras().get_weights(), first.to_keras().get_weights(), 0)


def test_a_float32_model_gets_no_note(box):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*float32")
        assert gb.keras.SecretModel(compiled(mlp), box).predict(X, verbose=0).shape == (16, 1)
