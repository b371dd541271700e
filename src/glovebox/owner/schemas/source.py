"""A table read under a schema: one pass converts its cells, and a spool holds the result."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from glovebox.errors import TableError
from glovebox.owner import progress
from glovebox.owner.reading import typed
from glovebox.owner.reading.cell_table import CellTable, holds_cells, open_cells
from glovebox.owner.reading.cells import composed
from glovebox.owner.reading.distinct import DistinctTexts
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import Field, format_flag, format_names
from glovebox.owner.reading.text import map_columns
from glovebox.owner.schemas.columns import DeclaredColumn
from glovebox.owner.schemas.conversion import blank_missing, tidied
from glovebox.owner.schemas.model import DeclaredField, DeclaredSchema
from glovebox.owner.schemas.spool import BatchSpool
from glovebox.owner.writing import escape_formulas

# The columns of a batch, and the number of each row or of its line.
Batch = tuple[Sequence[Any], np.ndarray]
# How many absent fields are searched for among a table's other columns, which may be thousands.
_MAX_COMPARED = 20


class DeclaredSource:
    """A `TableSource` whose declared categories are read as codes. `declared` has its fields.

    `partial` lets the table lack some of the schema's columns. `names` has all the table's columns,
    as the schema spells them, and `cell_table` the cells of a text file or a sheet.
    """

    def __init__(
        self,
        source: Any,
        schema: DeclaredSchema,
        options: ReadingOptions,
        spool: BatchSpool,
        partial: bool,
    ) -> None:
        self._schema, self._spool, self._drop = schema, spool, options.drop
        self._partial = partial or schema.allows_absent
        self._is_text = holds_cells(source)
        self.rows, self.notes = 0, list(schema.notes)
        self._columns: list[DeclaredColumn] = []
        self.cell_table: CellTable | None = None
        for batch, lines in (self._cells if self._is_text else self._values)(source, options):
            spool.add(map_columns(DeclaredColumn.convert, self._columns, batch, lines))
            self.rows += len(lines)
            progress.report("Reading the cells", self.rows)
        if not self.rows:
            raise TableError("There are no rows. A table needs at least one.")
        if refusals := {c.field.name: text for c in self._columns if (text := c.refusal())}:
            first, *others = refusals
            also = f" Also at odds with the schema: {format_names(others)}." if others else ""
            raise TableError(refusals[first] + also)
        self.declared = {column.field.name: column.field for column in self._columns}
        self.fields = [_field(index, field) for index, field in enumerate(self.declared.values())]
        self.notes += [note for column in self._columns for note in column.notes()]
        self.notes += _undeclared_notes(list(self.declared.values()))

    def read(self, fields: Sequence[Field]) -> Iterator[list[Any]]:
        return self._spool.read([field.index for field in fields])

    def distinct(self, field: Field) -> pa.Array:
        texts = DistinctTexts()
        for (cells,) in self.read([field]):
            texts.add(cells.dictionary)
        return texts.array()

    def names_of(self, field: Field, texts: pa.Array) -> pa.Array:
        """The category that each of a column's texts stands for. A missing one is ""."""
        names, _ = blank_missing(texts, self.declared[field.name].missing)
        return composed(names) if self._is_text else names

    def _cells(self, path: Any, options: ReadingOptions) -> Iterator[Batch]:
        fields = self._schema.fields
        # A sheet's numbers become text with this mark, and must be read with it.
        commas = any(getattr(field.format, "decimal", "") == "," for field in fields)
        mark = options.decimal or ("," if commas else ".")
        expected = [tidied(field.name) for field in fields]
        table = self.cell_table = open_cells(path, replace(options, decimal=mark), expected)
        has_header = len(table.unnamed) < len(table.names)
        names = table.names if has_header else self._by_position(len(table.names))
        self.notes += _header_notes(fields)
        places = self._match(names, mark if table.decimal_mark else None)
        for batch in table.batches(places):
            yield batch.columns, batch.lines
        self.notes += table.notes

    def _values(self, source: Any, options: ReadingOptions) -> Iterator[Batch]:
        layout = replace(options, numeric=(), missing=(), decimal=None, date_order=None)
        layout.refuse_text_options()
        if isinstance(source, str | os.PathLike):
            names, batches = typed.parquet_columns(Path(source))
        else:
            kept = {loosely(field.name) for field in self._schema.fields if field.kind != "dropped"}
            names, batches = typed.memory_columns(
                source, lambda name: loosely(name) in kept and name not in self._drop
            )
        for batch in batches(self._match(names, None)):
            yield batch, np.arange(self.rows, self.rows + len(batch[0])) + 1

    def _by_position(self, count: int) -> list[str]:
        names = [field.name for field in self._schema.fields]
        if count != len(names):
            raise TableError(
                f"The table has no header and {count} columns, but the schema has {len(names)} "
                "fields. Add a header, or give the schema a field for each column."
            )
        return names

    def _match(self, names: Sequence[str], sheet_mark: str | None) -> list[int]:
        """Set up the columns to seal, in the schema's order, and return their places in `names`."""
        fields = {field.name: field for field in self._schema.fields}
        # A field that no column spells exactly takes the one that is spelled nearly like it.
        lacking = sorted(fields.keys() - set(names))
        unmatched = {loosely(escape_formulas(name)): name for name in lacking}
        unmatched |= {loosely(name): name for name in lacking}
        exact = {*fields, *self._drop}
        names = [name if name in exact else unmatched.get(loosely(name), name) for name in names]
        typed.check_names(names)
        self.names = list(names)
        places = {name: place for place, name in enumerate(names)}
        if unknown := sorted(set(self._drop).difference(fields, places)):
            raise TableError(
                f"There is no column {format_names(unknown)}. It has {format_names(names)}."
            )
        wanted = [field for field in fields.values() if field.kind != "dropped"]
        absent = [field.name for field in wanted if field.name not in places]
        extra = [name for name in names if name not in fields and name not in self._drop]
        near = _near_match(absent, extra)
        if near and not (self._partial and self._schema.allows_extra):
            raise TableError(near)
        self.notes += [near] if near else []
        if absent and not self._partial:
            instead = f", but has {format_names(extra)}" if extra else ""
            raise TableError(
                f"The table lacks the schema's {format_names(absent)}{instead}. Spell the names "
                f"alike, or pass {format_flag('drop', absent[0])}."
            )
        if extra and not self._schema.allows_extra:
            raise TableError(
                f"The schema has no field for {format_names(extra)}. Add one, or pass "
                f"{format_flag('drop', extra[0])}."
            )
        if absent:
            self.notes.append(f"The table lacks the schema's {format_names(absent)}.")
        if extra:
            self.notes.append(f"Left out, as the schema has no such field: {format_names(extra)}.")
        self._columns = [
            DeclaredColumn(field, self._is_text, sheet_mark)
            for field in wanted
            if field.name in places
        ]
        if not self._columns:
            raise TableError("No column is left to seal. Check the schema's names, and any --drop.")
        return [places[column.field.name] for column in self._columns]


