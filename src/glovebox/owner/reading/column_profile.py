"""What one pass learns of a text column: how its cells are written, and its distinct texts."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.reading.cells import CellType, Spelling, has_two_letter_codes, spell_shapes
from glovebox.owner.reading.distinct import DistinctTexts
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.shapes import NO_SPAN, CellShapes, bytes_of, strings_from
from glovebox.owner.reading.source import fits_float64_exactly, format_flag

_WHOLE_NUMBERS = NumberFormat(bare=False, whole=True)
_LONG_TYPES = CellType.LONG, CellType.ID
_PENDING_TEXTS = 1 << 16
# The memory that a batch's tally takes besides its texts, counted in texts.
_BATCH_OVERHEAD = 64


class _TextCounts(NamedTuple):
    """Texts, with how many rows have each and the line of the first. None counts one for each."""

    texts: pa.Array
    counts: np.ndarray | None
    lines: np.ndarray

    def distinct(self) -> "_TextCounts":
        encoded = self.texts.dictionary_encode()
        indices = encoded.indices.to_numpy()
        # The dictionary is in the order in which the texts first occur.
        firsts = np.maximum.accumulate(indices).searchsorted(
            np.arange(len(encoded.dictionary), dtype=indices.dtype)
        )
        return _TextCounts(
            encoded.dictionary, np.bincount(indices, self.counts), self.lines[firsts]
        )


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
        # A column of categories repeats its texts, so many batches are classified at once.
        self._pending: list[_TextCounts] = []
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
        if self.kind == "text":
            return
        if self.kind == "id":
            self.max_bytes = max(self.max_bytes, pc.max(pc.binary_length(cells)).as_py())
            self.has_two_letter_codes = self.has_two_letter_codes or has_two_letter_codes(cells)
        elif self.texts is None:
            is_first = not self.counts
            self._add_spellings(_TextCounts(cells, None, lines))
            if is_first and self.kind is None and self._looks_like_text():
                self.texts = DistinctTexts()
                self.texts.add(cells.unique())
        elif self.kind == "category":
            self.texts.add(cells.unique())
        else:
            self._pending.append(_TextCounts(cells, None, lines).distinct())
            if sum(len(tally.texts) + _BATCH_OVERHEAD for tally in self._pending) > _PENDING_TEXTS:
                self.flush()

    def flush(self) -> None:
        """Complete the summary of the cells that were added."""
        if self.texts and self._pending:
            parts: list[Any] = list(zip(*self._pending, strict=True))
            tally = _TextCounts(pa.concat_arrays(parts[0]), *map(np.concatenate, parts[1:]))
            tally = tally.distinct() if len(self._pending) > 1 else tally
            self._pending = []
            self.texts.add(tally.texts)
            self._add_spellings(tally)

    def count(self, spellings: Iterable[Spelling]) -> int:
        return sum(self.counts[spelling] for spelling in spellings)

    def first_line(self, spellings: Iterable[Spelling]) -> int:
        return min(self.first_lines[spelling] for spelling in spellings)

    def error(self, spellings: Iterable[Spelling], problem: str, remedy: str) -> TableError:
        return cell_error(self.first_line(spellings), self.name, problem, remedy)

    def _looks_like_text(self) -> bool:
        words = [s for s in self.counts if s.type >= CellType.HEX and not s.is_likely_value]
        gaps = [s for s in self.counts if s.type == CellType.MISSING]
        has_codes = any(spelling.type == CellType.ID for spelling in self.counts)
        return has_codes or 2 * self.count(words) > self.counts.total() - self.count(gaps)

    def _add_spellings(self, tally: _TextCounts) -> None:
        shapes, lines = CellShapes(tally.texts, self.missing), tally.lines
        spellings, codes = spell_shapes(shapes, self.any_unit)
        by_shape = np.bincount(shapes.indices, tally.counts)
        counts = np.bincount(codes, by_shape, len(spellings)).astype(np.int64)
        found = {code: spellings[code] for code in np.flatnonzero(counts).tolist()}
        for code, spelling in found.items():
            self.counts[spelling] += int(counts[code])
        if new := [code for code, spelling in found.items() if spelling not in self.first_lines]:
            first_rows = np.full(len(spellings), len(lines))
            np.minimum.at(first_rows, codes.take(shapes.indices), np.arange(len(lines)))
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
        if not self.has_trailing_zero and any(chosen := list(map(_has_few_decimals, spellings))):
            last = shapes.data.take(shapes.offsets[1:] - 1, mode="clip")
            self.has_trailing_zero = bool((cells_of(chosen) & (last == ord("0"))).any())
        if any(spelling.date for spelling in spellings):
            for index, seen in enumerate(self.date_numbers):
                spans = [s.date.spans[index] if s.date else NO_SPAN for s in spellings]
                if any(chosen := [span != NO_SPAN for span in spans]):
                    numbers = shapes.integers(np.array(spans)[codes])[cells_of(chosen)]
                    seen.update(np.flatnonzero(np.bincount(numbers)).tolist())


def _has_few_decimals(spelling: Spelling) -> bool:
    return spelling.number is not None and spelling.number.decimals in (2, 3)


def _may_be_long(spelling: Spelling) -> bool:
    number = spelling.number
    return bool(
        number and number.type in _LONG_TYPES and number.digits.isdigit() and len(number.digits) > 3
    )


def cell_error(line: int, name: str, problem: str, remedy: str) -> TableError:
    """The refusal of one cell. It gives the cell's place, never its text."""
    return TableError(
        f"Line {line}, column {name!r}: the cell {problem}. {remedy}, or pass "
        f"{format_flag('categorical', name)} to keep the column as text."
    )
