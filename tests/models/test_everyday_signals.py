"""Everyday models of images and series: under the default grant, they learn what Keras learns."""

import keras
import numpy as np
from keras import layers
from numpy.lib.stride_tricks import sliding_window_view
from support import ROOT, run_script
from twins import classes

import glovebox as gb

EXAMPLE = run_script(ROOT / "examples" / "series_autoencoder.py")


def seeded(make):
    keras.utils.set_random_seed(0)
    return make()


def assert_same_training(owner, net, plain, untrained):
    """The owner opens the checkpoint, since the grant lets no weight back."""
    net.save(path := owner.path())
    saved, metrics = owner.open(path), set(map(id, plain.metrics_variables))
    expected = [variable for variable in plain.variables if id(variable) not in metrics]
    for place, variable in enumerate(expected):
        np.testing.assert_allclose(saved[f"model/{place}"], variable, rtol=0, atol=1e-4)
    pairs = zip(plain.get_weights(), untrained.get_weights(), strict=True)
    assert min(np.abs(after - before).max() for after, before in pairs) > 1e-3


def cnn():
    augmentation = keras.Sequential(
        [
            layers.RandomFlip("horizontal"),
            layers.RandomRotation(0.1),
            layers.RandomZoom(0.2),
            layers.RandomTranslation(0.1, 0.1),
            layers.RandomCrop(12, 12),
            layers.Resizing(12, 12),
            layers.RandomContrast(0.2),
            layers.RandomBrightness(0.1),
        ]
    )
    images = keras.Input((14, 14, 3))
    x = layers.Rescaling(1 / 255)(augmentation(images))
    x = layers.MaxPooling2D()(layers.Conv2D(6, 3, activation="relu")(x))
    x = layers.Dropout(0.2)(layers.Flatten()(x))
    model = keras.Model(images, layers.Dense(3, activation="softmax")(x))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def test_a_cnn_with_augmentation(owner, remote, served):
    images = np.random.default_rng(0).integers(256, size=(28, 14, 14, 3), dtype=np.uint8)
    labels, options = classes(28, 3), {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
    plain = seeded(cnn)
    plain.fit(images, labels, **options)

    table = owner.lend({"image": images, "label": labels}, remote, served)
    net = gb.keras.SecretModel(seeded(cnn), remote)
    net.fit(table["image"], table["label"], **options)
    assert_same_training(owner, net, plain, seeded(cnn))
    remote.export({"scores": net.predict(table["image"], verbose=0)}, path := owner.path())
    expected = plain(images, training=False)
    np.testing.assert_allclose(owner.open(path)["scores"], expected, atol=1e-4)


def test_an_autoencoder_on_windows_whose_encoder_is_then_used_alone(owner, remote, served):
    columns = {name: values[:140] for name, values in EXAMPLE["readings"]().items()}
    make, options = EXAMPLE["autoencoder"], {"epochs": 2, "shuffle": False, "verbose": 0}
    series = np.stack(list(columns.values()), 1)
    x = sliding_window_view((series - series.mean(0)) / series.std(0), 32, axis=0).mT
    plain = seeded(make)
    plain.fit(x, x, **options)

    features = owner.lend(columns, remote, served).features(list(columns))
    windows = gb.sliding_window_view(features, 32, axis=0).mT
    net = gb.keras.SecretModel(model := seeded(make), remote)
    net.fit(windows, windows, **options)
    assert_same_training(owner, net, plain, seeded(make))
    encoder = gb.keras.SecretModel(model.get_layer("encoder"), remote)
    remote.export({"code": encoder.predict(windows, verbose=0)}, path := owner.path())
    np.testing.assert_allclose(owner.open(path)["code"], plain.get_layer("encoder")(x), atol=1e-4)


def test_the_example_finds_the_stuck_meter():
    assert abs(EXAMPLE["main"]() - EXAMPLE["FAULT"]) < EXAMPLE["STEPS"]
