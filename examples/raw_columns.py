"""Trains on a table's raw columns under the default grant, and leaves the owner a scorer.

    python examples/raw_columns.py

The customers are made up. The analyst sees no cell, no statistic, no loss and no weight.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers
from local_enclave import serve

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
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    return model


def main() -> float:
    with tempfile.TemporaryDirectory() as folder, serve() as (address, fingerprint):
        return _run(Path(folder), address, fingerprint)


def _run(folder: Path, address: str, fingerprint: str) -> float:
    key, sealed, grant, scorer = (folder / name for name in ("key", "table", "grant", "scorer"))
    # The owner, who publishes the names of the plans and nothing else.
    gb.owner.keygen(key)
    gb.owner.seal(customers(4000, seed=0), key, sealed, publish=["plan"])
    gb.owner.grant(sealed, key, grant, enclave=address, trust_key=fingerprint)

    # The analyst.
    with gb.Enclave.connect(address, trust_key=fingerprint) as box:
        table = box.load(sealed, grant=grant)
        net = gb.keras.SecretModel(model := classifier(), box)
        net.adapt(model.get_layer("scale"), table["bill"])
        net.fit(table, table["left"], epochs=4, verbose=0)
        net.export_scorer(table, scorer)

    # The owner again, who scores new customers with neither an enclave nor TensorFlow.
    new = customers(1000, seed=1)
    left = new.pop("left")
    return float(np.mean((np.ravel(gb.owner.score(scorer, new, key)["score"]) > 0.5) == left))


if __name__ == "__main__":
    print(f"Accuracy on new customers: {main():.1%}")
