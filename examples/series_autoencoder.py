"""Finds a fault in a pump's sealed readings, with an autoencoder on windows of the series.

The readings are made up. Under the default grant the analyst sees none of them, and no result:
each window's error and its code from the encoder are sealed for the owner.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers
from local_enclave import serve

import glovebox as gb

STEPS, ROWS, HEALTHY, FAULT = 32, 3000, 2000, 2600


def readings() -> dict[str, np.ndarray]:
    random, phase = np.random.default_rng(0), np.arange(ROWS) * 2 * np.pi / 48
    pressure = 6 + np.sin(phase) + random.normal(0, 0.05, ROWS)
    flow = 40 + 8 * np.cos(phase) + random.normal(0, 0.4, ROWS)
    flow[FAULT : FAULT + 24] = 40  # The flow meter sticks.
    return {"pressure": pressure, "flow": flow}


def autoencoder() -> keras.Model:
    encoder = keras.Sequential(
        [
            keras.Input((STEPS, 2)),
            layers.Conv1D(8, 5, strides=2, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dense(3),
        ],
        name="encoder",
    )
    decoder = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(STEPS // 2 * 8, activation="relu"),
            layers.Reshape((STEPS // 2, 8)),
            layers.Conv1DTranspose(2, 5, strides=2, padding="same"),
        ]
    )
    model = keras.Sequential([keras.Input((STEPS, 2)), encoder, decoder])
    model.compile(keras.optimizers.Adam(0.003), "mse")
    return model


def analyse(box: gb.Enclave, sealed: Path, grant: Path, result: Path) -> None:
    series = box.load(sealed, grant=grant).features(["pressure", "flow"])
    windows = gb.sliding_window_view(series, STEPS, axis=0).mT  # [windows, steps, features]
    healthy = windows[: HEALTHY - STEPS]

    model = autoencoder()
    net = gb.keras.SecretModel(model, box)
    net.fit(healthy, healthy, epochs=5, verbose=0)

    error = gb.mean((net.predict(windows, verbose=0) - windows) ** 2, axis=(1, 2))
    code = gb.keras.SecretModel(model.get_layer("encoder"), box).predict(windows, verbose=0)
    box.export({"error": error, "code": code}, result)


def main() -> int:
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder, serve() as (address, fingerprint):
        key, sealed, grant, result = (Path(folder, n) for n in ("key", "table", "grant", "result"))
        gb.owner.keygen(key)
        gb.owner.seal(readings(), key, sealed)
        gb.owner.grant(sealed, key, grant, enclave=address, trust_key=fingerprint)
        with gb.Enclave.connect(address, trust_key=fingerprint) as box:
            analyse(box, sealed, grant, result)
        worst = int(gb.owner.open(result, key)["error"].argmax())
    print(f"The strangest window holds rows {worst} to {worst + STEPS - 1}.")
    return worst


if __name__ == "__main__":
    main()
