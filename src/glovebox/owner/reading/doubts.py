"""Counting the cells that fit their format, but may not mean what they are sealed as."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from glovebox.owner.reading.numbers import NumberFormat, split_number
from glovebox.owner.reading.shapes import NO_SPAN, CellShapes, has_digit
from glovebox.owner.reading.source import format_names
from glovebox.owner.reading.times import FIRST_YEAR, UNCLEAR_YEARS, TimeFormat, time_layout
from glovebox.owner.reading.units import canonical_unit, is_currency
from glovebox.owner.reading.values import Converted

# The seconds that the unclear years can stand for, with room for any time zone.
_UNCLEAR_START, _UNCLEAR_END = np.array(
    [f"20{UNCLEAR_YEARS[0] - 1}-12-30", f"20{UNCLEAR_YEARS[-1] + 1}-01-03"], "M8[s]"
).astype(np.int64)


@dataclass
class CellCount:
    """A number of cells, and the line or row of the first."""

    count: int = 0
    first: int = 0

    def add(self, mask: np.ndarray, lines: np.ndarray) -> None:
        if count := int(np.count_nonzero(mask)):
            self.first = self.first or int(lines[np.unravel_index(mask.argmax(), mask.shape)[0]])
            self.count += count

    def describe(self, place: str) -> str:
        where = f"{place} {self.first}"
        return f"1 cell, in {where}," if self.count == 1 else f"{self.count:,} cells, from {where},"


class RespelledGaps:
    """Cells such as -999.0, where -999 means no value. `remedy` says how to add a spelling."""

    def __init__(
        self, format: NumberFormat | TimeFormat, missing: Collection[str], remedy: str
    ) -> None:
        self._remedy, self._cells, self._seen = remedy, CellCount(), set[str]()
        self._values: dict[float, str] = {}
        if not (texts := sorted(filter(has_digit, missing))):
            return
        formats: list[NumberFormat | TimeFormat]
        if isinstance(format, NumberFormat):
            formats = [replace(format, whole=False), NumberFormat()]
        else:
            dated = format.temporal == "date"
            formats = [format, TimeFormat("datetime" if dated else format.temporal)]
        for each in formats:
            found = each.convert(pa.array(texts, pa.string()), ())
            fitting = np.flatnonzero(~found.misfits).tolist()
            self._values |= {found.values[index].item(): texts[index] for index in fitting}

    def add(self, cells: pa.Array, found: Converted, lines: np.ndarray) -> None:
        if not self._values:
            return
        mask = np.isin(found.values, list(self._values)) & ~found.missing & ~found.misfits
        self._cells.add(mask, lines)
        self._seen.update(self._values[float(value)] for value in np.unique(found.values[mask]))

    def notes(self, place: str) -> Iterator[str]:
        if self._cells.count:
            yield (
                f"{self._cells.describe(place)} had the value of the missing text "
                f"{format_names(sorted(self._seen))} in another spelling, such as one that ends in "
                f".0. Such cells are read as values. If they mean no value, {self._remedy}."
            )


class UnclearYears:
    """Dates with a year of two digits that could be in either century."""

    def __init__(self, format: TimeFormat) -> None:
        self._format, self._cells = format, CellCount()

    def add(self, cells: pa.Array, found: Converted, lines: np.ndarray) -> None:
        rows = np.flatnonzero((found.values >= _UNCLEAR_START) & (found.values < _UNCLEAR_END))
        if not len(rows):
            return
        shapes = CellShapes(cells.take(rows), ())
        layouts = (time_layout(shape, self._format) for shape in shapes.distinct.to_pylist())
        spans = [e.spans["year"] if e and e.width("year") == 2 else NO_SPAN for e in layouts]
        self._cells.add(np.isin(shapes.integers(spans), UNCLEAR_YEARS), lines[rows])

    def notes(self, place: str) -> Iterator[str]:
        if self._cells.count:
            low, high = UNCLEAR_YEARS[0], UNCLEAR_YEARS[-1]
            yield (
                f"{self._cells.describe(place)} had a two-digit year from {low} to {high}. Such "
                f"years are read as 20{low} to 20{high}. If any is before {FIRST_YEAR}, save the "
                "years with four digits."
            )


class MixedUnits:
    """Amounts in another unit than the first one, or in none. `remedy` says how to fix one."""

    def __init__(self, remedy: str) -> None:
        self._remedy, self._unit, self._line = remedy, "", 0
        self._others, self._bare = CellCount(), CellCount()

    def add(self, cells: pa.Array, found: Converted, lines: np.ndarray) -> None:
        shapes, fits = CellShapes(cells, ()), ~found.missing & ~found.misfits
        parts = map(split_number, shapes.distinct.to_pylist())
        units = [canonical_unit(each.unit) if each else "" for each in parts]
        has_unit = shapes.spread(list(map(bool, units))) & fits
        if not self._unit and has_unit.any():
            first = has_unit.argmax()
            self._unit, self._line = units[shapes.indices[first]], int(lines[first])
        self._others.add(has_unit & shapes.spread([unit != self._unit for unit in units]), lines)
        self._bare.add(fits & ~has_unit & (found.values != 0), lines)

    def notes(self, place: str) -> Iterator[str]:
        if self._others.count:
            yield (
                f"{self._others.describe(place)} had another unit or currency than {place} "
                f"{self._line}, so the column has several. Each number is read as written, "
                f"without its unit. Convert them to one, or {self._remedy}."
            )
        # Accountants write the currency on some rows only. 0.12 beside 12% is another matter.
        elif self._unit and self._bare.count and not is_currency(self._unit):
            yield (
                f"{self._bare.describe(place)} had no unit, unlike {place} {self._line}. Each "
                "number is read as written. Check that all are in that unit."
            )


Doubt = RespelledGaps | UnclearYears | MixedUnits
