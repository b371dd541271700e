"""Trains on the Adult census table with differential privacy, and takes the model home.

    python examples/adult_private.py adult.data adult.test

Both files are in the UCI Machine Learning Repository, from Barry Becker and Ronny Kohavi.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
from local_enclave import serve

import glovebox as gb

# The files have no header. These are age, weight in the survey, years of education, capital gain
# and loss, and hours a week. Ranges are public guesses: a value outside its range is clipped.
RANGES = {
    "column_1": (15, 70),
    "column_3": (0, 1_000_000),
    "column_5": (1, 16),
    "column_11": (0, 10_000),
    "column_12": (0, 3_000),
    "column_13": (10, 70),
}
FEATURES, LABEL = [f"column_{number}" for number in range(1, 15)], "column_15"
PRIVACY = gb.Privacy(epsilon=1.0, delta=1e-5, clip_norm=1.0)


def classifier() -> keras.Model:
    model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    return model


def main(train_file: str, test_file: str) -> float:
    with tempfile.TemporaryDirectory() as folder, serve() as (address, fingerprint):
        key, sealed, test, grant = (Path(folder, name) for name in ("key", "a", "b", "grant"))
        # The owner.
        gb.owner.keygen(key)
        gb.owner.seal(train_file, key, sealed)
        options = {"enclave": address, "trust_key": fingerprint, "epsilon": 1, "delta": 1e-5}
        print(gb.owner.grant(sealed, key, grant, **options))

        # The analyst.
        with gb.Enclave.connect(address, trust_key=fingerprint) as box:
            table = box.load(sealed, grant=grant)
            net = gb.keras.SecretModel(classifier(), box)
            x, y = table.features(FEATURES, RANGES), table[LABEL]
            net.fit(x, y, batch_size=512, epochs=10, verbose=0, privacy=PRIVACY)
            model = net.to_keras()

        # The owner again, who scores the plain model on rows that it has not seen.
        gb.owner.seal(test_file, key, test, like=sealed)
        with gb.Enclave() as box:
            table = box.load(test, key=key)
            x, y = box.decrypt([table.features(FEATURES, RANGES), table[LABEL]])
    return float(np.mean((np.ravel(model(x)) > 0.5) == y))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(f"Accuracy on the test rows: {main(*sys.argv[1:]):.1%}")
