"""The mean and standard deviation of a column, gathered batch by batch."""

import math
from collections.abc import Sequence

import numpy as np

from glovebox.sealed.header import Column
from glovebox.sealed.table import UNSEEN

_CHUNK_SIZE = 1 << 16
# BLAS keeps a product of this length on one thread.
_DOT_SIZE = 1 << 13
_ONES = np.ones(_DOT_SIZE)
# The fast path needs a mean square in this range, and at most this many times the variance.
_FAST_PATH_RANGE = 1e-200, 1e200
_MAX_CANCELLATION = 256
# Another batch size rounds differently. The tolerances, relative to the mean and to the deviation.
_TOLERANCES = 1e-12, 1e-9
# scikit-learn allows a rounding error for each value. With no limit, the times within one second
# would count as constant in a large table.
_MAX_ROUNDINGS = 1024


class Moments:
    """The mean and population standard deviation of the finite values added so far.

    Huge and tiny values are scaled before they are squared, so they do not spoil the result, and
    a constant column has a deviation of exactly zero.
    """

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self.std = 0.0

    @property
    def varies_by_rounding(self) -> bool:
        """Whether float64's rounding explains the deviation, as for 0.3 beside 0.1 + 0.2."""
        return self.std <= min(self.count, _MAX_ROUNDINGS) * math.ulp(1.0) * abs(self.mean)

    def add(self, array: np.ndarray) -> None:
        flat = array.reshape(-1)
        for start in range(0, len(flat), _CHUNK_SIZE):
            if self._add_fast(flat[start : start + _CHUNK_SIZE].astype(np.float64)):
                continue
            values = flat[start : start + _CHUNK_SIZE].astype(np.float64)
            finite = np.isfinite(values)
            if finite.any():
                self._add_scaled(values if finite.all() else values[finite])

    def _add_fast(self, values: np.ndarray) -> bool:
        """Add well-conditioned values in three passes. For others, add nothing and return False."""
        offset, count = float(values[0]), len(values)
        with np.errstate(all="ignore"):
            values -= offset
            parts = [values[start : start + _DOT_SIZE] for start in range(0, count, _DOT_SIZE)]
            mean_square = sum(float(part.dot(part)) for part in parts) / count
            if not _FAST_PATH_RANGE[0] < mean_square < _FAST_PATH_RANGE[1]:
                return False
        shift = sum(float(part.dot(_ONES[: len(part)])) for part in parts) / count
        if mean_square > _MAX_CANCELLATION * (variance := mean_square - shift * shift):
            return False
        self._merge(count, offset + shift, math.sqrt(variance))
        return True

    def _add_scaled(self, values: np.ndarray) -> None:
        # Dividing by a power of two is exact.
        scale = math.ldexp(1.0, math.frexp(max(values.max(), -values.min()))[1] - 1)
        values /= scale
        bound, offset = float(np.abs(values).max()), float(values[0])
        values -= offset
        mean = max(-bound, min(bound, offset + float(values.mean()))) * scale
        self._merge(len(values), mean, min(bound, float(values.std())) * scale)

    def _merge(self, count: int, mean: float, std: float) -> None:
        new = count / (self.count + count)
        old = self.count / (self.count + count)
        half_gap = mean / 2 - self.mean / 2
        between = 2 * math.sqrt(old * new) * half_gap
        self.std = math.hypot(math.sqrt(old) * self.std, math.sqrt(new) * std, between)
        self.mean = self.mean + new * half_gap + new * half_gap if self.count else mean
        self.count += count


class StatisticsCheck:
    """Tells from a sealed table's cells whether its statistics and category names are its own."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._moments = {i: Moments() for i, column in enumerate(columns) if not column.categories}
        # Which codes occur. The extra one at the end is that of an unseen category.
        self._codes = {
            i: np.zeros(column.categories + 1, bool)
            for i, column in enumerate(columns)
            if column.categories
        }

    def add(self, block: Sequence[np.ndarray]) -> None:
        for index, moments in self._moments.items():
            moments.add(block[index])
        for index, seen in self._codes.items():
            seen[block[index]] = True

    def matches(self, statistics: np.ndarray) -> bool:
        """Whether sealing these cells without `--like` would give these statistics and codes."""
        for index, moments in self._moments.items():
            mean, std = statistics[index].tolist()
            tolerance = _TOLERANCES[0] * abs(mean) + _TOLERANCES[1] * std
            if max(abs(moments.mean - mean), abs(moments.std - std)) > tolerance:
                return False
        return all(seen[:UNSEEN].all() and not seen[UNSEEN] for seen in self._codes.values())
