"""How often intervals hold the true value. The noise is seeded, so nothing here is by chance."""

import numpy as np
import pytest
from noise_simulation import simulated_quantiles

from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT64, INT32, TensorType
from glovebox.frame.domains import Range
from glovebox.stats import intervals
from glovebox.stats.groups import GroupCounts, Groups
from glovebox.stats.intervals import Gaussian
from glovebox.stats.quantiles import QuantileSearch
from glovebox.stats.spending import run_rounds
from glovebox.training.measurements import Noisy

RUNS = 20_000
SHAPES = {
    "even": lambda random, rows: random.uniform(-1, 1, rows),
    "skewed": lambda random, rows: np.minimum(random.exponential(0.3, rows) - 1, 1),
    "narrow": lambda random, rows: random.normal(0.2, 0.1, rows),
}


def coverage(estimate, true):
    _, low, high = estimate
    return np.mean((low <= true) & (true <= high), axis=0)


def noisy_sums(z, random):
    """Those of z, of 2 z**2 - 1 and of 1, with a group for each run."""
    exact = [(z.sum(), 6), ((2 * z * z - 1).sum(), 8), (len(z), 8)]
    return [Gaussian(random.normal(total, noise, RUNS), noise**2) for total, noise in exact]


@pytest.mark.parametrize("rows", [100, 1000, 30_000])
@pytest.mark.parametrize("shape", SHAPES)
def test_means_and_variances(shape, rows):
    random = np.random.default_rng(0)
    z = SHAPES[shape](random, rows)
    sums, squares, count = noisy_sums(z, random)
    assert 0.94 < coverage(intervals.ratio(sums, count, (-1, 1)), z.mean()) < 0.96
    # A variance that is within its noise of 0 can be missed on one side only.
    most = 0.98 if (shape, rows) == ("narrow", 100) else 0.97
    assert 0.94 < coverage(intervals.variance(sums, squares, count, 1), z.var(ddof=1)) < most


@pytest.mark.parametrize("rows", [2, 10, 25, 40])
@pytest.mark.parametrize("shape", SHAPES)
def test_small_groups_get_no_confident_wrong_figure(shape, rows):
    random = np.random.default_rng(0)
    z = SHAPES[shape](random, rows)
    sums, squares, count = noisy_sums(z, random)
    mean = intervals.ratio(sums, count, (-1, 1))
    assert coverage(mean, z.mean()) > 0.94
    assert coverage(intervals.variance(sums, squares, count, 1), z.var(ddof=1)) > 0.93
    assert np.all(mean.high - mean.low > 0.05)


def test_an_empty_group_has_no_mean_and_no_quantile():
    sums, _, count = noisy_sums(np.zeros(0), np.random.default_rng(0))
    value, low, high = intervals.ratio(sums, count, (-1, 1))
    assert np.mean(np.isnan(value) & (low == -1) & (high == 1)) > 0.995
    value, low, high = simulated_quantiles([], (0, 9), [0.5], 4, 100, rows=1000)
    assert np.mean(np.isnan(value) & (low == 0) & (high == 9)) > 0.98


@pytest.mark.parametrize("total", [None, 1000])
@pytest.mark.parametrize("size", [2, 20])
def test_counts_and_proportions(size, total):
    """A fifth of the rows are in no group, and all groups but two are empty."""
    random, true = np.random.default_rng(0), np.array([700, 100, *[0] * (size - 2)])
    counts = GroupCounts(Groups(placeholder(TensorType((1000,), INT32)), size, False), total, 1)
    (part,) = counts.parts(1)
    exact = true if total is None else np.append(true, 200)
    if part.sum.keys is None:
        exact = exact * len(exact) - 1000
    plain, shares = [], []
    for _ in range(3000):
        counts.record([Noisy(random.normal(exact, 5 * part.norm), 5 * part.norm)])
        plain.append(counts.found.estimate())
        shares.append(intervals.proportions(counts.found))
    plain, shares = np.stack(plain, 1), np.stack(shares, 1)
    assert np.all(abs(coverage(plain, true) - 0.95) < 0.015)
    assert np.all(abs(coverage(shares, true / 800)[:2] - 0.95) < 0.015)
    assert plain[0].sum(1).mean() == pytest.approx(800, abs=1.5)


@pytest.mark.parametrize(
    ("draw", "bounds", "whole"),
    [
        (lambda random: random.normal(size=2000), (-5, 5), False),
        (lambda random: random.lognormal(12, 0.6, 30_000).round(), (0, 1_500_000), True),
    ],
)
def test_quantiles(draw, bounds, whole):
    values, qs = draw(np.random.default_rng(1)), [0.1, 0.5]
    found = simulated_quantiles(values, bounds, qs, 4.2, 1000, whole)
    assert np.all(abs(coverage(found, np.quantile(values, qs)) - 0.95) <= 0.02)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        np.repeat([3, 90], 1000),  # The median lies between the two.
        np.repeat([0, 40, 41, 100], [990, 20, 10, 980]),
        np.repeat([20, 28, 29, 60], [700, 302, 298, 700]),
        np.repeat([0, 100], [1, 1999]),
    ],
)
def test_ties_and_empty_stretches_do_not_mislead(values, whole):
    found = simulated_quantiles(values, (0, 100), [0.5], 4.2, 300, whole)
    assert coverage(found, np.median(values)) > 0.92


def test_almost_no_noise_still_holds_a_quantile_between_two_rows():
    values, qs = np.random.default_rng(0).random(50), [0.13, 0.5, 0.9]
    found = simulated_quantiles(values, (0, 1), qs, 0.001, 5)
    assert np.all(coverage(found, np.quantile(values, qs)) == 1)


def test_the_predicted_error_of_a_quantile_is_that_of_even_values():
    values = np.linspace(0, 50, 20_000)
    column = Range(placeholder(TensorType(values.shape, FLOAT64)), 0.0, 50.0, 0, False, None)
    search = QuantileSearch(column, None, [0.3], 4.2)
    run_rounds([search], lambda parts: [Noisy(p.typical, 4.2 / p.share**0.5) for p in parts])
    _, low, high = search.estimate(0.3)
    errors = simulated_quantiles(values, (0, 50), [0.3], 4.2, 300)[0] - np.quantile(values, 0.3)
    assert np.quantile(abs(errors), 0.95) == pytest.approx((high - low)[0] / 2, rel=0.2)


def test_whole_numbers_that_are_sealed_as_floats_give_a_whole_quantile():
    values = np.repeat([20, 28, 29, 60], [700, 302, 298, 700])
    found, _, _ = simulated_quantiles(values, (0, 100), [0.5], 4.2, 50)
    assert np.isin(found, [28, 29]).mean() > 0.95
