"""Figures and their 95% intervals, from sums with Gaussian noise. Each array is by group.

An interval covers the noise alone: its true value is the figure of the table's own rows.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from glovebox.core.types import Array

CRITICAL = NormalDist().inv_cdf(0.975)
# A noisy count within so many deviations of 0 may be that of no rows at all.
EMPTY_WITHIN = 3


class Estimate(NamedTuple):
    value: Array
    low: Array
    high: Array

    def scaled(self, factor: float, offset: float = 0) -> "Estimate":
        return Estimate(*(x * factor + offset for x in self))


class Gaussian(NamedTuple):
    """Unbiased `values`, the `variance` of each one's noise, and the `covariance` of any two."""

    values: Array
    variance: float | Array
    covariance: float = 0.0

    def estimate(self) -> Estimate:
        """Nothing is clipped, so that a sum of these has no bias either."""
        margin = CRITICAL * np.sqrt(self.variance)
        return Estimate(self.values, self.values - margin, self.values + margin)


def ratio(
    top: Gaussian, count: Gaussian, bounds: tuple[float, float], covariance: float | Array = 0
) -> Estimate:
    """top / count, with Fieller's interval: every r for which top - r * count may be only noise."""
    known = _has_rows(count)
    rows = np.where(known, count.values, np.nan)
    value = top.values / rows
    # For r = value + d, that is where a * d**2 - 2 * b * d - c <= 0.
    weight = (CRITICAL / rows) ** 2
    a = 1 - weight * count.variance
    b = weight * (value * count.variance - covariance)
    c = weight * (top.variance - 2 * value * covariance + value**2 * count.variance)
    root = np.sqrt(b**2 + a * np.maximum(c, 0))
    found = Estimate(value, value + (b - root) / a, value + (b + root) / a)
    return _within(found, *bounds)


def proportions(counts: Gaussian) -> Estimate:
    """Each count over the sum of them all."""
    size = len(counts.values)
    with_total = counts.variance + (size - 1) * counts.covariance
    total = Gaussian(np.full(size, counts.values.sum()), np.maximum(size * with_total, 0))
    return ratio(counts, total, (0, 1), with_total)


def variance(sums: Gaussian, squares: Gaussian, count: Gaussian, ddof: int) -> Estimate:
    """Of values z in [-1, 1], from the sums of z and of 2 z**2 - 1.

    It is a ratio too. The noise in its top, the sum of squared deviations, is by the delta method.
    """
    known = _has_rows(count) & (count.values > ddof)
    rows = np.where(known, count.values, np.nan)
    mean = sums.values / rows
    # The variance of the mean's noise adds to its square.
    mean_noise = (sums.variance + mean**2 * count.variance) / rows**2
    top = (squares.values + rows) / 2 - rows * (mean**2 - mean_noise)
    square = np.minimum(mean**2, 1)
    on_count = 1 / 2 + square
    noise = squares.variance / 4 + 4 * square * sums.variance + on_count**2 * count.variance
    noise += 2 * (rows * mean_noise) ** 2
    found = ratio(Gaussian(top, noise), count, (0, 1), on_count * count.variance)
    # Without a count, the greatest variance is that of the fewest rows that have one.
    correction = np.where(known, rows / (rows - ddof), max(ddof + 1, 1))
    return Estimate(*(x * correction for x in found))


def _has_rows(count: Gaussian) -> Array:
    found: Array = count.values > EMPTY_WITHIN * np.sqrt(count.variance)
    return found


def _within(found: Estimate, least: float, most: float) -> Estimate:
    """Cut to the possible values. An unknown figure stays NaN, and may be any of them.

    An interval that lies mostly outside would shrink to almost a point, and look certain. It keeps
    a quarter of its width, which is about one standard error.
    """
    value, low, high = found
    kept = (high - low) / 4
    low, high = np.minimum(low, most - kept), np.maximum(high, least + kept)
    low, high = np.nan_to_num(low, nan=least), np.nan_to_num(high, nan=most)
    return Estimate(*(np.clip(x, least, most) for x in (value, low, high)))
