"""How close synthetic Adult is to the real table, and how well a model that is trained on it does.

    python benchmarks/synthesis.py adult.data adult.test

Both files are in the UCI Machine Learning Repository, from Barry Becker and Ronny Kohavi.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from grants import grant
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from timing import machine

import glovebox as gb

NAMES = [
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
]
# Limits such as a questionnaire has. The categories are all that occur, as a codebook lists them.
RANGES = {
    "age": (16, 100),
    "fnlwgt": (0, 2_000_000),
    "education-num": (1, 16),
    "capital-gain": (0, 99_999),
    "capital-loss": (0, 99_999),
    "hours-per-week": (0, 99),
}
LABEL, DELTA, BINS = "income", 1e-6, (10, 20, 32)


def read(path: str) -> pd.DataFrame:
    frame = pd.read_csv(path, names=NAMES, skipinitialspace=True, na_values="?", comment="|")
    return frame.assign(income=frame[LABEL].str.rstrip("."))


def schema_of(real: pd.DataFrame) -> dict:
    def field(name: str) -> dict:
        if name not in RANGES:
            return {"type": "string", "categories": sorted(real[name].dropna().unique())}
        low, high = RANGES[name]
        return {"type": "integer", "constraints": {"minimum": low, "maximum": high}}

    return {"fields": [{"name": name, **field(name)} for name in NAMES]}


def codes(frame: pd.DataFrame, real: pd.DataFrame, name: str, bins: int) -> np.ndarray:
    """Equal bins between the real column's extremes, or its categories. A gap is one more."""
    if name not in RANGES:
        return pd.Index(real[name].dropna().unique()).get_indexer(frame[name]) + 1
    edges = np.linspace(real[name].min(), real[name].max(), bins + 1)[1:-1]
    return np.where(frame[name].isna(), 0, np.digitize(frame[name], edges) + 1)


def distance(fake: pd.DataFrame, real: pd.DataFrame, bins: int) -> float:
    """The mean total-variation distance over all pairs of columns."""
    sides = [[codes(frame, real, name, bins) for name in NAMES] for frame in (fake, real)]
    size, distances = 1 + max(own.max() for side in sides for own in side), []
    for i, j in itertools.combinations(range(len(NAMES)), 2):
        p, q = (np.bincount(x[i] * size + x[j], minlength=size**2) / len(x[i]) for x in sides)
        distances.append(np.abs(p - q).sum() / 2)
    return float(np.mean(distances))


def auc(train: pd.DataFrame, test: pd.DataFrame) -> float:
    """Of gradient-boosted trees with their default settings, on the real test rows."""
    kinds = {name: "category" for name in NAMES if name not in RANGES and name != LABEL}
    x, test_x = (frame.drop(columns=LABEL).astype(kinds) for frame in (train, test))
    model = HistGradientBoostingClassifier(random_state=0).fit(x, train[LABEL] == ">50K")
    return float(roc_auc_score(test[LABEL] == ">50K", model.predict_proba(test_x)[:, 1]))


def scores(fake: pd.DataFrame, real: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    distances = {f"{bins} bins": distance(fake, real, bins) for bins in BINS}
    return distances | {"AUC": auc(fake, test)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="adult.data")
    parser.add_argument("test", help="adult.test")
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 0.1])
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    real, test = read(args.train), read(args.test)
    print(machine())
    baselines = {
        "real rows, drawn again": real.sample(frac=1, replace=True, random_state=0),
        "independent columns": real.apply(lambda x: x.sample(frac=1, ignore_index=True)),
    }
    found = {name: scores(frame, real, test) for name, frame in baselines.items()}
    print(pd.DataFrame(found).T.round(4))
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        key, sealed = Path(folder, "key"), Path(folder, "sealed")
        gb.owner.keygen(key)
        gb.owner.seal(real, key, sealed, schema=schema_of(real))
        table = box.load(sealed, grant=grant(box, sealed, key, epsilon=1e4, delta=0.1))
        for epsilon in args.epsilon:
            runs = []
            for _ in range(args.runs):
                start = time.perf_counter()
                fake = table.synthesize(privacy=gb.Privacy(epsilon, DELTA), label=LABEL)
                runs.append({"seconds": time.perf_counter() - start} | scores(fake, real, test))
            print(f"\nepsilon {epsilon:g}, delta {DELTA:g}, {args.runs} runs")
            print(pd.DataFrame(runs).agg(["mean", "min", "max"]).round(4))


if __name__ == "__main__":
    main()
