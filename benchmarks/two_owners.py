"""A model on two owners' sealed halves of Adult, beside Keras on pandas's join and on each half.

    python benchmarks/two_owners.py adult.data

Each owner has some of the columns and its own four fifths of the rows, shuffled. All four models
are tested on the same rows: a quarter of the people whom both have. An owner alone trains on all
its other rows, and is given their labels. The status is 1 if the joined model falls short.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from grants import grant
from sklearn.metrics import roc_auc_score

import glovebox as gb

NAMES = [
    *("age", "employer", "weight", "education", "school_years", "marriage", "job", "household"),
    *("race", "sex", "gain", "loss", "hours", "country", "income"),
]
FIRST = ["age", "marriage", "household", "race", "sex", "country", "weight"]
SECOND = ["employer", "education", "school_years", "job", "gain", "loss", "hours"]
FIT = {"batch_size": 128, "epochs": 10, "verbose": 0}
# How far the joined model's AUC may be from that of Keras.
TOLERANCE = 0.005


def halves(path: str, seed: int) -> list[pd.DataFrame]:
    people = pd.read_csv(path, names=NAMES, skipinitialspace=True, comment="|")
    random = np.random.default_rng(seed)
    people["id"] = [f"P{number}" for number in range(len(people))]
    people["rich"] = people["income"].str.startswith(">").astype(int)
    people["held_out"] = random.random(len(people)) < 0.25
    return [people.sample(frac=0.8, random_state=random) for _ in range(2)]


def classifier(seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")
    return model


def plain_auc(rows: pd.DataFrame, columns: list[str], tested: pd.Series, seed: int) -> float:
    parts = [
        (cells - cells.mean()) / cells.std(ddof=0)
        if pd.api.types.is_numeric_dtype(cells)
        else pd.get_dummies(cells)
        for _, cells in rows[columns].items()
    ]
    x, y = pd.concat(parts, axis=1).to_numpy("float32"), rows["rich"].to_numpy()
    train, test = ~rows["held_out"].to_numpy(), rows["id"].isin(tested).to_numpy()
    (model := classifier(seed)).fit(x[train], y[train], **FIT)
    return roc_auc_score(y[test], np.ravel(model(x[test])))


def sealed_scores(first: pd.DataFrame, second: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Under default grants. The first owner opens the scores with the second's approval."""
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        keys, tables = [Path(folder, f"{name}.key") for name in "ab"], []
        for key, rows in zip(keys, (first, second), strict=True):
            gb.owner.keygen(key)
            gb.owner.seal(rows, key, sealed := key.with_suffix(".sealed"), id=["id"])
            tables.append(box.load(sealed, grant=grant(box, sealed, key)))
        both = tables[0].merge(tables[1], on="id")
        train, test = both[~both["held_out"]], both[both["held_out"]]
        net = gb.keras.SecretModel(classifier(seed), box)
        net.fit(train.features(FIRST + SECOND), train["rich"], **FIT)
        score = net.predict(test.features(FIRST + SECOND), 1024, verbose=0)[:, 0]
        result, approval = Path(folder, "scores.sealed"), Path(folder, "b.approval")
        box.export({"id": test["id"], "rich": test["rich"], "score": score}, result)
        gb.owner.approve(result, keys[1], approval)
        return pd.DataFrame(gb.owner.open(result, keys[0], approval=approval))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adult", help="adult.data")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    first, second = halves(args.adult, args.seed)
    left, right = first[["id", "rich", "held_out", *FIRST]], second[["id", *SECOND]]
    both = left.merge(right, on="id")
    tested = both["id"][both["held_out"]]

    scores = sealed_scores(left, right, args.seed)
    assert scores["id"].tolist() == tested.tolist(), "the two joins have different rows"
    ours = roc_auc_score(scores["rich"], scores["score"])
    plain, *alone = (
        plain_auc(rows, columns, tested, args.seed)
        for rows, columns in [(both, FIRST + SECOND), (first, FIRST), (second, SECOND)]
    )
    print(f"{len(first):,} rows each, {len(both):,} in both, {len(tested):,} tested. AUC:")
    names = ["Glovebox, joined", "Keras, pandas's join", "First alone", "Second alone"]
    for name, auc in zip(names, [ours, plain, *alone], strict=True):
        print(f"  {name:<22}{auc:.4f}")
    return abs(ours - plain) <= TOLERANCE and ours > max(alone)


if __name__ == "__main__":
    sys.exit(not main())
