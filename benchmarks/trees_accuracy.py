"""Boosted trees beside LightGBM with the same settings, on Adult, the bank table and a regression.

    python benchmarks/trees_accuracy.py FOLDER

FOLDER holds adult.data and adult.test, by Barry Becker and Ronny Kohavi, and bank.csv, by Moro,
Cortez and Rita, all from the UCI repository. It needs lightgbm and scikit-learn.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from adult_table import COLUMNS
from sklearn.datasets import make_friedman1
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import KFold

import glovebox as gb

Split = tuple[pd.DataFrame, pd.DataFrame]

SETTINGS = {"n_estimators": 100, "max_depth": 6, "learning_rate": 0.1, "reg_lambda": 1.0}
SETTINGS |= {"min_child_weight": 1.0}
BINS = 64
# Without these, LightGBM would stop at 31 leaves, and keep 20 rows in each.
AS_OURS = {"num_leaves": 2**6, "min_child_samples": 1, "max_bin": BINS - 1}
FOLDS = 5
ADULT_TARGET, TOLERANCE = 0.925, 0.01


def with_categories(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.astype(dict.fromkeys(rows.select_dtypes(exclude=["number", "bool"]), "category"))


def adult(folder: Path) -> list[Split]:
    """Its own training and test sets. A question mark is a gap."""
    options = {"names": COLUMNS, "skipinitialspace": True, "na_values": "?", "comment": "|"}
    train, test = (pd.read_csv(folder / name, **options) for name in ("adult.data", "adult.test"))
    rows = pd.concat([train, test], ignore_index=True)
    rows = with_categories(rows.assign(income=rows["income"].str.startswith(">")))
    return [(rows[: len(train)], rows[len(train) :])]


def folds(rows: pd.DataFrame) -> list[Split]:
    splits = KFold(FOLDS, shuffle=True, random_state=0).split(rows)
    return [(rows.iloc[train], rows.iloc[test]) for train, test in splits]


def tasks(folder: Path) -> Iterator[tuple[str, str, list[Split]]]:
    """Each one's title, label and splits. A label that is boolean is classified."""
    yield "Adult", "income", adult(folder)
    bank = pd.read_csv(folder / "bank.csv", sep=";")
    yield "Bank", "y", folds(with_categories(bank.assign(y=bank["y"] == "yes")))
    yield "Adult's ages", "age", adult(folder)
    x, y = make_friedman1(25_000, noise=1.0, random_state=0)
    rows = pd.DataFrame(x).add_prefix("x").assign(y=y)
    yield "Friedman 1", "y", [(rows[:20_000], rows[20_000:])]


def ours(box: gb.Enclave, split: Split, label: str) -> np.ndarray:
    """The two parts are sealed apart, with secret category names."""
    with tempfile.TemporaryDirectory() as name:
        key, paths = Path(name, "key"), [Path(name, "train"), Path(name, "test")]
        gb.owner.keygen(key)
        for rows, path in zip(split, paths, strict=True):
            gb.owner.seal(rows, key, path)
        train, test = (box.load(path, key=key) for path in paths)
        is_classes = split[0][label].dtype == bool
        kind = gb.trees.BoostingClassifier if is_classes else gb.trees.BoostingRegressor
        model = kind(**SETTINGS, max_bins=BINS).fit(train.drop(columns=[label]), train[label])
        return box.decrypt(model.predict_proba(test)[:, 1] if is_classes else model.predict(test))


def theirs(split: Split, label: str, **settings: Any) -> np.ndarray:
    (x, y), test = (split[0].drop(columns=label), split[0][label]), split[1].drop(columns=label)
    if y.dtype == bool:
        return lightgbm.LGBMClassifier(**settings, verbose=-1).fit(x, y).predict_proba(test)[:, 1]
    return lightgbm.LGBMRegressor(**settings, verbose=-1).fit(x, y).predict(test)


def score(splits: list[Split], label: str, predictions: list[np.ndarray]) -> float:
    """The mean over the splits."""
    metric = roc_auc_score if splits[0][1][label].dtype == bool else r2_score
    pairs = zip(splits, predictions, strict=True)
    return float(np.mean([metric(test[label], found) for (_, test), found in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print("| Table | Score | Glovebox | LightGBM | Difference | LightGBM's defaults | Target |")
    print("|---|---|---|---|---|---|---|")
    with gb.Enclave() as box:
        for title, label, splits in tasks(folder):
            own = score(splits, label, [ours(box, split, label) for split in splits])
            same, default = (
                score(splits, label, [theirs(split, label, **settings) for split in splits])
                for settings in (SETTINGS | AS_OURS, {})
            )
            metric = "AUC" if splits[0][0][label].dtype == bool else "R²"
            least = ADULT_TARGET if title == "Adult" else (1 - TOLERANCE) * same
            print(
                f"| {title} | {metric} | {own:.4f} | {same:.4f} | {own / same - 1:+.2%} | "
                f"{default:.4f} | {'met' if own >= least else 'missed'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
