"""Under the default grant a model gets constant-time kernels, and trains as in plain Keras."""

import keras
import numpy as np
import pytest
from keras import layers

import glovebox as gb

ROWS, CLASSES = 24, 3
RANDOM = np.random.default_rng(0)
WORDS = RANDOM.integers(300, size=(ROWS, 6), dtype="i4")
IMAGES = RANDOM.random((ROWS, 9, 9, 2), "f4")
LABELS = RANDOM.integers(CLASSES, size=ROWS)


def recurrent(x):
    return layers.LSTM(5)(layers.Embedding(300, 8)(x))


def attentive(x):
    x = layers.Embedding(300, 8)(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4, use_bias=False)(x, x))
    return layers.GlobalMaxPooling1D()(layers.Dense(6, "gelu")(x))


def convolutional(x):
    x = layers.MaxPooling2D(3, 2)(layers.Conv2D(4, 3, activation="softplus", use_bias=False)(x))
    return layers.Flatten()(layers.BatchNormalization()(x))


@pytest.mark.parametrize(
    ("body", "x"), [(recurrent, WORDS), (attentive, WORDS), (convolutional, IMAGES)]
)
def test_it_trains_and_scores_as_plain_keras(body, x, owner, served, remote):
    def model():
        keras.utils.set_random_seed(0)
        given = keras.Input(x.shape[1:], dtype=x.dtype.name)
        built = keras.Model(given, layers.Dense(CLASSES, "softmax")(body(given)))
        metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)]
        built.compile(keras.optimizers.SGD(0.3), "sparse_categorical_crossentropy", metrics=metrics)
        return built

    table = owner.lend({"x": x, "y": LABELS}, remote, served)
    plain, net = model(), gb.keras.SecretModel(model(), remote)
    untrained = plain.predict(x, verbose=0)
    options = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    plain.fit(x, LABELS, **options)
    net.fit(table["x"], table["y"], **options)
    options = {"verbose": 0, "return_dict": True}
    logs = net.evaluate(table["x"], table["y"], **options, decrypt=False)
    remote.export({"scores": net.predict(table["x"], verbose=0), **logs}, result := owner.path())

    expected = {"scores": plain.predict(x, verbose=0), **plain.evaluate(x, LABELS, **options)}
    assert abs(expected["scores"] - untrained).max() > 0.01
    for name, found in owner.open(result).items():
        np.testing.assert_allclose(found, expected.pop(name), atol=1e-4, err_msg=name)
    assert not expected
