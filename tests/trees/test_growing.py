"""The fit from binned rows, against plain NumPy and XGBoost on the same bins."""

import numpy as np
import pytest
import xgboost
from plain_boosting import (
    CATEGORICAL,
    SIZES,
    Rows,
    chances_of,
    fit,
    leaves_of,
    made_up,
    margins_of,
    reference,
)

SMALL = {"n_estimators": 3, "max_depth": 2}
UNBOUNDED = {"reg_lambda": 0, "min_child_weight": 0}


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


@pytest.mark.parametrize("classes", [None, 2])
def test_trees_on_numbers_with_gaps_are_xgboosts(box, classes):
    rows = made_up(classes, weighted=True)
    settings = {"max_depth": 4, "reg_alpha": 0.5, "gamma": 1, "min_child_weight": 5}
    forest, _ = fit(box, rows, classes, SIZES, n_estimators=8, learning_rate=0.3, **settings)
    data = xgboost.DMatrix(
        np.where(rows.bins == 0, np.nan, rows.bins),
        rows.targets,
        weight=rows.weights,
        base_margin=np.repeat(forest.base, len(rows.bins)),
    )
    objective = "binary:logistic" if classes else "reg:squarederror"
    theirs = xgboost.train({"objective": objective, "eta": 0.3, "nthread": 1, **settings}, data, 8)
    expected = theirs.predict(data, output_margin=True)
    np.testing.assert_allclose(margins_of(forest, rows.bins)[:, 0], expected, atol=1e-4)


def test_small_leaves_are_not_lost_beside_a_large_base(box):
    bins = np.tile(np.uint8([1, 2]), 500)[:, None]
    rows = Rows(bins, 4e6 + bins[:, 0])
    forest, _ = fit(box, rows, None, [3], n_estimators=100, max_depth=1)
    np.testing.assert_allclose(margins_of(forest, bins), rows.targets[:, None], rtol=0, atol=1e-3)


def test_settings_may_be_numpys_numbers(box):
    given = {"n_estimators": np.int8(2), "max_depth": np.int64(3), "gamma": np.float32(2)}
    plain = {name: value.item() for name, value in given.items()}
    np.testing.assert_equal(*(fit(box, made_up(2), 2, SIZES, **own) for own in (given, plain)))


