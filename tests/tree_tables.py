"""A small table with gaps, categories and three kinds of label, and trees fitted on it."""

import numpy as np
import pandas as pd

import glovebox as gb

FEATURES = ["age", "hours", "job", "night"]
LABELS = {"leaves": "BoostingClassifier", "grade": "BoostingClassifier", "pay": "BoostingRegressor"}


def workers(rows=400, seed=0, jobs=("welder", "clerk", "nurse", "baker", "Cook", "pilot")):
    random = np.random.default_rng(seed)

    def gappy(values):
        return pd.Series(values).mask(random.random(rows) < 0.15)

    frame = pd.DataFrame(
        {
            "age": random.integers(18, 70, rows),
            "hours": gappy(random.normal(40, 10, rows)),
            "job": gappy(random.choice(jobs, rows)),
            "night": random.random(rows) < 0.3,
        }
    )
    pay = frame["age"] / 20 + frame["hours"].fillna(70) / 10 + frame["night"]
    pay += 2 * frame["job"].isin(["nurse", "welder"]) - 2 * frame["job"].isna()
    grade = np.array(["low", "mid", "top"])[np.digitize(pay, [6, 8])]
    return frame.assign(pay=pay, leaves=np.where(pay > 7, "yes", "no"), grade=grade)


def estimator(label, **parameters):
    small = {"n_estimators": 8, "max_depth": 3, "learning_rate": 0.5, "max_bins": 16}
    return getattr(gb.trees, LABELS[label])(**small | parameters)


def fitted(table, label, **parameters):
    return estimator(label, **parameters).fit(table.loc[:, FEATURES], table[label])


def scores(model, rows):
    return getattr(model, "predict_proba", model.predict)(rows)


def opened(box, owner, **values):
    box.export(values, path := owner.path())
    return owner.open(path)
