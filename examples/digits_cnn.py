"""Trains a convolutional network on a sealed table of handwritten digits.

The 1,797 images of 8x8 pixels are the UCI optical digits data, which scikit-learn ships.
"""

import tempfile
from pathlib import Path

import keras
from keras import layers
from sklearn.datasets import load_digits

import glovebox as gb


def cnn() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Rescaling(1 / 16),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.25),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


def main() -> float:
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        # The owner.
        digits, key, sealed = load_digits(), Path(folder, "key"), Path(folder, "digits.sealed")
        gb.owner.keygen(key)
        gb.owner.seal({"image": digits.images[..., None], "digit": digits.target}, key, sealed)

        # The analyst.
        train, test = box.load(sealed, key=key).split(0.8, seed=0)
        net = gb.keras.SecretModel(cnn(), box)
        net.fit(train["image"], train["digit"], epochs=8, verbose=2)
        _, accuracy = net.evaluate(test["image"], test["digit"], verbose=0)
    print(f"Held-out accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
