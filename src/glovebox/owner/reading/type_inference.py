"""Infers the type of a text column, from every one of its cells."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.reading import dates
from glovebox.owner.reading.cells import CellType, classify_cells, normalize_numbers, to_mask
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import MAX_EXACT_FLOAT, format_flag

_WHOLES = {CellType.WHOLE, CellType.LONG, CellType.ID}
_NUMBERS = {cell_type for cell_type in CellType if CellType.WHOLE <= cell_type <= CellType.COMMA}
_DATES = {CellType.DATE, CellType.SHORT_DATE}
_WORDS = {CellType.HEX, CellType.WORD, CellType.BOOLEAN}

# A column with at most _FEW_WORDS distinct words and over _MANY_NUMBERS distinct numbers is
# numeric, even if most cells are words: those are taken for placeholders of missing values.
_FEW_WORDS = 3
_MANY_NUMBERS = 10


@dataclass(frozen=True)
class ColumnFormat:
    """How to read a column's cells. `note` tells the owner of a choice that could surprise."""

    holds: Literal["text", "numbers", "booleans", "dates"]
    dtype: str = "int32"
    decimal: str = "."
    date_order: str = "dmy"
    note: str = ""


class ColumnProfile:
    """A summary, in constant memory, of how one column's cells are written."""

    def __init__(self, name: str, missing: Collection[str]) -> None:
        self.name = name
        self.counts: Counter[int] = Counter()
        self.is_blank = True
        self._missing = missing
        # The line on which each CellType, each pattern of dates and an exponent first occurs.
        self._first_line: dict[int | str, int] = {}
        self._lengths: set[int] = set()
        self._words: set[str] = set()
        self._numbers: set[str] = set()
        self._lowest = self._highest = 0

    def add(self, cells: pa.Array, lines: np.ndarray) -> None:
        encoded = cells.dictionary_encode()
        texts, indices = encoded.dictionary, encoded.indices.to_numpy()
        cell_types = classify_cells(texts, self._missing)
        counts = np.bincount(cell_types[indices])
        self.is_blank &= len(texts) == 1 and not texts[0].as_py()

        def note_first_line(what: int | str, chosen: np.ndarray) -> None:
            if what not in self._first_line and chosen.any():
                self._first_line[what] = int(lines[chosen[indices].argmax()])

        for cell_type in np.flatnonzero(counts).tolist():
            self.counts[cell_type] += int(counts[cell_type])
            note_first_line(cell_type, cell_types == cell_type)
        if len(self._lengths) < 2:
            self._lengths.update(
                pc.utf8_length(texts.filter(cell_types != CellType.MISSING)).unique().tolist()
            )
        for seen, wanted in ((self._words, _WORDS), (self._numbers, _NUMBERS)):
            if len(seen) <= _MANY_NUMBERS:
                seen.update(
                    texts.filter(np.isin(cell_types, list(wanted)))[: _MANY_NUMBERS + 1].tolist()
                )
        if (long := np.isin(cell_types, [CellType.LONG, CellType.ID])).any():
            has_exponent = to_mask(pc.match_substring(texts, "e", ignore_case=True))
            note_first_line("exponent", long & has_exponent)
            for text in normalize_numbers(texts.filter(long), ".").tolist():
                if text.lstrip("-").isdigit():
                    value = int(text) if len(text) < 100 else 2**64
                    self._lowest, self._highest = (
                        min(self._lowest, value),
                        max(self._highest, value),
                    )
        if np.isin(cell_types, list(_DATES)).any():
            for pattern in (dates.DAY_FIRST, dates.MONTH_FIRST):
                fits = to_mask(pc.match_substring_regex(texts, pattern))
                note_first_line(pattern, fits & (cell_types == CellType.SHORT_DATE))
            has_fraction = to_mask(pc.match_substring_regex(texts, dates.FRACTION))
            note_first_line(dates.FRACTION, has_fraction)

    def decimal_marks(self) -> set[str]:
        """The decimal marks that this column proves the file to use."""
        if self._count(_WORDS):
            return set()
        return {
            mark
            for mark, cell_type in ((".", CellType.POINT), (",", CellType.COMMA))
            if self.counts[cell_type]
        }

    def infer(self, kind: str | None, options: ReadingOptions, marks: set[str]) -> ColumnFormat:
        """How to read the column, or TableError. `kind` is set if the owner chose it.

        `marks` are the decimal marks that the file as a whole may be using.
        """
        present = set(self.counts) - {CellType.MISSING}
        if kind == "category":
            return ColumnFormat("text")
        if not present:
            return ColumnFormat("numbers", "float64", note="has no values")
        if present == {CellType.BOOLEAN}:
            return ColumnFormat("booleans", self._dtype("bool"))
        if kind is None and (column_format := self._as_text(present)):
            return column_format
        if self._count(_DATES) > self._count(_NUMBERS):
            self._refuse_any(present - _DATES, "is not a date, unlike others in its column")
            return self._as_dates(options.date_order)
        if CellType.DECORATED in present:
            raise self._error(
                [CellType.DECORATED],
                "has a unit, a currency sign, brackets, a trailing minus or a two-digit year",
                "Write plain numbers and whole years",
            )
        self._refuse_any(present - _NUMBERS, "is not a number, but its column holds numbers")
        return self._as_numbers(present, kind == "number", options.decimal, marks)

    def _as_text(self, present: set[int]) -> ColumnFormat | None:
        words, values = self._count(_WORDS), self._count(_NUMBERS | _DATES | {CellType.DECORATED})
        if CellType.HEX in present and present <= _WHOLES | {CellType.HEX, CellType.REAL}:
            # Hashes have one length, and some of them happen to have no letter.
            if len(self._lengths) == 1:
                return ColumnFormat("text")
        elif CellType.ID in present and present <= _WHOLES:
            flag = self._numeric_flag
            note = f"has codes like 007 or 12e3, so it holds categories; {flag} overrides"
            return ColumnFormat("text", note=note)
        numbers_with_placeholders = (
            len(self._words) <= _FEW_WORDS and len(self._numbers) > _MANY_NUMBERS
        )
        return ColumnFormat("text") if words > values and not numbers_with_placeholders else None

    def _as_numbers(
        self, present: set[int], forced: bool, given: str | None, marks: set[str]
    ) -> ColumnFormat:
        whole = present <= _WHOLES and "exponent" not in self._first_line
        fits_int64 = self._lowest >= -(2**63) and self._highest < 2**63
        dtype = self._dtype("int64") if whole and fits_int64 else "float64"
        if dtype == "float64" and max(self._highest, -self._lowest) > MAX_EXACT_FLOAT:
            if forced:
                note = "has whole numbers above 2^53, which were rounded"
                return ColumnFormat("numbers", dtype, self._decimal(given, marks), note=note)
            if whole:
                return ColumnFormat(
                    "text", note="has numbers too long to keep, so it holds categories"
                )
            raise self._error(
                [CellType.LONG, CellType.ID],
                "starts the whole numbers that are too long to keep beside fractions",
                f"Pass {self._numeric_flag} to round them",
            )
        decimal = self._decimal(given, marks)
        has_mark = present & {CellType.COMMA, CellType.COMMA_OR_GROUP, CellType.POINT_OR_GROUP}
        noted = has_mark and decimal == "," and not given
        return ColumnFormat("numbers", dtype, decimal, note="has decimal commas" if noted else "")

    def _decimal(self, given: str | None, marks: set[str]) -> str:
        points, commas = self.counts[CellType.POINT], self.counts[CellType.COMMA]
        unclear = [CellType.POINT_OR_GROUP, CellType.COMMA_OR_GROUP]
        if given or points or commas:
            decimal = given or ("." if points >= commas else ",")
            other = CellType.COMMA if decimal == "." else CellType.POINT
            if self.counts[other]:
                raise self._error(
                    [other],
                    f"is not a number with {decimal!r} as its decimal mark",
                    "Use one mark throughout, check --decimal",
                )
            return decimal
        if not self._count(unclear) or (not marks and not self.counts[CellType.COMMA_OR_GROUP]):
            return "."
        if len(marks) == 1:
            return next(iter(marks))
        raise self._error(
            unclear,
            "has a mark before three digits, which could be decimals or thousands",
            "Pass --decimal . or --decimal , to name the file's decimal mark",
        )

    def _as_dates(self, order: str | None) -> ColumnFormat:
        if order is None and self.counts[CellType.SHORT_DATE]:
            day_first = dates.DAY_FIRST in self._first_line
            if day_first == (dates.MONTH_FIRST in self._first_line):
                raise self._error(
                    [CellType.SHORT_DATE],
                    "is a date in a column that could have the day or the month first",
                    "Pass --date-order dmy or --date-order mdy",
                )
            order = "dmy" if day_first else "mdy"
        dtype = "float64" if dates.FRACTION in self._first_line else self._dtype("int64")
        note = "has dates, sealed as seconds since 1970 (UTC)"
        return ColumnFormat("dates", dtype, date_order=order or "dmy", note=note)

    @property
    def _numeric_flag(self) -> str:
        return format_flag("numeric", self.name)

    def _dtype(self, if_none_missing: str) -> str:
        return "float64" if self.counts[CellType.MISSING] else if_none_missing

    def _count(self, cell_types: Iterable[int]) -> int:
        return sum(self.counts[cell_type] for cell_type in cell_types)

    def _refuse_any(self, cell_types: set[int], problem: str) -> None:
        if cell_types:
            count = self._count(cell_types)
            raise self._error(
                cell_types,
                f"{problem} ({count:,} such {'cell' if count == 1 else 'cells'})",
                "Correct it, delete the line if it has units, totals or a second header, pass "
                "--missing TEXT if its text means no value",
            )

    def _error(self, cell_types: Iterable[int], problem: str, remedy: str) -> TableError:
        line = min(
            self._first_line[cell_type] for cell_type in cell_types if cell_type in self._first_line
        )
        return cell_error(line, self.name, problem, remedy)


def cell_error(line: int, name: str, problem: str, remedy: str) -> TableError:
    """The refusal of one cell. It gives the cell's place, never its text."""
    return TableError(
        f"Line {line}, column {name!r}: the cell {problem}. {remedy}, or pass "
        f"{format_flag('categorical', name)} to keep the column as text."
    )
