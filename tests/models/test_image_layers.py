"""Keras's random image layers give Keras's own numbers, and its gradients."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from twins import classes, compiled, rows

import glovebox as gb
from glovebox.keras.state import as_variables

IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 9, 12, 3)).astype(np.float32)
MODES = ["constant", "nearest", "reflect", "wrap"]

LAYERS = {
    "RandomFlip": {},
    "RandomRotation": {"factor": 0.4},
    "RandomZoom": {"height_factor": 0.6, "width_factor": 0.3, "interpolation": "nearest"},
    "RandomTranslation": {"height_factor": 0.5, "width_factor": 0.9, "fill_mode": "wrap"},
    "RandomShear": {"x_factor": 0.4, "y_factor": 0.3, "fill_mode": "constant", "fill_value": 7.0},
    "RandomCrop": {"height": 5, "width": 7},
    "RandomContrast": {"factor": 0.5},
    "RandomBrightness": {"factor": 0.3},
    "RandomPerspective": {"scale": 0.4},
    "RandomErasing": {"factor": (0.9, 1.0)},
    "RandomGaussianBlur": {"factor": (0.9, 1.0)},
    "RandomGrayscale": {},
    "RandomInvert": {},
    "RandomHue": {"factor": 0.5},
    "RandomSaturation": {"factor": (0.2, 0.8)},
    "RandomSharpness": {"factor": 0.8},
    "RandomColorDegeneration": {"factor": 0.8},
    "RandomColorJitter": {"brightness_factor": 0.2, "saturation_factor": 0.6, "hue_factor": 0.2},
    "RandomPosterization": {"factor": (2, 7)},
    "Solarization": {"addition_factor": 0.2, "threshold_factor": 0.6},
    "MixUp": {},
    "CutMix": {},
    "Mosaic": {},
}


def twice_with_gradients(call, images):
    """Two calls, so that the second shows the seed to have moved on."""
    x = tf.constant(images)
    with tf.GradientTape() as tape:
        tape.watch(x)
        first, second = call(x), call(x)
        total = tf.reduce_sum(second * rows(*second.shape))
    return (
        first,
        second,
        tf.convert_to_tensor(tape.gradient(total, x, unconnected_gradients="zero")),
    )


def compare(box, make, images=IMAGES):
    plain, traced = make(), gb.tensorflow.function(make())
    expected = twice_with_gradients(lambda x: plain(x, training=True), images)
    found = twice_with_gradients(
        lambda x: box.decrypt(traced(box.encrypt(x), training=True)), images
    )
    for ours, theirs, scale in zip(found, expected, (255, 255, 10), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5 * scale, strict=True)
    return expected


@pytest.mark.parametrize("name", LAYERS)
def test_a_seeded_layer_gives_keras_numbers(box, name):
    first, second, _ = compare(box, lambda: getattr(layers, name)(**LAYERS[name], seed=5))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("name", ["RandomRotation", "RandomCrop"])
def test_channels_may_come_first(box, name):
    options = {**LAYERS[name], "seed": 5, "data_format": "channels_first"}
    compare(box, lambda: getattr(layers, name)(**options), IMAGES.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("mode", MODES)
def test_every_fill_mode(box, mode, interpolation):
    options = {"fill_mode": mode, "fill_value": 9.0, "interpolation": interpolation, "seed": 2}
    compare(box, lambda: layers.RandomRotation(0.5, **options))


@pytest.mark.parametrize("shape", [(5, 4, 6, 2), (5, 1, 1, 1)])
def test_points_on_edges_and_far_outside_and_a_nan_pixel(box, shape):
    transforms = np.float32(
        [
            [1, 0, -0.5, 0, 1, 0.5, 0, 0],
            [4.5, 0, -25, 0, 4, -16, 0, 0],
            [7.25, 1, 0, -3, 6.5, 3, 0, 0],
            [1, 0, 0, 0, 1, 0, -0.5, 0],
            [1, 0, 0, 0, 1, 0, 0, 0],
        ]
    )

    def warps(x, transforms):
        fixed = {"images": x, "transforms": transforms, "output_shape": [7, 9], "fill_value": 3}
        return [
            tf.raw_ops.ImageProjectiveTransformV3(
                **fixed, interpolation=way, fill_mode=mode.upper()
            )
            for way, mode in itertools.product(["NEAREST", "BILINEAR"], MODES)
        ]

    images = rows(*shape)
    images[4, -1, -1, 0] = np.nan
    found = box.decrypt(gb.tensorflow.function(warps)(box.encrypt(images), box.encrypt(transforms)))
    np.testing.assert_allclose(found, warps(images, transforms), atol=1e-5)


def augmented(*augmentation):
    def build():
        head = [layers.Conv2D(2, 3), layers.GlobalAveragePooling2D(), layers.Dense(1)]
        return keras.Sequential([keras.Input((9, 12, 3)), *augmentation, *head])

    return compiled(build)


@pytest.mark.parametrize("restored", [False, True])
def test_sampling_positions_stay_unlabelled_from_step_to_step(owner, remote, served, restored):
    """So their lookups are ordinary ones. The default grant releases nothing that has a label."""
    table = owner.lend({"image": IMAGES / 255, "label": classes(4)}, remote, served)
    model = augmented(layers.RandomRotation(0.2), layers.RandomCrop(6, 6))
    net, options = gb.keras.SecretModel(model, remote), {"batch_size": 2, "verbose": 0}
    net.fit(table["image"], table["label"], epochs=3, **options)
    if restored:
        net.save(path := owner.path())
        net.restore(path)
    seeds = as_variables([variable for variable in model.variables if "seed" in variable.path])
    counts = [seed[1] for seed in remote._session.download(net._state.handles(seeds))]
    assert counts == [6, 12]


def test_a_private_run_warps_each_row_as_keras_does(owner, box):
    def make():
        # An angle without a range, since a private run draws numbers of its own.
        return augmented(layers.RandomRotation((0.1, 0.1), fill_mode="constant", fill_value=4.0))

    columns = {"image": np.tile(IMAGES / 255, (100, 1, 1, 1)), "y": classes(400)}
    options = {"batch_size": 400, "verbose": 0}
    table, plain, net = owner.lend(columns, box), make(), gb.keras.SecretModel(make(), box)
    plain.fit(*columns.values(), **options)
    net.fit(table["image"], table["y"], privacy=gb.Privacy(1e6, 1e-3, 80), **options)
    moved = [plain.get_weights()[0] - make().get_weights()[0]]
    moved.append(net.to_keras().get_weights()[0] - make().get_weights()[0])
    np.testing.assert_allclose(*moved, atol=0.05 * np.abs(moved[0]).max())


@pytest.mark.parametrize("name", ["MixUp", "CutMix", "Mosaic"])
def test_a_private_run_refuses_layers_that_mix_rows(owner, box, name):
    table = owner.lend({"image": IMAGES / 255, "y": classes(4)}, box)
    net = gb.keras.SecretModel(augmented(getattr(layers, name)(seed=1)), box)
    with pytest.raises(gb.PolicyError, match="MixUp and CutMix"):
        net.fit(table["image"], table["y"], privacy=gb.Privacy(5, 1e-3, 1), verbose=0)


@pytest.mark.parametrize(
    ("name", "remedy"), [("AugMix", "RandAugment"), ("RandomElasticTransform", "RandomPerspective")]
)
def test_the_other_layers_are_refused_in_training_alone(box, name, remedy):
    model = augmented(getattr(layers, name)(name="shaker"))
    net = gb.keras.SecretModel(model, box)
    with pytest.raises(gb.UnsupportedError, match=f"(?s)layer 'shaker' .*Use {remedy}"):
        net.fit(IMAGES, classes(4), verbose=0)
    found = box.decrypt(net.predict(IMAGES, verbose=0))
    np.testing.assert_allclose(found, model(IMAGES, training=False), rtol=1e-4)


def test_a_model_may_declare_its_images_as_bytes(box):
    def build():
        return keras.Sequential([keras.Input((9, 12, 3), dtype="uint8"), layers.Rescaling(0.5)])

    images = IMAGES.astype(np.uint8)
    found = gb.keras.SecretModel(build(), box).predict(box.encrypt(images), verbose=0)
    np.testing.assert_array_equal(box.decrypt(found), images * 0.5)