def loosely(name: str) -> str:
    return tidied(name).casefold()


def _near_match(absent: Sequence[str], extra: Sequence[str]) -> str:
    """A message on the first absent field that is spelled much like a column without a field."""

    def words(name: str) -> str:
        return " ".join(re.findall("[^\\W_]+", loosely(name))) or name

    columns = {words(name): name for name in extra}
    for name in absent[:_MAX_COMPARED]:
        own = words(name)
        longer = [other for other in columns if f"{other} ".startswith(f"{own} ")]
        if close := get_close_matches(own, columns, 1, 0.8) or longer:
            return (
                f"The table lacks the schema's {name!r}, but has {columns[close[0]]!r}. If they "
                "are one column, spell the names alike. Otherwise pass --drop for each."
            )
    return ""


def _field(index: int, field: DeclaredField) -> Field:
    if field.kind == "number":
        return Field(index, field.name, "number", field.dtype, field.shape, temporal=field.temporal)
    assert field.kind != "dropped"
    return Field(index, field.name, field.kind)


def _header_notes(fields: Sequence[DeclaredField]) -> Iterator[str]:
    """A tool that infers a schema from a file without a header takes its first row for one."""
    numbers = [field.name for field in fields if field.type in ("integer", "number")]
    if 2 * sum(bool(re.fullmatch(" *-?[0-9][0-9.,]*", name)) for name in numbers) > len(numbers):
        yield (
            "WARNING: the column names look like a row of data, and they are public. If the file "
            "has no header, give the schema's fields real names, and seal it again."
        )


def _undeclared_notes(fields: Sequence[DeclaredField]) -> Iterator[str]:
    if names := [f.name for f in fields if f.kind == "category" and f.categories is None]:
        yield (
            f"The schema lists no categories for {format_names(names)}, so they were taken from "
            "the cells. One row can then change the codes of others, which no epsilon covers. List "
            "them in the schema, or pass --id, --text or --drop."
        )
