"""The accuracy and time of private trees with their default settings, beside plain LightGBM.

    python benchmarks/trees_private.py adult.data adult.test

Both files are in the UCI Machine Learning Repository, from Barry Becker and Ronny Kohavi. With one
file, a fifth of it is held out, which is how the defaults were chosen.
"""

import argparse
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from adult_table import CATEGORICAL, COLUMNS, load, read
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score
from timing import machine

import glovebox as gb

DELTA = 1e-5
# By label: two classes, six classes, and a number.
METRICS = {"income": "AUC", "relationship": "accuracy", "age": "R²"}


def read_test(path: str) -> pd.DataFrame:
    rows = pd.read_csv(path, names=COLUMNS, skipinitialspace=True, comment="|")
    return rows.assign(income=rows["income"].str.rstrip("."))


def score(label: str, truth: pd.Series, predicted: np.ndarray) -> float:
    """`predicted` has a column for each class, in the order of the categories."""
    if label not in CATEGORICAL:
        return float(r2_score(truth, predicted))
    if label == "income":
        return float(roc_auc_score(truth.cat.codes, predicted[:, 1]))
    return float(accuracy_score(truth.cat.codes, predicted.argmax(axis=1)))


def plain_score(label: str, train: pd.DataFrame, test: pd.DataFrame) -> float:
    x, test_x = train.drop(columns=label), test.drop(columns=label)
    if label in CATEGORICAL:
        model = lightgbm.LGBMClassifier(verbose=-1).fit(x, train[label].cat.codes)
        return score(label, test[label], model.predict_proba(test_x))
    model = lightgbm.LGBMRegressor(verbose=-1).fit(x, train[label])
    return score(label, test[label], model.predict(test_x))


def private_run(box: gb.Enclave, table, label: str, test: pd.DataFrame, epsilon: float) -> dict:
    is_classifier = label in CATEGORICAL
    model = (gb.trees.BoostingClassifier if is_classifier else gb.trees.BoostingRegressor)()
    start = time.perf_counter()
    model.fit(table.drop(columns=[label]), table[label], privacy=gb.Privacy(epsilon, DELTA))
    seconds = time.perf_counter() - start
    predict = model.predict_proba if is_classifier else model.predict
    return {"seconds": seconds, "score": score(label, test[label], box.decrypt(predict(test)))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="adult.data")
    parser.add_argument("test", nargs="?", help="adult.test")
    parser.add_argument("--label", nargs="+", choices=METRICS, default=list(METRICS))
    parser.add_argument("--epsilon", type=float, nargs="+", default=[0.1, 1, 8])
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    train = read(args.train)
    if args.test:
        test = read_test(args.test).astype(train.dtypes)
    else:
        test = train.sample(frac=0.2, random_state=0)
        train = train.drop(index=test.index)
    print(machine())
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        table = load(box, train, Path(folder))
        for label in args.label:
            print(f"{label}, {METRICS[label]}: LightGBM {plain_score(label, train, test):.4f}")
            for epsilon in args.epsilon:
                runs = [private_run(box, table, label, test, epsilon) for _ in range(args.runs)]
                scores, seconds = (pd.DataFrame(runs)[name] for name in ("score", "seconds"))
                print(
                    f"  epsilon {epsilon:g}: {scores.mean():.4f} ({scores.min():.4f} to "
                    f"{scores.max():.4f} in {args.runs} runs), median {seconds.median():.1f} s"
                )


if __name__ == "__main__":
    main()
