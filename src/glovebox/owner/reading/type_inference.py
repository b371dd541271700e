"""Deciding what a text column holds, from every one of its cells."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.reading import dates
from glovebox.owner.reading.cells import Form, forms_of, mask, plain_numbers
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import MAX_EXACT_FLOAT, flag

_WHOLES = {Form.WHOLE, Form.LONG, Form.ID}
_NUMBERS = {form for form in Form if Form.WHOLE <= form <= Form.COMMA}
_DATES = {Form.DATE, Form.SHORT_DATE}
_WORDS = {Form.HEX, Form.WORD, Form.BOOLEAN}

# A column with at most this many distinct words, and more than that many distinct numbers, holds
# numbers with gaps, even where the gaps are the majority.
_FEW_WORDS = 3
_MANY_NUMBERS = 10


@dataclass(frozen=True)
class Reading:
    """How to read a column's cells. `note` tells the owner of a choice that could surprise."""

    holds: Literal["text", "numbers", "booleans", "dates"]
    dtype: str = "int32"
    decimal: str = "."
    date_order: str = "dmy"
    note: str = ""


class Survey:
    """A summary, in constant memory, of how one column's cells are written."""

    def __init__(self, name: str, missing: Collection[str]) -> None:
        self.name = name
        self.counts: Counter[int] = Counter()
        self.is_blank = True
        self._missing = missing
        self._first_line: dict[int | str, int] = {}
        self._lengths: set[int] = set()
        self._words: set[str] = set()
        self._numbers: set[str] = set()
        self._lowest = self._highest = 0

    def add(self, cells: pa.Array, lines: np.ndarray) -> None:
        encoded = cells.dictionary_encode()
        texts, indices = encoded.dictionary, encoded.indices.to_numpy()
        forms = forms_of(texts, self._missing)
        counts = np.bincount(forms[indices])
        self.is_blank &= len(texts) == 1 and not texts[0].as_py()

        def mark(what: int | str, chosen: np.ndarray) -> None:
            if what not in self._first_line and chosen.any():
                self._first_line[what] = int(lines[chosen[indices].argmax()])

        for form in np.flatnonzero(counts).tolist():
            self.counts[form] += int(counts[form])
            mark(form, forms == form)
        if len(self._lengths) < 2:
            self._lengths.update(
                pc.utf8_length(texts.filter(forms != Form.MISSING)).unique().tolist()
            )
        for seen, wanted in ((self._words, _WORDS), (self._numbers, _NUMBERS)):
            if len(seen) <= _MANY_NUMBERS:
                seen.update(
                    texts.filter(np.isin(forms, list(wanted)))[: _MANY_NUMBERS + 1].tolist()
                )
        if (long := np.isin(forms, [Form.LONG, Form.ID])).any():
            mark("exponent", long & mask(pc.match_substring(texts, "e", ignore_case=True)))
            for text in plain_numbers(texts.filter(long), ".").tolist():
                if text.lstrip("-").isdigit():
                    value = int(text) if len(text) < 100 else 2**64
                    self._lowest, self._highest = (
                        min(self._lowest, value),
                        max(self._highest, value),
                    )
        if np.isin(forms, list(_DATES)).any():
            for pattern in (dates.DAY_FIRST, dates.MONTH_FIRST):
                fits = mask(pc.match_substring_regex(texts, pattern))
                mark(pattern, fits & (forms == Form.SHORT_DATE))
            mark(dates.FRACTION, mask(pc.match_substring_regex(texts, dates.FRACTION)))

    def decimal_marks(self) -> set[str]:
        """The decimal marks that this column proves the file to use."""
        if self._count(_WORDS):
            return set()
        return {mark for mark, form in ((".", Form.POINT), (",", Form.COMMA)) if self.counts[form]}

    def decide(self, kind: str | None, options: ReadingOptions, marks: set[str]) -> Reading:
        """How to read the column, or TableError. `kind` is set if the owner chose it.

        `marks` are the decimal marks that the file as a whole may be using.
        """
        present = set(self.counts) - {Form.MISSING}
        if kind == "category":
            return Reading("text")
        if not present:
            return Reading("numbers", "float64", note="has no values")
        if present == {Form.BOOLEAN}:
            return Reading("booleans", self._dtype("bool"))
        if kind is None and (reading := self._as_text(present)):
            return reading
        if self._count(_DATES) > self._count(_NUMBERS):
            self._refuse_any(present - _DATES, "is not a date, unlike others in its column")
            return self._as_dates(options.date_order)
        if Form.ADORNED in present:
            raise self._error(
                [Form.ADORNED],
                "has a unit, a currency sign, brackets, a trailing minus or a two-digit year",
                "Write plain numbers and whole years",
            )
        self._refuse_any(present - _NUMBERS, "is not a number, but its column holds numbers")
        return self._as_numbers(present, kind == "number", options.decimal, marks)

    def _as_text(self, present: set[int]) -> Reading | None:
        words, values = self._count(_WORDS), self._count(_NUMBERS | _DATES | {Form.ADORNED})
        if Form.HEX in present and present <= _WHOLES | {Form.HEX, Form.REAL}:
            # Hashes have one length, and some of them happen to have no letter.
            if len(self._lengths) == 1:
                return Reading("text")
        elif Form.ID in present and present <= _WHOLES:
            note = f"has codes like 007 or 12e3, so it holds categories; {self._numeric} overrides"
            return Reading("text", note=note)
        gappy = len(self._words) <= _FEW_WORDS and len(self._numbers) > _MANY_NUMBERS
        return Reading("text") if words > values and not gappy else None

    def _as_numbers(
        self, present: set[int], forced: bool, given: str | None, marks: set[str]
    ) -> Reading:
        whole = present <= _WHOLES and "exponent" not in self._first_line
        fits_int64 = self._lowest >= -(2**63) and self._highest < 2**63
        dtype = self._dtype("int64") if whole and fits_int64 else "float64"
        if dtype == "float64" and max(self._highest, -self._lowest) > MAX_EXACT_FLOAT:
            if forced:
                note = "has whole numbers above 2^53, which were rounded"
                return Reading("numbers", dtype, self._decimal(given, marks), note=note)
            if whole:
                return Reading("text", note="has numbers too long to keep, so it holds categories")
            raise self._error(
                [Form.LONG, Form.ID],
                "starts the whole numbers that are too long to keep beside fractions",
                f"Pass {self._numeric} to round them",
            )
        decimal = self._decimal(given, marks)
        has_mark = present & {Form.COMMA, Form.COMMA_OR_GROUP, Form.POINT_OR_GROUP}
        noted = has_mark and decimal == "," and not given
        return Reading("numbers", dtype, decimal, note="has decimal commas" if noted else "")

    def _decimal(self, given: str | None, marks: set[str]) -> str:
        points, commas = self.counts[Form.POINT], self.counts[Form.COMMA]
        unclear = [Form.POINT_OR_GROUP, Form.COMMA_OR_GROUP]
        if given or points or commas:
            decimal = given or ("." if points >= commas else ",")
            other = Form.COMMA if decimal == "." else Form.POINT
            if self.counts[other]:
                raise self._error(
                    [other],
                    f"is not a number with {decimal!r} as its decimal mark",
                    "Use one mark throughout, check --decimal",
                )
            return decimal
        if not self._count(unclear) or (not marks and not self.counts[Form.COMMA_OR_GROUP]):
            return "."
        if len(marks) == 1:
            return next(iter(marks))
        raise self._error(
            unclear,
            "has a mark before three digits, which could be decimals or thousands",
            "Pass --decimal . or --decimal , to name the file's decimal mark",
        )

    def _as_dates(self, order: str | None) -> Reading:
        if order is None and self.counts[Form.SHORT_DATE]:
            day_first = dates.DAY_FIRST in self._first_line
            if day_first == (dates.MONTH_FIRST in self._first_line):
                raise self._error(
                    [Form.SHORT_DATE],
                    "is a date in a column that could have the day or the month first",
                    "Pass --date-order dmy or --date-order mdy",
                )
            order = "dmy" if day_first else "mdy"
        dtype = "float64" if dates.FRACTION in self._first_line else self._dtype("int64")
        note = "has dates, sealed as seconds since 1970 (UTC)"
        return Reading("dates", dtype, date_order=order or "dmy", note=note)

    @property
    def _numeric(self) -> str:
        return flag("numeric", self.name)

    def _dtype(self, without_gaps: str) -> str:
        return "float64" if self.counts[Form.MISSING] else without_gaps

    def _count(self, forms: Iterable[int]) -> int:
        return sum(self.counts[form] for form in forms)

    def _refuse_any(self, forms: set[int], problem: str) -> None:
        if forms:
            count = self._count(forms)
            raise self._error(
                forms,
                f"{problem} ({count:,} such {'cell' if count == 1 else 'cells'})",
                "Correct it, delete the line if it has units, totals or a second header, pass "
                "--missing TEXT if its text means no value",
            )

    def _error(self, forms: Iterable[int], problem: str, remedy: str) -> TableError:
        line = min(self._first_line[form] for form in forms if form in self._first_line)
        return cell_error(line, self.name, problem, remedy)


def cell_error(line: int, name: str, problem: str, remedy: str) -> TableError:
    """The refusal of one cell. It gives the cell's place, never its text."""
    return TableError(
        f"Line {line}, column {name!r}: the cell {problem}. {remedy}, or pass "
        f"{flag('categorical', name)} to keep the column as text."
    )
