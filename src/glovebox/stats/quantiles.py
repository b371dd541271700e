"""Quantiles from noisy histograms, each of which zooms in on where the last one put them.

Nothing is assumed of how values lie within a bin, so an interval is made of whole bins. It is
valid under any ties or skew, and tight because the last bins hold fewer rows than the noise moves.
"""

import math
from collections.abc import Sequence
from itertools import count
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import INT32, Array
from glovebox.frame.domains import NO_LEVEL, Range
from glovebox.ops.elementwise import clip, floor, isnan
from glovebox.ops.select import where
from glovebox.stats.groups import counting
from glovebox.stats.intervals import CRITICAL, EMPTY_WITHIN, Estimate
from glovebox.stats.spending import SumPlan, rounded_down
from glovebox.training.measurements import Noisy

# Each round's part of the budget. Up to _FEW_VALUES whole numbers take one round, with a bin each.
_ROUNDS = (0.15, 0.2, 0.65)
_FEW_VALUES = 128
_FEWEST_BINS, _MOST_BINS = 8, 96
_STEP_BITS = 3
# The rounds that only zoom in lose a quantile once in 2,000 times.
_ZOOM_CRITICAL = 3.5
# A quantile lies up to one row from its rank. This much variance covers that where noise does not.
_RANK_VARIANCE = 0.4

# The chance of a miss if the quantile lies at the very edge of its bin, where it is greatest. Over
# all the places in a bin, it then comes to about 5%.
_WORST_MISS_CHANCE = 0.06
# A bin's two edges cannot both mislead if it holds many rows, so its critical value falls from
# that of two tails to that of one (Imbens and Manski's interval). These tabulate it, by the rows
# in the bin over the noise's deviation.
_NORMAL = NormalDist()
_TWO_TAILS, _ONE_TAIL = (-_NORMAL.inv_cdf(_WORST_MISS_CHANCE / tails) for tails in (2, 1))
_CRITICALS = np.linspace(_TWO_TAILS, _ONE_TAIL, 64, endpoint=False)
_MASSES = [-_NORMAL.inv_cdf(_WORST_MISS_CHANCE - _NORMAL.cdf(-z)) - z for z in _CRITICALS]


class Span(NamedTuple):
    """Values from `low` to `high`, and about how many rows lie below each of the two."""

    low: float
    high: float
    start: float
    stop: float


class ZoomGrid(NamedTuple):
    """Bins between `edges`, for the quantiles at `places`. Inner edges are multiples of `step`."""

    edges: Array
    step: float
    places: list[int]


