"""A private fit's bins, from noisy counts of each column. They are public, like the counts."""

import math
from collections.abc import Sequence

import numpy as np

from glovebox.core.secret import constant
from glovebox.core.types import FLOAT32, INT32, Array
from glovebox.errors import TableError
from glovebox.frame.domains import Range
from glovebox.training.private_bins import (
    CellCounts,
    CellGrid,
    Tally,
    number_bins,
    places,
)
from glovebox.trees.bins import GAP, Bins, CategoryBins, encodings_of
from glovebox.trees.edges import origin_of
from glovebox.trees.inputs import Features
from glovebox.trees.private.domains import NamedLevels

# Of a number's share, the part for its first grid. The rest is for a grid that fits its values.
_COARSE = 0.35
# About the fewest rows in a bin, in deviations of a round's noise.
_SMALLEST_RUN, _SMALLEST_CATEGORY = 4, 2
# A number gets a bin for so many deviations of a round's noise, among all rows.
_TYPICAL_RUN, _FEWEST_RUNS = 40, 8
_LIMITS = np.finfo(FLOAT32)


class CountedNumber:
    """It is counted on a public grid, and then on one that fits it."""

    def __init__(self, bounds: Range) -> None:
        if max(abs(bounds.low), abs(bounds.high)) > float(_LIMITS.max) / 2:
            raise TableError(
                f"trees compare numbers in float32, and the range {bounds.low:g} to "
                f"{bounds.high:g} is too wide for that. Give another in ranges="
            )
        self._values, self.origin = bounds.values, origin_of(bounds.low, bounds.high)
        self._grid = CellGrid.over(bounds.low, bounds.high, bounds.spacing)
        self._counts: CellCounts | None = None
        self._is_refined = False

    def tally(self, share: float) -> Tally | None:
        if self._counts:
            return None
        share *= 1 - _COARSE if self._is_refined else _COARSE
        return Tally(places(self._values, self._grid.edges[:-1]), len(self._grid), share)

    def record(self, counts: CellCounts) -> None:
        if self._is_refined:
            self._counts = counts
        else:
            self._grid, self._is_refined = self._grid.refined(counts), True

    def edges(self, most: int, noise: float) -> Array:
        """float32, for at most so many bins."""
        assert self._counts is not None
        runs = min(most, max(_FEWEST_RUNS, int(self._counts.values.sum() / noise / _TYPICAL_RUN)))
        of_cell = number_bins(self._grid, self._counts, runs, _SMALLEST_RUN * noise).of_cell
        starts = np.flatnonzero(np.diff(np.minimum(of_cell, most - 1))) + 1
        edges = (self._grid.edges - self.origin).astype(FLOAT32)
        # A cell for one number must keep that number, and the enclave takes a denormal for 0.
        for cell in range(1, len(edges)):
            before = edges[cell - 1]
            edges[cell] = max(edges[cell], np.nextafter(before, _LIMITS.max), before + _LIMITS.tiny)
        return np.asarray(edges[starts])


class CountedCategory:
    """It is counted once. Names that are rare or not listed share the bin of the gaps."""

    def __init__(self, domain: NamedLevels) -> None:
        self.names, self._levels = domain
        self._counts: CellCounts | None = None

    def tally(self, share: float) -> Tally | None:
        return None if self._counts else Tally(self._levels.codes, len(self._levels.labels), share)

    def record(self, counts: CellCounts) -> None:
        self._counts = counts

    def bins(self, most: int, noise: float) -> Array:
        """int32: the bin of each code, of which at most so many have their own."""
        assert self._counts is not None
        assert self.names.public is not None
        values, deviation = self._counts
        # The largest of so many empty counts is about this far above 0.
        by_chance = deviation * math.sqrt(2 * math.log(len(values)))
        smallest = max(_SMALLEST_CATEGORY * noise, by_chance)
        common = np.argsort(-values)[: min(most, int(np.sum(values > smallest)))]
        own = {self._levels.labels[place]: bin for bin, place in enumerate(common, GAP + 1)}
        return np.array([own.get(name, GAP) for name in self.names.public], INT32)


CountedColumn = CountedNumber | CountedCategory


def public_bins(
    features: Features, columns: Sequence[CountedColumn], max_bins: int, noise: float
) -> tuple[Bins, list[int]]:
    """And how many of them each column uses. `noise` is the deviation in a round's sums."""
    most, sizes = max_bins - 1, []
    edges, origins = np.full((len(columns), most - 1), np.inf, FLOAT32), np.zeros(len(columns))
    categories: dict[int, CategoryBins] = {}
    for place, column in enumerate(columns):
        if isinstance(column, CountedNumber):
            own = column.edges(most, noise)
            edges[place, : len(own)], origins[place] = own, column.origin
            sizes.append(len(own) + 2)
        else:
            of_code = column.bins(most, noise)
            categories[place] = CategoryBins(column.names, constant(of_code))
            sizes.append(int(of_code.max()) + 1)
    count = max(3, *sizes)
    shifts = constant(origins) if origins.any() else None
    used = constant(edges[:, : count - 2])
    return Bins(count, used, categories, shifts, encodings_of(features)), sizes
