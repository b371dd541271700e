"""Common kinds of model reach plain Keras's weights, to 1e-4 after 5 steps."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from twins import assert_close, classes, compiled, rows, train_both

import glovebox as gb

ROWS = 36  # Five steps of 8, the last of them short.
LABELS = classes(ROWS, 3)
# Sentences of 2 to 7 words, padded with zeros.
WORDS = (1 + classes(ROWS, 11, 7)) * (np.arange(7) < 2 + classes(ROWS, 6, 1, seed=5))
CLASSIFIER = {
    "optimizer": lambda: keras.optimizers.SGD(0.1, momentum=0.9),
    "loss": "sparse_categorical_crossentropy",
    "metrics": ["accuracy"],
}


def cnn():
    return keras.Sequential(
        [
            layers.Conv2D(6, 3, padding="same", activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.SeparableConv2D(8, 2, dilation_rate=2, activation="relu"),
            layers.Conv2DTranspose(4, 2, strides=2),
            layers.AveragePooling2D(2),
            layers.Flatten(),
            layers.Dropout(0.2),
            layers.Dense(3, "softmax"),
        ]
    )


def lstm():
    return keras.Sequential(
        [layers.Embedding(12, 5, mask_zero=True), layers.LSTM(6), layers.Dense(3, "softmax")]
    )


def stacked_recurrent():
    return keras.Sequential(
        [
            layers.Embedding(12, 5, mask_zero=True),
            layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
            layers.GRU(4, dropout=0.2, recurrent_dropout=0.2),
            layers.Dense(3, "softmax"),
        ]
    )


class Positions(layers.Layer):
    supports_masking = True

    def build(self, shape):
        self.table = self.add_weight(shape[1:], "random_normal")

    def call(self, x):
        return x + self.table


def transformer():
    words = keras.Input((7,), dtype="int32")
    x = Positions()(layers.Embedding(12, 8, mask_zero=True)(words))
    attended = layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(layers.Add()([x, attended]))
    fed = layers.Dense(8)(layers.Dense(16, "gelu")(x))
    x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(0.1)(fed)]))
    return keras.Model(words, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))


@pytest.mark.parametrize("build", [cnn, lstm, stacked_recurrent, transformer])
def test_five_steps(box, build):
    x = rows(ROWS, 10, 10, 2) if build is cnn else WORDS
    net, plain = train_both(box, build, x, LABELS, compile=CLASSIFIER)
    assert int(net.to_keras().optimizer.iterations) == 5
    assert_close(box.decrypt(net.predict(x, 36, verbose=0)), plain(x).numpy())


def test_a_mask_reaches_the_loss_of_a_tagger(box):
    def build():
        tagger = [layers.GRU(4, return_sequences=True), layers.Dense(3, "softmax")]
        return keras.Sequential([layers.Embedding(12, 5, mask_zero=True), *tagger])

    train_both(box, build, WORDS[:32], classes(32, 3, 7), compile=CLASSIFIER)


class Bottleneck(layers.Layer):
    """A variational layer: it samples, and adds a loss of its own."""

    def __init__(self):
        super().__init__()
        self.dense, self.seeds = layers.Dense(4), keras.random.SeedGenerator(3)

    def call(self, x):
        mean, log_variance = ops.split(self.dense(x), 2, -1)
        self.add_loss(0.1 * ops.mean(mean**2 + ops.exp(log_variance) - log_variance))
        return mean + ops.exp(log_variance / 2) * keras.random.normal(
            ops.shape(mean), seed=self.seeds
        )


def pinball(truth, predicted):
    return ops.mean(ops.maximum(0.9 * (truth - predicted), 0.1 * (predicted - truth)), -1)


def test_penalties_constraints_frozen_layers_and_several_outputs(box):
    def build():
        x = keras.Input((4,))
        hidden = layers.Dense(5, "tanh", trainable=False, name="frozen")(x)
        hidden = layers.Dense(
            6,
            kernel_regularizer=keras.regularizers.L1L2(0.01, 0.02),
            activity_regularizer=keras.regularizers.L2(0.01),
            kernel_constraint=keras.constraints.MaxNorm(0.5),
            bias_constraint=keras.constraints.NonNeg(),
        )(hidden)
        hidden = Bottleneck()(layers.SpectralNormalization(layers.Dense(5))(hidden))
        size, kind = layers.Dense(1, name="size"), layers.Dense(3, "softmax", name="kind")
        return keras.Model(x, {"size": size(hidden), "kind": kind(hidden)})

    options = {
        "optimizer": lambda: keras.optimizers.Adam(0.02),
        "loss": {"size": pinball, "kind": "sparse_categorical_crossentropy"},
        "loss_weights": {"size": 2.0, "kind": 0.5},
        "metrics": {"size": ["mae"], "kind": ["accuracy"]},
    }
    x, y = rows(ROWS, 4), {"size": rows(ROWS, 1, seed=2), "kind": LABELS}
    net, _ = train_both(box, build, x, y, compile=options, sample_weight=np.linspace(0, 2, ROWS))
    frozen = [
        model.get_layer("frozen").get_weights() for model in (net.to_keras(), compiled(build))
    ]
    assert_close(*frozen, 0)
    shapes = {name: secret.shape for name, secret in net.predict(x, verbose=0).items()}
    assert shapes == {"size": (ROWS, 1), "kind": (ROWS, 3)}


def test_a_model_with_its_own_compute_loss_needs_no_targets(box):
    class Autoencoder(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return ops.mean((x - y_pred) ** 2)

    plain, model = (
        compiled(lambda: Autoencoder([layers.Dense(2), layers.Dense(4)]), loss=None)
        for _ in range(2)
    )
    for trainer in (plain, net := gb.keras.SecretModel(model, box)):
        trainer.fit(rows(ROWS, 4), batch_size=8, shuffle=False, verbose=0)
    assert_close(net.to_keras().get_weights(), plain.get_weights(), 1e-6)


def test_stateful_noise_is_new_in_every_step(box):
    import tensorflow as tf

    model = keras.Sequential([layers.Lambda(lambda x: x + tf.random.uniform(tf.shape(x)))])
    noise = gb.keras.SecretModel(model, box).predict(np.zeros((50, 4)), batch_size=5, verbose=0)
    assert len(np.unique(box.decrypt(noise))) == 200
