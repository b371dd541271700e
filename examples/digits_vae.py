"""Trains a variational autoencoder with its own train_step on sealed images of digits.

The grant is the default one, so the analyst sees no result. The owner opens the losses, and each
image's code. The 1,797 images are the UCI optical digits data, which scikit-learn ships.
"""

import tempfile
from pathlib import Path

import keras
import tensorflow as tf
from keras import layers, ops
from local_enclave import serve
from sklearn.datasets import load_digits

import glovebox as gb

PIXELS, CODE = 64, 4


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        image = keras.Input((PIXELS,))
        hidden = layers.Dense(48, "relu")(image)
        moments = {"mean": layers.Dense(CODE)(hidden), "log_variance": layers.Dense(CODE)(hidden)}
        self.encoder = keras.Model(image, moments)
        self.decoder = keras.Sequential(
            [keras.Input((CODE,)), layers.Dense(48, "relu"), layers.Dense(PIXELS)]
        )
        self.seeds = keras.random.SeedGenerator(0)
        self.mean_loss = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.mean_loss]

    def train_step(self, images):
        with tf.GradientTape() as tape:
            moments = self.encoder(images)
            mean, variance = moments["mean"], ops.exp(moments["log_variance"])
            noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
            logits = self.decoder(mean + ops.sqrt(variance) * noise)
            error = ops.binary_crossentropy(images, logits, from_logits=True)
            divergence = (mean**2 + variance - moments["log_variance"] - 1) / 2
            loss = ops.mean(ops.sum(error, 1) + ops.sum(divergence, 1))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.mean_loss.update_state(loss)
        return {"loss": self.mean_loss.result()}


def run(folder: Path, address: str, fingerprint: str) -> list[float]:
    key, sealed, grant = folder / "owner.key", folder / "digits.sealed", folder / "digits.grant"

    # The owner.
    gb.owner.keygen(key)
    gb.owner.seal({"image": load_digits().data / 16}, key, sealed)
    gb.owner.grant(sealed, key, grant, enclave=address, trust_key=fingerprint)

    # The analyst.
    with gb.Enclave.connect(address, trust_key=fingerprint) as box:
        images = box.load(sealed, grant=grant)["image"]
        model = Autoencoder()
        model.compile(keras.optimizers.Adam(0.005))
        net = gb.keras.SecretModel(model, box)
        net.fit(images, epochs=20, verbose=0)
        box.export(net.sealed_history, folder / "history.sealed")
        codes = gb.keras.SecretModel(model.encoder, box).predict(images, verbose=0)
        box.export({"code": codes["mean"]}, folder / "codes.sealed")

    # The owner again.
    losses = gb.owner.open(folder / "history.sealed", key)["loss"].tolist()
    codes = gb.owner.open(folder / "codes.sealed", key)["code"]
    print(f"The loss fell from {losses[0]:.1f} to {losses[-1]:.1f}. The first code: {codes[0]}")
    return losses


def main() -> list[float]:
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder, serve() as (address, fingerprint):
        return run(Path(folder), address, fingerprint)


if __name__ == "__main__":
    main()
