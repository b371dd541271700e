"""What one pass learns of a text column: how its cells are written, and its distinct texts."""

from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.reading.cells import CellType, Spelling, has_two_letter_codes, spell_shapes
from glovebox.owner.reading.dates import DateForm
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.shapes import NO_SPAN, CellShapes, bytes_of, strings_from
from glovebox.owner.reading.source import fits_float64_exactly, format_flag

_WHOLE_NUMBERS = NumberFormat(bare=False, whole=True)
_FEW_TEXTS = 1 << 16


class DistinctTexts:
    """Gathers the distinct texts of a column, in a few times the memory that they take."""

    def __init__(self) -> None:
        self._parts: list[pa.Array] = []
        self._count = self._merged = 0

    def add(self, texts: pa.Array) -> None:
        """Add texts that differ from each other."""
        self._parts.append(texts)
        self._count += len(texts)
        if self._count > 4 * self._merged + _FEW_TEXTS or len(self._parts) > 1024:
            self.array()

    def array(self) -> pa.Array:
        if len(self._parts) > 1:
            self._parts = [pa.chunked_array(self._parts).unique()]
        self._count = self._merged = len(self._parts[0])
        return self._parts[0]


class ColumnProfile:
    """A summary of a column's cells. `kind` is set if the owner chose it.

    It takes constant memory, but for `texts`. Those are gathered if the first batch suggests that
    the column holds categories. `any_unit` lets a number have a unit that is not a known one.
    """

    def __init__(self, name: str, kind: str | None, missing: Collection[str], any_unit: bool):
        self.name, self.kind, self.missing, self.any_unit = name, kind, missing, any_unit
        self.counts: Counter[Spelling] = Counter()
        self.first_lines: dict[Spelling, int] = {}
        self.texts = DistinctTexts() if kind == "category" else None
        # Complete only while it has one member.
        self.lengths: set[int] = set()
        self.exceeds_float64 = self.exceeds_int64 = False
        # Whether a number with two or three decimals ends in 0.
        self.has_trailing_zero = False
        # The values found in each of a DateSpelling's spans.
        self.date_numbers: tuple[set[int], set[int], set[int]] = (set(), set(), set())
        # Of an id column.
        self.max_bytes, self.has_two_letter_codes = 0, False

    def add(self, cells: pa.Array, lines: np.ndarray) -> None:
        if self.kind == "id":
            self.max_bytes = max(self.max_bytes, pc.max(pc.binary_length(cells)).as_py())
            self.has_two_letter_codes = self.has_two_letter_codes or has_two_letter_codes(cells)
        elif self.texts is None:
            is_first = not self.counts
            self._add_spellings(cells, None, lines)
            if is_first and self.kind is None and self._looks_like_text():
                self.texts = DistinctTexts()
                self.texts.add(cells.unique())
        elif self.kind == "category":
            self.texts.add(cells.unique())
        else:
            encoded = cells.dictionary_encode()
            self.texts.add(encoded.dictionary)
            self._add_spellings(encoded.dictionary, encoded.indices.to_numpy(), lines)

    def count(self, spellings: Iterable[Spelling]) -> int:
        return sum(self.counts[spelling] for spelling in spellings)

    def first_line(self, spellings: Iterable[Spelling]) -> int:
        return min(self.first_lines[spelling] for spelling in spellings)

    def error(self, spellings: Iterable[Spelling], problem: str, remedy: str) -> TableError:
        return cell_error(self.first_line(spellings), self.name, problem, remedy)

    def _looks_like_text(self) -> bool:
        words = [s for s in self.counts if s.type >= CellType.HEX and not _is_likely_value(s)]
        gaps = [s for s in self.counts if s.type == CellType.MISSING]
        has_codes = any(spelling.type == CellType.ID for spelling in self.counts)
        return has_codes or 2 * self.count(words) > self.counts.total() - self.count(gaps)

    def _add_spellings(self, texts: pa.Array, rows: np.ndarray | None, lines: np.ndarray) -> None:
        """`rows` has the index in `texts` of each row's cell, unless `texts` are the cells."""
        shapes = CellShapes(texts, self.missing)
        spellings, codes = spell_shapes(shapes, self.any_unit)
        of_rows = shapes.indices if rows is None else shapes.indices.take(rows)
        counts = np.bincount(codes, np.bincount(of_rows), len(spellings)).astype(np.int64)
        found = {code: spellings[code] for code in np.flatnonzero(counts).tolist()}
        for code, spelling in found.items():
            self.counts[spelling] += int(counts[code])
        if new := [code for code, spelling in found.items() if spelling not in self.first_lines]:
            first_rows = np.full(len(spellings), len(lines))
            np.minimum.at(first_rows, codes.take(of_rows), np.arange(len(lines)))
            self.first_lines |= {found[code]: int(lines[first_rows[code]]) for code in new}

        def cells_of(chosen: list[bool]) -> np.ndarray:
            return shapes.spread(np.array(chosen)[codes])

        if len(self.lengths) < 2:
            present = np.array([s.type != CellType.MISSING for s in spellings])[codes]
            self.lengths.update(np.unique(np.diff(bytes_of(shapes.distinct)[0])[present]).tolist())
        if not self.exceeds_int64 and any(long := list(map(_may_be_long, spellings))):
            wholes = _WHOLE_NUMBERS.convert(
                strings_from(shapes.offsets, shapes.data).filter(cells_of(long)), ()
            )
            self.exceeds_int64 = bool(wholes.misfits.any())
            self.exceeds_float64 |= self.exceeds_int64 or not fits_float64_exactly(wholes.values)
        if not self.has_trailing_zero and any(chosen := [decimals(s) in (2, 3) for s in spellings]):
            last = shapes.data.take(shapes.offsets[1:] - 1, mode="clip")
            self.has_trailing_zero = bool((cells_of(chosen) & (last == ord("0"))).any())
        if any(spelling.date for spelling in spellings):
            for index, seen in enumerate(self.date_numbers):
                spans = [s.date.spans[index] if s.date else NO_SPAN for s in spellings]
                if any(chosen := [span != NO_SPAN for span in spans]):
                    numbers = shapes.integers(np.array(spans)[codes])[cells_of(chosen)]
                    seen.update(np.flatnonzero(np.bincount(numbers)).tolist())


def decimals(spelling: Spelling) -> int:
    """How many digits, up to four, end a bare number after its last point or comma."""
    if spelling.number is None or spelling.type > CellType.COMMA:
        return 0
    _, point, fraction = spelling.number.digits.replace(",", ".").rpartition(".")
    return len(fraction) if point and fraction.isdigit() else 0


def _may_be_long(spelling: Spelling) -> bool:
    number = spelling.number
    return bool(
        number
        and number.type in (CellType.LONG, CellType.ID)
        and number.digits.isdigit()
        and len(number.digits) > 3
    )


def _is_likely_value(spelling: Spelling) -> bool:
    if spelling.date:
        return spelling.date.form not in (DateForm.NUMBERED_MONTH, DateForm.CLOCK)
    return bool(spelling.number and not spelling.number.like_code)


def cell_error(line: int, name: str, problem: str, remedy: str) -> TableError:
    """The refusal of one cell. It gives the cell's place, never its text."""
    return TableError(
        f"Line {line}, column {name!r}: the cell {problem}. {remedy}, or pass "
        f"{format_flag('categorical', name)} to keep the column as text."
    )
