"""One column on its way: from secret values to cells and bins, and from bins to made-up values.

`tallies` says what to count next, for the column's share of the budget, and `record` takes the
counts. A category is counted once, and a number twice.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT32, Array
from glovebox.errors import TableError
from glovebox.frame.dates import dt
from glovebox.frame.domains import Levels, Range
from glovebox.ops.elementwise import floor
from glovebox.owner.decoding import decode_times
from glovebox.owner.mocking.cells import as_frame
from glovebox.primitives.index import gather
from glovebox.sealed.header import Column
from glovebox.stats.frames import import_pandas
from glovebox.stats.synthesis.graphical_model import draw
from glovebox.training.private_bins import (
    SIGNIFICANT,
    CellBins,
    CellCounts,
    CellGrid,
    Tally,
    category_bins,
    number_bins,
    places,
    with_gaps_last,
)

MAX_CATEGORIES = 5000
# Noise passes so many standard deviations once in a billion counts.
_CERTAIN = 6
# The parts of a number's share: for its first grid, for its fractions, and for its second grid.
_COARSE, _FRACTIONS, _FINE = 0.14, 0.04, 0.82
_TYPICAL_CELLS = 64

Unit = Literal["one", "month"] | None


class BinLimits(NamedTuple):
    """How many bins a number and a category may have, and about the fewest rows in one."""

    numbers: int
    categories: int
    smallest: float


class ModelledCategory:
    """Categories, booleans, or numbers whose values the call lists. Its cells are its labels."""

    # The part of its share that its `counts` get.
    counted_part = 1.0

    def __init__(self, schema: Column, levels: Levels) -> None:
        self.cells = len(levels.labels)
        if not 0 < self.cells <= MAX_CATEGORIES:
            raise TableError(
                f"{schema.name!r} has {self.cells:,} categories, and synthesize takes 1 to "
                f"{MAX_CATEGORIES:,}. Drop the column, or list some of them in categories="
            )
        self._labels = import_pandas().Series(levels.labels)
        self._keys = with_gaps_last(levels.codes, self.cells)
        # A required column may still have names that are not listed.
        may_lack = "" in (schema.category_names or ()) or schema.dtype.startswith("float")
        self._gap_threshold = math.inf if levels.complete else SIGNIFICANT if may_lack else _CERTAIN
        self.counts: CellCounts | None = None

    def tallies(self, share: float) -> list[Tally]:
        return [] if self.counts else [Tally(self._keys, self.cells + 1, share)]

    def record(self, found: Sequence[CellCounts]) -> None:
        (self.counts,) = found

    def bins(self, limits: BinLimits) -> CellBins:
        named, gaps = _split_off_gaps(self.counts, self._gap_threshold)
        return category_bins(named, limits.categories, limits.smallest).with_gaps(gaps)

    def binned(self, bins: CellBins) -> Secret:
        """Each real row's bin."""
        return gather(constant(bins.of_cell, INT32), self._keys)

    def made_up(self, cells: Array, random: np.random.Generator) -> Any:
        return self._labels.reindex(cells).reset_index(drop=True)


class ModelledNumber:
    """Numbers or times. They are counted on a public grid, and then on one that fits them."""

    cells, counted_part = _TYPICAL_CELLS, _FINE

    def __init__(self, schema: Column, bounds: Range) -> None:
        low, high = bounds.low, bounds.high
        if not math.isfinite(2 * (high - low)):
            raise TableError(f"the range of {schema.name!r} is too wide. Give another in ranges=")
        self._schema, self._range = replace(schema, range=(low, high)), bounds
        self._gap_threshold = SIGNIFICANT if bounds.has_gaps else math.inf
        # The grid of `counts`, and the one to count on next.
        self._grid = CellGrid.over(low, high, bounds.spacing)
        self._next: CellGrid | None = self._grid
        # The unit of which all values may be multiples, until a count shows that they are not.
        self._unit = _possible_unit(bounds)
        self.counts: CellCounts | None = None

    def tallies(self, share: float) -> list[Tally]:
        if self._next is None:
            return []
        keys = with_gaps_last(places(self._range.values, self._next.edges[:-1]), len(self._next))
        tallies = [Tally(keys, len(self._next) + 1, share * (_FINE if self.counts else _COARSE))]
        if self._unit and not self.counts:
            tallies.append(Tally(self._is_fraction().astype(INT32) - 1, 1, share * _FRACTIONS))
        return tallies

    def record(self, found: Sequence[CellCounts]) -> None:
        assert self._next is not None
        is_first = self.counts is None
        self.counts, self._grid, self._next = found[0], self._next, None
        if is_first:
            if self._unit and found[1].values[0] > _CERTAIN * found[1].deviation:
                self._unit = None
            finer = self._grid.refined(_split_off_gaps(self.counts, math.inf)[0])
            self._next = finer.in_steps(1) if self._unit == "one" else finer

    def bins(self, limits: BinLimits) -> CellBins:
        counts, gaps = _split_off_gaps(self.counts, self._gap_threshold)
        return number_bins(self._grid, counts, limits.numbers, limits.smallest).with_gaps(gaps)

    def binned(self, bins: CellBins) -> Secret:
        """Each real row's bin."""
        firsts = np.flatnonzero(np.diff(bins.of_cell[:-1], prepend=-1))
        return with_gaps_last(
            places(self._range.values, self._grid.edges[firsts]), int(bins.of_cell[-1])
        )

    def made_up(self, cells: Array, random: np.random.Generator) -> Any:
        known = cells < len(self._grid)
        numbers = np.full(len(cells), np.nan)
        numbers[known] = _rounded(self._grid.draw_values(cells[known], random), self._unit)
        return as_frame([self._schema], [numbers])[self._schema.name]

    def _is_fraction(self) -> Secret:
        """Whether each value lies between two multiples of the unit, and was not clipped."""
        values, low, high = self._range.values, self._range.low, self._range.high
        is_between = dt(values).day > 1 if self._unit == "month" else floor(values) < values
        return (low < values) & (values < high) & is_between


def draw_cells(bins: CellBins, drawn: Array, random: np.random.Generator) -> Array:
    """A cell in each of the `drawn` bins, by the bin's counts."""
    return draw((bins.of_cell == np.arange(len(bins))[:, None]) * bins.weights, drawn, random)


def _possible_unit(bounds: Range) -> Unit:
    """A header shows a schema's months as dates, and its optional integers as floats."""
    if bounds.temporal == "date":
        ends = np.array([bounds.low, bounds.high])
        return "month" if np.array_equal(_rounded(ends, "month"), ends) else None
    return "one" if not bounds.spacing and bounds.high - bounds.low >= 1 else None


def _rounded(numbers: Array, unit: Unit) -> Array:
    if unit == "month":
        months = (decode_times(numbers, "date") + np.timedelta64(15, "D")).astype("M8[M]")
        return np.asarray(months.astype("M8[s]"), np.float64)
    return np.asarray(np.rint(numbers)) if unit else numbers


def _split_off_gaps(counts: CellCounts | None, threshold: float) -> tuple[CellCounts, float]:
    """The gaps count as none unless they are above `threshold` standard deviations."""
    assert counts is not None
    values, deviation = counts
    gaps = values[-1] if values[-1] > threshold * deviation else 0
    return CellCounts(values[:-1], deviation), gaps
