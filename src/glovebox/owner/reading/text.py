"""Tables of text cells: one pass infers the types, and later ones convert the cells."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.core.thread_pool import shard
from glovebox.errors import TableError
from glovebox.owner import progress
from glovebox.owner.reading.cell_table import CellTable
from glovebox.owner.reading.cells import (
    MISSING,
    MISSING_NUMBER,
    PADDING,
    CellType,
    canonical_categories,
    has_two_letter_codes,
)
from glovebox.owner.reading.column_format import ColumnFormat
from glovebox.owner.reading.column_profile import ColumnProfile, cell_error
from glovebox.owner.reading.distinct import DistinctTexts
from glovebox.owner.reading.doubts import RespelledGaps
from glovebox.owner.reading.number_inference import FileMarks
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.shapes import has_digit, is_in
from glovebox.owner.reading.source import Field, changed_while_reading, format_names
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.reading.type_inference import TypeInference
from glovebox.sealed.header import Column

# On shorter columns, threads would mostly wait for each other to leave Python.
_THREADED_ROWS = 1 << 13
# The work on one cell, in the units of `shard`.
_CELL_COST = 1000


class TextSource:
    """A table of text cells, with the types that they show. `formats` has those, by name."""

    def __init__(
        self, table: CellTable, options: ReadingOptions, like: Mapping[str, Column]
    ) -> None:
        self._table = table
        self._extra_missing = [text.strip(PADDING) for text in options.missing]
        missing = frozenset([*MISSING_NUMBER, *self._extra_missing])
        kinds = options.kinds(table.names, like)
        self._profiles = {
            index: ColumnProfile(name, kinds.get(name), missing, name in options.numeric)
            for index, name in enumerate(table.names)
            if kinds.get(name) != "dropped"
        }
        self._visit(list(self._profiles), ColumnProfile.add, "Checking the cells")
        for profile in self._profiles.values():
            profile.flush()
        self.rows, self.notes = table.rows, list(table.notes)
        for index in sorted(table.blank_columns, reverse=True):
            if kinds.get(table.names[index], "dropped") != "dropped":
                break
            self._profiles.pop(index, None)
        if not self._profiles:
            raise TableError("--drop leaves no column. Keep at least one.")
        formats = self._infer_formats(options)
        self._gather_texts([index for index, found in formats.items() if found.holds == "text"])
        self.formats: dict[str, ColumnFormat] = {}
        self.fields: list[Field] = []
        for index, column_format in formats.items():
            profile = self._profiles[index]
            missing_texts = self._missing_texts(profile, column_format)
            self.formats[profile.name] = replace(column_format, missing=missing_texts)
            field = _field(index, profile.name, column_format, index in table.unnamed)
            if column_format.holds == "numbers":
                values = profile.count(s for s in profile.counts if s.type != CellType.MISSING)
                field = replace(field, temporal=table.stored_as(index, values))
            self.fields.append(field)
            if column_format.note:
                self.notes.append(f"Column {profile.name!r} {column_format.note}.")

    def read(self, fields: Sequence[Field]) -> Iterator[list[Any]]:
        """The notes on values are added once this has run to its end."""
        remedy = "pass --missing for that spelling too"
        gaps = {
            name: RespelledGaps(found.values, self._extra_missing, remedy)
            for name, found in self.formats.items()
            if isinstance(found.values, NumberFormat | TimeFormat)
        }
        for batch in self._table.batches([field.index for field in fields]):
            yield map_columns(partial(self._convert, gaps), fields, batch.columns, batch.lines)
        notes = [f"Column {name!r}: {note}" for name in gaps for note in gaps[name].notes("line")]
        self.notes += [note for note in notes if note not in self.notes]

    def distinct(self, field: Field) -> pa.Array:
        texts = self._profiles[field.index].texts
        assert texts, "only a category column has its texts gathered"
        return texts.array()

    def category_names_of(
        self, texts: pa.Array, known: Sequence[str] | pa.Array | None
    ) -> pa.Array:
        return canonical_categories(texts, self._extra_missing, known)

    def _visit(
        self,
        indices: Sequence[int],
        visit: Callable[[ColumnProfile, pa.Array, np.ndarray], None],
        task: str,
    ) -> None:
        profiles, rows = [self._profiles[index] for index in indices], 0
        for batch in self._table.batches(indices) if indices else ():
            map_columns(visit, profiles, batch.columns, batch.lines)
            rows += len(batch.lines)
            progress.report(task, rows)

    def _gather_texts(self, indices: Sequence[int]) -> None:
        """One more pass, for those columns whose first cells did not look like categories."""

        def gather(profile: ColumnProfile, cells: pa.Array, _: np.ndarray) -> None:
            profile.texts = profile.texts or DistinctTexts()
            profile.texts.add(cells.unique())

        lacking = [index for index in indices if self._profiles[index].texts is None]
        self._visit(lacking, gather, "Listing the categories")

    def _infer_formats(self, options: ReadingOptions) -> dict[int, ColumnFormat]:
        table = self._table
        columns = {i: TypeInference(profile, options) for i, profile in self._profiles.items()}
        self._gather_texts([index for index, column in columns.items() if column.needs_texts])
        proven = [mark for column in columns.values() for mark in column.proven_marks()]
        marks = FileMarks(
            options.decimal,
            frozenset(table.decimal_mark or proven),
            table.separator if len(table.names) > 1 else None,
        )
        formats, errors = {}, {}
        for index, column in columns.items():
            try:
                formats[index] = column.infer(marks)
            except TableError as error:
                errors[column.profile.name] = error
        if errors:
            first, *others = errors
            also = f" Also unclear: {format_names(others)}." if others else ""
            raise TableError(f"{errors[first]}{also}")
        return formats

    def _missing_texts(self, profile: ColumnProfile, found: ColumnFormat) -> tuple[str, ...]:
        if found.holds == "free text":  # "NA" and "?" are texts like any other.
            return tuple(sorted({"", *self._extra_missing}))
        if found.values:
            seen = {s.word for s in profile.counts if s.type == CellType.MISSING}
            return tuple(sorted(t for t in profile.missing if t in seen or has_digit(t)))
        absent = {*MISSING, *self._extra_missing}
        if profile.texts is None:
            return tuple(sorted(absent if profile.has_two_letter_codes else {*absent, "NA"}))
        texts = profile.texts.array()
        absent |= set() if has_two_letter_codes(texts) else {"NA"}
        return tuple(sorted(texts.filter(is_in(texts, absent)).to_pylist()))

    def _convert(
        self, gaps: Mapping[str, RespelledGaps], field: Field, cells: pa.Array, lines: np.ndarray
    ) -> Any:
        column_format = self.formats[field.name]
        if column_format.holds in ("ids", "free text"):
            return pc.if_else(is_in(cells, column_format.missing), "", cells)
        if column_format.values is None:
            return cells
        values, missing, misfits = found = column_format.values.convert(
            cells, column_format.missing
        )
        if field.name in gaps:
            gaps[field.name].add(cells, found, lines)
        if misfits.any():
            problem = "is too large for float64"
            if column_format.holds == "dates":
                problem = "is not a date of the calendar, or not one moment in its time zone"
            remedy = "Correct it, pass --missing TEXT if its text means no value"
            raise cell_error(lines[misfits.argmax()], field.name, problem, remedy)
        if missing.any():
            if column_format.dtype != "float64":
                raise changed_while_reading()
            return values if values.dtype.kind == "f" else np.where(missing, np.nan, values)
        return values.astype(column_format.dtype, copy=False)


def map_columns(
    work: Callable[[Any, pa.Array, np.ndarray], Any],
    items: Sequence[Any],
    columns: Sequence[pa.Array],
    lines: np.ndarray,
) -> list[Any]:
    """`work(item, cells, lines)` for each column, on threads. Raises the leftmost error."""
    results: list[Any] = [None] * len(items)
    errors: dict[int, TableError] = {}

    def run(part: slice) -> None:
        for index in range(len(items))[part]:
            try:
                results[index] = work(items[index], columns[index], lines)
            except TableError as error:
                errors[index] = error

    shard(run, len(items), _CELL_COST * len(lines) if len(lines) >= _THREADED_ROWS else 0)
    if errors:
        raise errors[min(errors)]
    return results


def _field(index: int, name: str, column_format: ColumnFormat, unnamed: bool) -> Field:
    values = column_format.values
    if column_format.holds == "free text":
        return Field(index, name, "text", unnamed=unnamed)
    if values is None:
        kind = column_format.holds == "ids"
        return Field(index, name, "id" if kind else "category", unnamed=unnamed)
    temporal = values.temporal if isinstance(values, TimeFormat) else None
    return Field(index, name, "number", column_format.dtype, unnamed=unnamed, temporal=temporal)
