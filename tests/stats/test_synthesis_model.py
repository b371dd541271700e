"""The host's part of `synthesize`, with seeded noise: inference, the fit, selection and bins."""

import itertools
import math

import numpy as np
import pytest

from glovebox.stats.synthesis.columns import draw_cells
from glovebox.stats.synthesis.fitting import Marginal, fit
from glovebox.stats.synthesis.graphical_model import GraphicalModel, JunctionTree, draw, flat_cells
from glovebox.stats.synthesis.selection import MarginalSelector
from glovebox.training.private_bins import CellCounts, CellGrid, category_bins, number_bins

SIZES = [2, 3, 4, 2, 3, 1, 2]
# A cycle without a chord, a triple, a column of one bin and a column on its own.
CLIQUES = [(0, 1), (1, 2), (2, 3), (0, 3), (2, 3, 4), (4, 5), (6,)]


def shares_of(rows, clique, sizes):
    shape = [sizes[column] for column in clique]
    counts = np.bincount(flat_cells(rows, clique, sizes), minlength=math.prod(shape))
    return counts.reshape(shape) / rows.shape[1]


def random_model():
    random = np.random.default_rng(0)
    potentials = {c: random.normal(size=[SIZES[column] for column in c]) for c in CLIQUES}
    joint = np.zeros(SIZES)
    for row in np.ndindex(*SIZES):
        joint[row] = math.exp(sum(p[tuple(row[i] for i in c)] for c, p in potentials.items()))
    return GraphicalModel(JunctionTree(SIZES, CLIQUES), potentials), joint / joint.sum()


def test_marginals_and_samples_match_the_whole_joint_distribution():
    model, joint = random_model()
    for clique in CLIQUES:
        others = tuple(set(range(len(SIZES))) - set(clique))
        np.testing.assert_allclose(model.marginal(clique), joint.sum(others), rtol=1e-10)
    rows = model.sample(200_000, np.random.default_rng(1))
    assert abs(shares_of(rows, tuple(range(len(SIZES))), SIZES) - joint).sum() / 2 < 0.01


def test_each_index_is_drawn_within_1_of_its_expected_count():
    random = np.random.default_rng(0)
    chances, given = random.random((6, 5)) * [0, 1, 1, 1, 0], random.integers(5, size=1000)
    drawn = draw(chances, given, random)
    counts = np.bincount(given * 5 + drawn, minlength=30).reshape(6, 5)
    expected = chances / chances.sum(1, keepdims=True) * np.bincount(given, minlength=6)[:, None]
    assert abs(counts - expected).max() < 1
    assert not counts[:, [0, -1]].any()
    assert abs(np.corrcoef(drawn, np.arange(1000))[0, 1]) < 0.1


def test_a_fit_finds_exact_marginals_again():
    model, _ = random_model()
    fitted = fit(model.tree, [Marginal(c, model.marginal(c), 1e-6) for c in CLIQUES], {}, 400)
    for clique in CLIQUES:
        np.testing.assert_allclose(fitted.marginal(clique), model.marginal(clique), atol=1e-3)


def test_a_fit_weighs_marginals_by_their_variances():
    marginals = [Marginal((0,), np.array([0.2, 0.8]), 1), Marginal((0,), np.array([0.6, 0.4]), 3)]
    fitted = fit(JunctionTree([2], []), marginals, {}, 100)
    np.testing.assert_allclose(fitted.marginal((0,)), [0.3, 0.7], atol=1e-4)


def test_selection_finds_the_few_related_columns_among_many():
    random, sizes, label, noise = np.random.default_rng(0), [4] * 11 + [2], 11, 2.5e-4
    rows = random.integers(4, size=(12, 20_000))
    rows[7] = rows[2]
    rows[9] = (rows[4] + random.integers(2, size=20_000)) % 4
    rows[label] = (rows[0] < 2) ^ (rows[5] < 2)  # No pair shows this.
    shares = []

    def measure(cliques, share):
        shares.append(share)
        deviation = noise * math.sqrt(len(cliques) / share)
        found = [random.normal(shares_of(rows, c, sizes), deviation) for c in cliques]
        return [Marginal(c, own, deviation**2) for c, own in zip(cliques, found, strict=True)]

    known = [Marginal((c,), shares_of(rows, (c,), sizes), noise**2) for c in range(12)]
    selector = MarginalSelector(known, label, measure, noise, random)
    selector.run()
    assert sum(shares) == pytest.approx(1)
    assert {(column, label) for column in range(11)} <= set(selector.chosen)
    assert len(selector.chosen) < 40
    fake = selector.model.sample(20_000, random)
    for clique in [(0, 5, label), *itertools.combinations(range(12), 2)]:
        difference = shares_of(fake, clique, sizes) - shares_of(rows, clique, sizes)
        assert abs(difference).sum() / 2 < 0.1, clique


def counted(values, grid, random, deviation):
    counts = np.bincount(np.digitize(values, grid.edges[1:-1]), minlength=len(grid))
    return CellCounts(random.normal(counts, deviation), deviation)


@pytest.mark.parametrize("step", [0, 1])
def test_a_spike_gets_its_own_bin_and_a_loose_range_adds_no_outliers(step):
    random = np.random.default_rng(0)
    values = np.ceil(random.lognormal(8, 1, 30_000)) * (random.random(30_000) < 0.1)
    grid = CellGrid.over(-1e6, 1e7, step)
    grid = grid.refined(counted(values, grid, random, 20))
    bins = number_bins(grid, counted(values, grid, random, 8), most=10, smallest=100)
    assert 8 <= len(bins) <= 12
    drawn = draw(bins.shares[None], np.zeros(30_000, int), random)
    fake = grid.draw_values(draw_cells(bins, drawn, random), random)
    assert np.mean(fake == 0) == pytest.approx(0.9, abs=0.01)
    assert np.mean(fake[np.isin(drawn, drawn[fake == 0])] == 0) > 0.999
    assert np.median(fake[fake > 0]) == pytest.approx(np.exp(8), rel=0.1)
    assert fake.mean() == pytest.approx(values.mean(), rel=0.1)


@pytest.mark.parametrize(
    ("low", "high", "step"),
    [(0, 1, 1), (5, 5, 1), (5, 5, 0), (-7, -2, 1), (-1e300, 1e300, 0), (-86400, 86400 * 9, 86400)],
)
def test_values_of_every_cell_lie_in_the_range_and_reach_its_ends(low, high, step):
    grid = CellGrid.over(low, high, step)
    values = grid.draw_values(np.arange(len(grid)).repeat(50), np.random.default_rng(0))
    assert (values.min(), values.max()) == (low, high)
    assert not step or not (values % step).any()


def test_rare_names_share_a_bin_and_keep_their_weights():
    counts = CellCounts(np.array([30.0, 5000, -4, 900, 60, 2000]), 1)
    bins = category_bins(counts, most=10, smallest=100)
    assert bins.of_cell.tolist() == [3, 0, 3, 2, 3, 1]
    np.testing.assert_allclose(bins.weights, [30, 5000, 0, 900, 60, 2000], atol=1.5)
    assert category_bins(counts, most=2, smallest=100).of_cell.tolist() == [1, 0, 1, 1, 1, 1]