class QuantileSearch:
    """The quantiles `qs` of one column. `deviation` is the noise that the whole budget would give.

    It works in units of the column's spacing, if that is known, so that values are whole numbers.
    """

    def __init__(
        self, column: Range, mask: Secret | None, qs: Sequence[float], deviation: float
    ) -> None:
        self._column, self._mask, self._qs, self._deviation = column, mask, qs, deviation
        self._is_whole, self._unit = column.spacing > 0, column.spacing or 1
        self._low, self._high = column.low / self._unit, column.high / self._unit
        self._is_few = self._is_whole and self._high - self._low < _FEW_VALUES
        self._rounds = [1.0] if self._is_few else list(_ROUNDS)
        self._spans = [Span(self._low, self._high, 0, len(column.values))] * len(qs)
        self._values = np.full(len(qs), np.nan)
        self.grids: list[ZoomGrid] = []
        self.weight = math.sqrt(2 * len(qs))

    def parts(self, share_per_weight: float) -> list[SumPlan]:
        if not self._rounds:
            return []
        merged = _merged(self._spans)
        share = share_per_weight * self.weight * self._rounds[0] / len(merged)
        noise = self._deviation / math.sqrt(share)
        self.grids = [self._grid(span, places, noise) for span, places in merged]
        return [self._part(grid, share) for grid in self.grids]

    def record(self, found: Sequence[Noisy]) -> None:
        del self._rounds[0]
        for grid, noisy in zip(self.grids, found, strict=True):
            for place in grid.places:
                self._narrow(place, grid, noisy)

    def estimate(self, q: float) -> Estimate:
        place = self._qs.index(q)
        found = self._values[place], *self._spans[place][:2]
        return Estimate(*(np.array([x]) for x in found)).scaled(self._unit)

    def _grid(self, span: Span, places: list[int], noise: float) -> ZoomGrid:
        """More bins hold fewer rows each, but a sum of them has more noise. This balances the two.

        The step has few bits, so that its multiples are exact, and a value on an edge stays there.
        """
        fineness = 4 if len(self._rounds) == 1 else 1
        bins = (fineness * max(span.stop - span.start, 0) / noise) ** (2 / 3)
        width = (span.high - span.low) / np.clip(bins, _FEWEST_BINS, _MOST_BINS)
        precision = 4 * np.spacing(max(abs(self._low), abs(self._high), 1e-300))
        finest = max(precision, self._is_whole)
        step = 1.0 if self._is_few else rounded_down(max(width, finest), _STEP_BITS)
        step = float(math.floor(step)) if self._is_whole else step
        inner = step * np.arange(span.low // step, span.high // step + 2)
        inner = inner[(inner > self._low) & (inner <= self._high)]
        return ZoomGrid(np.array([self._low, *inner, self._high + self._is_whole]), step, places)

    def _part(self, grid: ZoomGrid, share: float) -> SumPlan:
        values, edges, size = self._column.values, grid.edges, len(grid.edges) - 1
        steps = floor(values / (self._unit * grid.step))
        codes = clip(steps - float(edges[1] // grid.step - 1), 0, size - 1)
        if self._column.has_gaps:
            codes = where(isnan(values), NO_LEVEL, codes)
        codes = codes.astype(INT32)
        if self._mask is not None:
            codes = where(self._mask, codes, NO_LEVEL)
        widths = np.diff(edges) if edges[-1] > edges[0] else np.ones(1)
        return SumPlan(counting(codes, size), share, len(values) * widths / widths.sum())

    def _narrow(self, place: int, grid: ZoomGrid, noisy: Noisy) -> None:
        """Rule out the bins that have too many rows below them, or above, to hold the quantile."""
        q, span, size = self._qs[place], self._spans[place], len(noisy.values)
        below = np.concatenate([[0], np.cumsum(noisy.values)])
        is_last, total = not self._rounds, below[-1]
        if total <= EMPTY_WITHIN * noisy.deviation * math.sqrt(size):
            self._spans[place] = Span(self._low, self._high, 0, total)
            self._values[place] = np.nan
            return
        excess, before = below - q * total, np.arange(size + 1)
        terms = (1 - q) ** 2 * before + q**2 * (size - before)
        noise = np.sqrt(noisy.deviation**2 * terms + _RANK_VARIANCE)
        critical = self._critical(grid, noisy.values / noise[1:]) if is_last else _ZOOM_CRITICAL
        possible = (excess[:-1] <= critical * noise[:-1]) & (excess[1:] >= -critical * noise[1:])
        first, last = np.flatnonzero(possible)[[0, -1]]

        # A bin of whole numbers ends one short of the next.
        lows, highs = grid.edges[:-1], grid.edges[1:] - self._is_whole
        if lows[first] <= span.high and highs[last] >= span.low:
            lows, highs = (np.clip(x, span.low, span.high) for x in (lows, highs))
        self._spans[place] = Span(lows[first], highs[last], below[first], below[last + 1])
        crossing = np.clip(np.sum(excess[1:-1] < 0), first, last)
        # Between two values that many rows share, the quantile is almost always one of them.
        is_narrow = np.diff(grid.edges) <= grid.step
        is_tie = is_narrow & (noisy.values > 3 * (noise[1:] + noisy.deviation))
        if (ties := np.flatnonzero(possible & is_tie)).size:
            crossing = ties[np.argmin(abs(ties - crossing))]
        low, high = float(lows[crossing]), float(highs[crossing])
        if high == self._high and not self._is_whole:
            high = math.nextafter(high, math.inf)  # The last bin holds the range's end too.
        self._values[place] = _roundest(low, high)

    def _critical(self, grid: ZoomGrid, masses: Array) -> Array | float:
        # A quantile may lie between two whole numbers, as if in an empty bin.
        if self._is_whole and grid.step == 1:
            return CRITICAL
        return np.interp(masses, _MASSES, _CRITICALS)


def _merged(spans: Sequence[Span]) -> list[tuple[Span, list[int]]]:
    """Spans that overlap share one histogram. Each comes with the places that it stands for."""
    merged: list[tuple[Span, list[int]]] = []
    for place, own in sorted(enumerate(spans), key=lambda pair: pair[1]):
        places = [place]
        if merged and own.low <= merged[-1][0].high:
            last, earlier = merged.pop()
            own = Span(last.low, max(last.high, own.high), last.start, max(last.stop, own.stop))
            places += earlier
        merged.append((own, places))
    return merged


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits in [low, high). Many rows that tie most likely hold it."""
    if low >= high:
        return low
    places = count(-1 - math.ceil(math.log10(max(abs(low), abs(high)))))
    candidates = (round(x, digits) for digits in places for x in (low / 2 + high / 2, low))
    return next(x for x in candidates if low <= x < high) + 0.0
