"""Two owners' tables are joined and trained on, and both approve the result.

    python examples/two_owners.py

The people are made up. A bank knows who repaid a loan, and a shop knows how they shop. Neither
shows the other its file, and the analyst sees no cell, no weight and not even how many rows match.
"""

import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from local_enclave import serve

import glovebox as gb

FEATURES = ["income", "job", "spending", "pays_by"]


def write_tables(folder: Path, count: int = 3000) -> None:
    """bank.csv and shop.csv, each with its own four fifths of the people, in its own order."""
    random = np.random.default_rng(0)
    people = pd.DataFrame(
        {
            "customer": [f"C{number:05}" for number in range(count)],
            "income": random.normal(40, 10, count).round(1),
            "job": random.choice(["clerk", "nurse", "student", "welder"], count),
            "spending": random.gamma(4, 50, count).round(2),
            "pays_by": random.choice(["card", "cash", "instalments"], count),
        }
    )
    odds = (people["income"] - 40) / 6 - (people["job"] == "student")
    odds += (200 - people["spending"]) / 60 - 2 * (people["pays_by"] == "instalments")
    people["repaid"] = (odds + random.logistic(1, 0.5, count) > 0).astype(int)
    owned = {"bank": ["income", "job", "repaid"], "shop": ["spending", "pays_by"]}
    for name, columns in owned.items():
        rows = people.sample(frac=0.8, random_state=random)
        rows[["customer", *columns]].to_csv(folder / f"{name}.csv", index=False)


def lend(own: Path, address: str, fingerprint: str) -> None:
    """What each owner does alone. The default grant lets nothing back to the analyst."""
    key, sealed, grant = map(own.with_suffix, (".key", ".sealed", ".grant"))
    gb.owner.keygen(key)
    gb.owner.seal(own.with_suffix(".csv"), key, sealed, id=["customer"])
    gb.owner.grant(sealed, key, grant, enclave=address, trust_key=fingerprint)


def analyse(folder: Path, address: str, fingerprint: str) -> None:
    """The analyst has the sealed tables and the grants, and leaves scores.sealed."""
    model = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    with gb.Enclave.connect(address, trust_key=fingerprint) as box:
        bank = box.load(folder / "bank.sealed", grant=folder / "bank.grant")
        shop = box.load(folder / "shop.sealed", grant=folder / "shop.grant")
        train, test = bank.merge(shop, on="customer").split(0.8, seed=0)
        net = gb.keras.SecretModel(model, box)
        net.fit(train.features(FEATURES), train["repaid"], epochs=5, verbose=0)
        score = net.predict(test.features(FEATURES), verbose=0)[:, 0]
        scores = {"customer": test["customer"], "repaid": test["repaid"], "score": score}
        box.export(scores, folder / "scores.sealed")


def main() -> list[pd.DataFrame]:
    """The scores, as the bank and then the shop open them."""
    with tempfile.TemporaryDirectory() as name, serve() as (address, fingerprint):
        write_tables(folder := Path(name))
        bank, shop, result = folder / "bank", folder / "shop", folder / "scores.sealed"
        for own in bank, shop:
            lend(own, address, fingerprint)
        analyse(folder, address, fingerprint)

        # Each owner reads what an approval agrees to, and sends it to the other.
        for own in bank, shop:
            said = gb.owner.approve(result, own.with_suffix(".key"), own.with_suffix(".approval"))
            print(f"The {own.name} is told:\n{said}\n")
        opened = [
            gb.owner.open(result, own.with_suffix(".key"), approval=other.with_suffix(".approval"))
            for own, other in [(bank, shop), (shop, bank)]
        ]
    return list(map(pd.DataFrame, opened))


if __name__ == "__main__":
    scores, _ = main()
    accuracy = ((scores["score"] > 0.5) == scores["repaid"]).mean()
    print(f"{scores.head()}\nAccuracy on {len(scores)} customers whom both know: {accuracy:.1%}")
