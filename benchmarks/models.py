"""The models that are timed, each with random columns of the right shape."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers

from glovebox.cli.deep_crossing import deep_crossing

# The shape of Criteo's click logs.
CATEGORIES, NUMBERS, VOCABULARY = 26, 13, 500
LENGTH, WORDS = 64, 2000
ITEMS = 1_000_000


class Workload(NamedTuple):
    build: Callable[[], keras.Model]
    loss: str
    columns: Callable[[np.random.Generator, int], dict[str, np.ndarray]]
    # The model's inputs, from a table of those columns.
    inputs: Callable[..., object] = lambda table: table["x"]


def _clicks(random: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    codes = {f"c{i}": random.integers(VOCABULARY, size=rows, dtype="i4") for i in range(CATEGORIES)}
    numbers = {f"n{i}": random.normal(size=rows) for i in range(NUMBERS)}
    return {**codes, **numbers, "label": random.integers(2, size=rows)}


def _images(random: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    return {"x": random.random((rows, 28, 28, 1), "f4"), "label": random.integers(10, size=rows)}


def _texts(random: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    words = random.integers(WORDS, size=(rows, LENGTH), dtype="i4")
    return {"x": words, "label": random.integers(2, size=rows)}


def _items(random: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    items = random.integers(ITEMS, size=rows, dtype="i4")
    return {"x": items, "label": random.integers(2, size=rows)}


def _embedding() -> keras.Model:
    ids, hidden = keras.Input((), dtype="int32"), layers.Dense(64, "relu")
    return keras.Sequential([ids, layers.Embedding(ITEMS, 32), hidden, layers.Dense(1, "sigmoid")])


def _cnn() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(10, "softmax"),
        ]
    )


def _lstm() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((LENGTH,), dtype="int32"),
            layers.Embedding(WORDS, 64),
            layers.LSTM(128),
            layers.Dense(1, "sigmoid"),
        ]
    )


def _transformer() -> keras.Model:
    words = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(WORDS, 128)(words)
    attended = layers.MultiHeadAttention(4, 32)(x, x)
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
    widened = layers.Dense(128)(layers.Dense(512, "gelu")(x))
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(widened))
    return keras.Model(words, layers.Dense(1, "sigmoid")(layers.GlobalAveragePooling1D()(x)))


WORKLOADS = {
    "DeepCrossing": Workload(
        lambda: deep_crossing([VOCABULARY] * CATEGORIES, NUMBERS),
        "binary_crossentropy",
        _clicks,
        lambda table: [
            *(table[f"c{i}"] for i in range(CATEGORIES)),
            table.features([f"n{i}" for i in range(NUMBERS)]),
        ],
    ),
    "CNN": Workload(_cnn, "sparse_categorical_crossentropy", _images),
    "LSTM": Workload(_lstm, "binary_crossentropy", _texts),
    "Transformer": Workload(_transformer, "binary_crossentropy", _texts),
    "Large embedding": Workload(_embedding, "binary_crossentropy", _items),
}
