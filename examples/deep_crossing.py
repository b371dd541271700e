"""DeepCrossing, a click-prediction model, in ordinary Keras. `glovebox demo` trains it.

Nothing here knows of Glovebox: the same model trains on plain arrays and on a sealed table.
"""

from collections.abc import Sequence

import keras
from keras import layers


def deep_crossing(category_counts: Sequence[int], numbers: int, classes: int = 2) -> keras.Model:
    """The inputs are one vector of codes for each categorical column, then a matrix of numbers."""
    inputs, parts = [], []
    for count in category_counts:
        inputs.append(keras.Input(shape=(), dtype="int32"))
        parts.append(layers.Embedding(count, 32)(inputs[-1]))
    if numbers:
        inputs.append(keras.Input(shape=(numbers,)))
        parts.append(inputs[-1])
    x = layers.Concatenate()(parts) if len(parts) > 1 else parts[0]

    for _ in range(4):
        branch = layers.Dense(256, activation="relu")(x)
        branch = layers.Dense(256, activation="relu")(branch)
        branch = layers.Dense(x.shape[-1])(branch)
        x = layers.ReLU()(layers.Add()([x, branch]))

    if classes == 2:
        return keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))
    return keras.Model(inputs, layers.Dense(classes, activation="softmax")(x))
