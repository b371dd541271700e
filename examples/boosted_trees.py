"""Fits boosted trees under the default grant, and leaves the owner a report and a scorer.

    python examples/boosted_trees.py

The loans are made up. The analyst sees no cell, no category name, no split and no loss.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from local_enclave import serve

import glovebox as gb

PURPOSES = ["car", "home", "holiday", "studies", "business"]


def loans(count: int, seed: int) -> dict[str, np.ndarray]:
    """A loan fails if it is large for the income, or for a risky purpose. The branch is noise."""
    random = np.random.default_rng(seed)
    income, amount = random.lognormal(10.5, 0.5, count), random.lognormal(9.5, 0.7, count)
    purpose, undeclared = random.choice(PURPOSES, count), random.random(count) < 0.1
    risk = 3 * np.log(amount / income) + 3 * np.isin(purpose, ["holiday", "business"])
    failed = risk + 2 * undeclared + random.logistic(0, 0.5, count) > 0
    return {
        "income": np.where(undeclared, np.nan, income),
        "amount": amount,
        "purpose": purpose,
        "branch": random.integers(1, 30, count),
        "failed": failed,
    }


def main() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, serve() as (address, fingerprint):
        return _run(Path(folder), address, fingerprint)


def _run(folder: Path, address: str, fingerprint: str) -> dict[str, Any]:
    names = "key", "table", "grant", "report", "scorer"
    key, sealed, grant, report, scorer = (folder / name for name in names)
    # The owner.
    gb.owner.keygen(key)
    gb.owner.seal(loans(8000, seed=0), key, sealed)
    gb.owner.grant(sealed, key, grant, enclave=address, trust_key=fingerprint)

    # The analyst. Gaps and categories go in as they are, and nothing needs scaling.
    with gb.Enclave.connect(address, trust_key=fingerprint) as box:
        train, held = box.load(sealed, grant=grant).split(0.8, seed=0)
        x, x_held = (part.drop(columns=["failed"]) for part in (train, held))
        trees = gb.trees.BoostingClassifier(n_estimators=100, max_depth=4, learning_rate=0.2)
        # All rounds run, and the enclave keeps the trees up to the best one.
        trees.fit(x, train["failed"], eval_set=(x_held, held["failed"]))
        summary = {"best_round": trees.best_iteration_, "importance": trees.feature_importances_}
        box.export(summary, report)
        trees.export_scorer(x, scorer)

    # The owner again, who scores new loans without an enclave.
    found, new = gb.owner.open(report, key), loans(2000, seed=1)
    failed = new.pop("failed")
    chances = gb.owner.score(scorer, new, key)["score"][:, 1]
    return {
        "best round": int(found["best_round"]),
        "importances": dict(zip(new, found["importance"].tolist(), strict=True)),
        "accuracy": float(np.mean((chances > 0.5) == failed)),
    }


if __name__ == "__main__":
    found = main()
    print(f"Round {found['best round']} was the best, counting from 0.")
    for name, share in found["importances"].items():
        print(f"{name:>8} gave {share:.0%} of the gain")
    print(f"Accuracy on new loans: {found['accuracy']:.1%}")
