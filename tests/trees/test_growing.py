"""The fit from binned rows, against plain NumPy and XGBoost on the same bins."""

import numpy as np
import pytest
from plain_boosting import Rows, fit, margins_of, reference

SIZES, CATEGORICAL = (40, 12, 4, 3, 8, 6), (1, 2, 4)


def made_up(classes, rows=1500, seed=0, weighted=False):
    random = np.random.default_rng(seed)
    bins = np.stack([random.integers(0, size, rows) for size in SIZES], 1).astype(np.uint8)
    bins[:, 1] = np.minimum(random.geometric(0.4, rows), 11)  # Its last categories are rare.
    effects = [np.random.default_rng(size).normal(size=size) for size in SIZES]
    effects[0] = np.r_[1, np.linspace(-1, 1, 39)]
    score = sum(effect[own] for effect, own in zip(effects, bins.T, strict=True))
    score += (bins[:, 0] > 20) * effects[4][bins[:, 4]] + random.normal(size=rows)
    if classes:
        score = np.searchsorted(np.quantile(score, np.linspace(0, 0.8, classes + 1)[1:-1]), score)
    weights = random.uniform(0.2, 2, rows).astype(np.float32) if weighted else None
    return Rows(bins, score.astype(np.float32), weights)


@pytest.mark.parametrize(
    ("classes", "weighted", "settings"),
    [
        (None, False, {}),
        (None, True, {"reg_lambda": 0, "min_child_weight": 0, "learning_rate": 1}),
        (None, True, {"reg_alpha": 8, "reg_lambda": 5, "gamma": 30, "min_child_weight": 60}),
        (2, True, {"learning_rate": 0.5}),
        (3, True, {"learning_rate": 0.5, "max_depth": 2}),
        (2, False, {"max_depth": 1}),
    ],
)
def test_trees_are_those_of_a_plain_search(box, classes, weighted, settings):
    rows, settings = made_up(classes, weighted=weighted), {"max_depth": 3, **settings}
    forest, _ = fit(box, rows, classes, SIZES, CATEGORICAL, n_estimators=3, **settings)
    margins, gains, covers = reference(
        rows, classes, SIZES, CATEGORICAL, n_estimators=3, **settings
    )
    np.testing.assert_allclose(margins_of(forest, rows.bins), margins, atol=2e-5)
    np.testing.assert_allclose(forest.gains, gains, rtol=1e-4)
    np.testing.assert_allclose(np.sort(forest.covers), np.sort(covers), rtol=1e-4)
