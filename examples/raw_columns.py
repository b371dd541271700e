"""Trains on a table's raw columns under the default grant, and leaves the owner a scorer.

    python examples/raw_columns.py

The customers are made up. The analyst sees no cell, no statistic, no loss and no weight.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

import glovebox as gb

PLANS = ["basic", "family", "student", "business"]


def customers(count: int, seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    plan, calls = random.choice(PLANS, count), random.integers(0, 6, count)
    bill = random.gamma(9, 5, count)
    risk = 3.0 * (plan == "student") + 3.0 * (calls >= 4) + (bill - 60) / 8
    left = (risk + random.logistic(0, 0.5, count) > 0).astype(np.int64)
    return {"plan": plan, "calls": calls, "bill": bill, "left": left}


def classifier() -> keras.Model:
    """Ordinary Keras. Each input is named after a column."""
    plan = keras.Input((1,), dtype="string", name="plan")
    calls = keras.Input((1,), dtype="int64", name="calls")
    bill = keras.Input((1,), name="bill")
    features = [
        layers.StringLookup(vocabulary=PLANS, output_mode="one_hot")(plan),
        layers.IntegerLookup(vocabulary=list(range(6)), output_mode="one_hot")(calls),
        layers.Normalization(name="scale")(bill),
    ]
    hidden = layers.Dense(16, "relu")(layers.Concatenate()(features))
    model = keras.Model([plan, calls, bill], layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    return model


def main() -> float:
    serve = [sys.executable, "-m", "glovebox", "serve"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as enclave,
    ):
        try:
            _, _, address, _, fingerprint = enclave.stdout.readline().split()
            return _run(Path(folder), address, fingerprint)
        finally:
            enclave.kill()


def _run(folder: Path, address: str, fingerprint: str) -> float:
    key, sealed, grant, result = (folder / name for name in ("key", "table", "grant", "result"))
    # The owner, who publishes the names of the plans and nothing else.
    gb.owner.keygen(key)
    gb.owner.seal(customers(4000, seed=0), key, sealed, publish=["plan"])
    gb.owner.grant(sealed, key, grant, enclave=address, trust_key=fingerprint)

    # The analyst.
    with gb.Enclave.connect(address, trust_key=fingerprint) as box:
        train, test = box.load(sealed, grant=grant).split(0.8, seed=0)
        net = gb.keras.SecretModel(model := classifier(), box)
        net.adapt(model.get_layer("scale"), train["bill"])
        net.fit(train, train["left"], epochs=5, verbose=0)
        metrics = net.evaluate(test, test["left"], verbose=0, decrypt=False, return_dict=True)
        box.export(metrics, result)

    # The owner again.
    return float(gb.owner.open(result, key)["accuracy"])


if __name__ == "__main__":
    print(f"Accuracy on the test rows: {main():.1%}")
