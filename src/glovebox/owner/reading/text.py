"""Tables in delimited text: one pass infers the types, and later ones convert the cells."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner import progress
from glovebox.owner.reading import dates
from glovebox.owner.reading.cell_table import CellTable
from glovebox.owner.reading.cells import (
    MISSING_NUMBER,
    PADDING,
    canonical_categories,
    is_in,
    normalize_numbers,
    to_mask,
)
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import Field, format_names
from glovebox.owner.reading.type_inference import ColumnFormat, ColumnProfile, cell_error
from glovebox.sealed.header import Column


class TextSource:
    """A table of text cells, with the types that they show."""

    def __init__(
        self, table: CellTable, options: ReadingOptions, like: Mapping[str, Column]
    ) -> None:
        self._table = table
        self._extra_missing = [text.strip(PADDING) for text in options.missing]
        self._missing = [*MISSING_NUMBER, *self._extra_missing]
        names = table.names
        kinds = options.kinds(names, like)
        profiles = self._profile_columns(names)
        self.rows, self.notes = table.rows, list(table.notes)
        while len(profiles) - 1 in table.blank_columns and profiles[-1].name not in kinds:
            profiles.pop()
        self._formats = self._infer_formats(profiles, kinds, options)
        self.fields = []
        for index, column_format in enumerate(self._formats):
            name, unnamed = names[index], index in table.unnamed
            if column_format.holds == "text":
                self.fields.append(Field(index, name, "category", unnamed=unnamed))
            else:
                self.fields.append(
                    Field(index, name, "number", column_format.dtype, unnamed=unnamed)
                )
            if column_format.note:
                self.notes.append(f"Column {name!r} {column_format.note}.")

    def read(self, fields: Sequence[Field]) -> Iterator[list[Any]]:
        for batch in self._table.batches([field.index for field in fields]):
            yield [
                self._convert(cells, batch.lines, field)
                for cells, field in zip(batch.columns, fields, strict=True)
            ]

    def category_names_of(self, texts: set[str], known: tuple[str, ...] | None) -> dict[str, str]:
        return canonical_categories(texts, self._extra_missing, known)

    def _profile_columns(self, names: Sequence[str]) -> list[ColumnProfile]:
        profiles = [ColumnProfile(name, self._missing) for name in names]
        rows = 0
        for batch in self._table.batches(range(len(names))):
            for profile, cells in zip(profiles, batch.columns, strict=True):
                profile.add(cells, batch.lines)
            rows += len(batch.lines)
            progress.report("Checking the cells", rows)
        return profiles

    def _infer_formats(
        self, profiles: Sequence[ColumnProfile], kinds: Mapping[str, str], options: ReadingOptions
    ) -> list[ColumnFormat]:
        marks = {
            mark
            for profile in profiles
            if kinds.get(profile.name) != "category"
            for mark in profile.decimal_marks()
        }
        if self._table.decimal_mark:
            marks = {self._table.decimal_mark}
        elif not marks and self._table.separator == ";":
            marks = {".", ","}  # Locales that use semicolons often write 1234 as 1.234.
        formats, errors = [], {}
        for profile in profiles:
            try:
                formats.append(profile.infer(kinds.get(profile.name), options, marks))
            except TableError as error:
                errors[profile.name] = error
        if errors:
            first, *others = errors
            also = f" Also unclear: {format_names(others)}." if others else ""
            raise TableError(f"{errors[first]}{also}")
        return formats

    def _convert(self, cells: pa.Array, lines: np.ndarray, field: Field) -> Any:
        column_format = self._formats[field.index]
        if column_format.holds == "text":
            return cells
        present = ~is_in(cells, self._missing)
        cells = cells.filter(present)
        if column_format.holds == "booleans":
            values = to_mask(pc.equal(pc.utf8_lower(cells), "true"))
            bad, problem = np.zeros(len(values), bool), ""
        elif column_format.holds == "dates":
            encoded = cells.dictionary_encode()
            seconds = [
                dates.seconds(t, column_format.date_order) for t in encoded.dictionary.tolist()
            ]
            values = np.array(seconds)[encoded.indices.to_numpy()]
            bad, problem = np.isnan(values), "is not a date of the calendar"
        else:
            numbers = normalize_numbers(cells, column_format.decimal)
            values = numbers.cast(column_format.dtype).to_numpy()
            bad, problem = np.isinf(values), "is too large for float64"
            if bad.any():
                bad &= ~to_mask(pc.match_substring(cells, "inf", ignore_case=True))
        if bad.any():
            line = lines[present][bad.argmax()]
            remedy = "Correct it, pass --missing TEXT if its text means no value"
            raise cell_error(line, field.name, problem, remedy)
        if present.all():
            return values.astype(column_format.dtype, copy=False)
        with_missing = np.full(len(present), np.nan)
        with_missing[present] = values
        return with_missing