def test_rows_that_do_not_count_change_nothing(box):
    rows, others = made_up(2, weighted=True), made_up(2, 500, seed=1)
    targets = np.r_[rows.targets, np.full(250, np.nan), others.targets[250:]]
    weights = np.r_[rows.weights, np.full(250, np.nan), np.zeros(250)]
    mixed = Rows(np.vstack([rows.bins, others.bins]), targets, weights)
    alone, both = (fit(box, own, 2, SIZES, CATEGORICAL, **SMALL)[0] for own in (rows, mixed))
    for expected, found in zip(alone, both, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("classes", [None, 2, 3])
def test_rows_with_nothing_to_learn_give_no_split_and_finite_margins(box, classes):
    rows = made_up(classes, 200, weighted=True)
    none = [[0.0], [0.5, 0.5], [1 / 3] * 3][(classes or 1) - 1]
    one = [[1.0], [0, 1], [0, 1, 0]][(classes or 1) - 1]
    wanted = rows.targets[:, None] == np.arange(classes) if classes else rows.targets[:, None]
    for own, expected in [
        (rows._replace(targets=np.full(200, np.nan)), none),
        (rows._replace(weights=np.zeros(200)), none),
        (rows._replace(targets=np.ones(200)), one),
        (rows._replace(bins=np.ones_like(rows.bins)), np.average(wanted, 0, rows.weights)),
    ]:
        forest, _ = fit(box, own, classes, SIZES, CATEGORICAL, **UNBOUNDED, **SMALL)
        assert all(np.isfinite(field).all() for field in forest)
        assert not any(field.any() for field in (forest.sets, forest.gains, forest.columns))
        margins = margins_of(forest, rows.bins[:1])
        found = chances_of(margins) if classes else margins
        np.testing.assert_allclose(found[0], expected, atol=1e-6)


def test_rounding_makes_no_empty_or_useless_split(box):
    """Siblings come from subtraction, which leaves a little where there is no row."""
    random = np.random.default_rng(0)
    bins = random.integers(1, 3, (100_000, 8), np.uint8)
    bins[:, 4:] = bins[:, :4]
    targets = (bins[:, :3] == 1).all(1) | (bins[:, 3] == 1) & (bins[:, 0] == 2)
    options = {"n_estimators": 4, "max_depth": 6, **UNBOUNDED}
    forest, _ = fit(box, Rows(bins, targets), 2, [3] * 8, (5, 7), **options)
    for gains, leaves in zip(forest.gains, leaves_of(forest, bins).T, strict=True):
        for node in np.flatnonzero(gains):
            below = 6 - (int(node) + 1).bit_length()
            children = (leaves + 64) >> below
            left, right = children == 2 * node + 2, children == 2 * node + 3
            assert left.any()
            assert right.any()
            assert len(set(targets[left | right])) == 2
    assert ((margins_of(forest, bins)[:, 0] > 0) == targets).all()


@pytest.mark.parametrize("categorical", [(), (0,)])
@pytest.mark.parametrize("common", [1, 2])
def test_a_gap_that_the_fit_never_saw_goes_with_most_rows(box, categorical, common):
    bins = np.array([common] * 70 + [3 - common] * 30, np.uint8)[:, None]
    forest, _ = fit(box, Rows(bins, bins[:, 0]), None, [4], categorical, **SMALL)
    gap, first, second = margins_of(forest, np.arange(3)[:, None])[:, 0]
    assert first < second
    assert gap == (first if common == 1 else second)


def test_rare_categories_move_as_one(box):
    bins = np.r_[np.repeat([1, 2], 100), np.repeat(np.arange(3, 40), 2)].astype(np.uint8)[:, None]
    targets = np.where(bins[:, 0] % 2, 1.0, -1.0)
    forest, _ = fit(box, Rows(bins, targets), None, [40], (0,), **SMALL)
    margins = margins_of(forest, np.arange(40)[:, None])[:, 0]
    assert margins[1] > 0 > margins[2]
    assert len(set(margins[3:])) == 1


def test_all_256_bins_can_be_told_apart(box):
    bins = np.tile(np.arange(256, dtype=np.uint8), 20)[:, None]
    chosen = np.random.default_rng(0).random(256) < 0.5
    for categorical, wanted in ((0,), chosen), ((), np.arange(256) == 255):
        rows = Rows(bins, wanted[bins[:, 0]])
        forest, _ = fit(box, rows, None, [256], categorical, n_estimators=1, max_depth=1)
        goes_right = leaves_of(forest, bins[:256])[:, 0] == 1
        assert (goes_right == wanted).all() or (goes_right != wanted).all()


def test_each_round_samples_other_rows_evenly(box):
    """A root's cover is the weight of its sample, and these weights spell out eight of its rows."""
    rounds, weights = 400, np.zeros(1024)
    weights[[0, 1, 2, 3, 256, 512, 768, 1023]] = 2.0 ** np.arange(8)
    rows = Rows(np.ones((1024, 1), np.uint8), np.zeros(1024), weights)
    options = {"n_estimators": rounds, "max_depth": 1, "subsample": 0.3}
    covers = [
        fit(box, rows, None, [3], random_state=seed, **options)[0].covers.sum(1)
        for seed in (0, 0, 1)
    ]
    assert (covers[0] == covers[1]).all()
    assert (covers[0] != covers[2]).any()
    chosen = covers[0].astype(int)[:, None] >> np.arange(8) & 1
    together = chosen.T @ chosen / rounds
    np.testing.assert_allclose(np.diag(together), 0.3, atol=0.08)
    np.testing.assert_allclose(together[~np.eye(8, dtype=bool)], 0.09, atol=0.055)


def test_each_tree_samples_its_own_columns(box):
    options = {"n_estimators": 6, "max_depth": 3, "colsample_bytree": 0.34, "random_state": 0}
    forest, _ = fit(box, made_up(3), 3, SIZES, CATEGORICAL, **options)
    used = [set(own[gains > 0]) for own, gains in zip(forest.columns, forest.gains, strict=True)]
    assert max(map(len, used)) == 2
    assert len(set.union(*used)) >= 5
    assert used[::3] != used[1::3]


@pytest.mark.parametrize("classes", [None, 2, 3])
def test_an_evaluation_set_keeps_the_best_round(box, classes):
    rows, held = made_up(classes, 200), made_up(classes, 300, seed=1, weighted=True)
    options = {"n_estimators": 12, "max_depth": 4, "learning_rate": 1.2, "min_child_weight": 0.1}
    full, _ = fit(box, rows, classes, SIZES, **options)
    kept, losses = fit(box, rows, classes, SIZES, evaluation=held, **options)
    outputs, expected = len(full.base), []
    for rounds in range(1, 13):
        so_far = np.arange(len(full.leaves))[:, None] < rounds * outputs
        margins = margins_of(full._replace(leaves=full.leaves * so_far), held.bins)
        each = (margins[:, 0] - held.targets) ** 2
        if classes:
            each = -np.log(chances_of(margins)[np.arange(300), held.targets.astype(int)])
        expected.append(np.average(each, weights=held.weights))
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    trees = (np.argmin(expected) + 1) * outputs
    assert trees < len(full.leaves)
    for name in ("columns", "sets", "leaves", "gains"):
        np.testing.assert_array_equal(getattr(kept, name)[:trees], getattr(full, name)[:trees])
        assert not getattr(kept, name)[trees:].any()


def test_an_evaluation_set_without_labels_keeps_every_round(box):
    rows = made_up(2, 200)
    held = rows._replace(targets=np.full(200, np.nan))
    forest, losses = fit(box, rows, 2, SIZES, evaluation=held, **SMALL)
    assert np.isnan(losses).all()
    assert forest.leaves[-1].any()
