"""Tables in delimited text: one pass infers the types, and later ones convert the cells."""

import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner import progress
from glovebox.owner.reading import dates
from glovebox.owner.reading.cells import (
    MISSING_NUMBER,
    PADDING,
    canonical_categories,
    is_in,
    normalize_numbers,
    to_mask,
)
from glovebox.owner.reading.layout import find_layout
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.rows import CellBatch, read_batches
from glovebox.owner.reading.source import Field, format_names
from glovebox.owner.reading.type_inference import ColumnFormat, ColumnProfile, cell_error
from glovebox.sealed.header import Column

_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt|totale|totaal|\u5408\u8ba1):?")


class TextSource:
    """CSV-like text, of which only a few megabytes are in memory at a time.

    Each call of `lines` starts a pass over it. `mark` is the decimal mark to assume in a column
    that does not prove its own; without it, the other columns decide.
    """

    def __init__(
        self,
        lines: Callable[[], Generator[list[str], None, None]],
        options: ReadingOptions,
        like: Mapping[str, Column],
        mark: str | None = None,
    ) -> None:
        self._lines, self._decimal_mark = lines, mark
        self._extra_missing = [text.strip(PADDING) for text in options.missing]
        self._missing = [*MISSING_NUMBER, *self._extra_missing]
        with closing(lines()) as pieces:
            self._layout = find_layout(_first_lines(pieces, options.skip_rows or 0), options)
        self.notes = list(self._layout.notes)
        self.rows = 0

        given = self._layout.names
        names = [name or _generated_name(index, given) for index, name in enumerate(given)]
        kinds = options.kinds(names, like)
        profiles = self._profile_columns(names)
        # A separator at the end of every line makes a last column with no name and no values.
        while len(profiles) > 1 and profiles[-1].is_blank and not given[len(profiles) - 1]:
            if profiles[-1].name in kinds:
                break
            profiles.pop()
        self._formats = self._infer_formats(profiles, kinds, options)
        self.fields = []
        for index, column_format in enumerate(self._formats):
            name, unnamed = names[index], not given[index]
            if column_format.holds == "text":
                self.fields.append(Field(index, name, "category", unnamed=unnamed))
            else:
                self.fields.append(
                    Field(index, name, "number", column_format.dtype, unnamed=unnamed)
                )
            if column_format.note:
                self.notes.append(f"Column {name!r} {column_format.note}.")

    def read(self, fields: Sequence[Field]) -> Iterator[list[Any]]:
        for batch in self._batches():
            if len(batch.lines):
                yield [self._convert(batch, field) for field in fields]

    def category_names_of(self, texts: set[str], known: tuple[str, ...] | None) -> dict[str, str]:
        return canonical_categories(texts, self._extra_missing, known)

    def _batches(self) -> Iterator[CellBatch]:
        with closing(self._lines()) as pieces:
            yield from read_batches(pieces, self._layout)

    def _profile_columns(self, names: Sequence[str]) -> list[ColumnProfile]:
        profiles = [ColumnProfile(name, self._missing) for name in names]
        dropped, last = 0, None
        for batch in self._batches():
            dropped += batch.dropped
            if len(batch.lines):
                self._refuse_repeated_header(batch)
                self.rows, last = self.rows + len(batch.lines), batch
                for profile, cells in zip(profiles, batch.columns, strict=True):
                    profile.add(cells, batch.lines)
                progress.report("Checking the cells", self.rows)
        if last is None:
            raise TableError("There are no rows below the header. Check that the export finished.")
        _refuse_totals(last)
        if dropped:
            self.notes.append(f"Skipped rows that have only empty cells or dashes: {dropped:,}.")
        if len(names) == 1 and last.lines[-1] > self._layout.lines_before + self.rows:
            self.notes.append('Blank lines are not rows. Write a missing value as "" or NA.')
        return profiles

    def _refuse_repeated_header(self, batch: CellBatch) -> None:
        names = self._layout.names
        # A few numbers, or one word, can match a row of data by chance.
        same = np.full(len(batch.lines), len(names) > 1 and any(map(str.isalpha, "".join(names))))
        for name, cells in zip(names, batch.columns, strict=True):
            if not same.any():
                return
            same &= to_mask(pc.equal(cells, name))
        if same.any():
            raise TableError(
                f"Line {batch.lines[same.argmax()]} repeats the header, as when files are joined. "
                "Delete that line, or pass --no-header if both are data."
            )

    def _infer_formats(
        self, profiles: Sequence[ColumnProfile], kinds: Mapping[str, str], options: ReadingOptions
    ) -> list[ColumnFormat]:
        marks = {
            mark
            for profile in profiles
            if kinds.get(profile.name) != "category"
            for mark in profile.decimal_marks()
        }
        if self._decimal_mark:
            marks = {self._decimal_mark}
        elif not marks and self._layout.separator == ";":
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

    def _convert(self, batch: CellBatch, field: Field) -> Any:
        cells, column_format = batch.columns[field.index], self._formats[field.index]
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
            line = batch.lines[present][bad.argmax()]
            remedy = "Correct it, pass --missing TEXT if its text means no value"
            raise cell_error(line, field.name, problem, remedy)
        if present.all():
            return values.astype(column_format.dtype, copy=False)
        with_missing = np.full(len(present), np.nan)
        with_missing[present] = values
        return with_missing


def _first_lines(pieces: Iterator[list[str]], skipped: int) -> list[str]:
    lines: list[str] = []
    while len(lines) < skipped + 50 and (piece := next(pieces, None)):
        lines += piece
    return lines


def _generated_name(index: int, taken: Sequence[str]) -> str:
    name = f"column_{index + 1}"
    while name in taken:
        name += "_"
    return name


def _refuse_totals(batch: CellBatch) -> None:
    """Refuse a last row that calls itself a total, unless the rows before it do so too."""
    for cells in batch.columns:
        label = cells[-1].as_py()
        if _TOTAL.fullmatch(label) and pc.sum(pc.equal(cells, label)).as_py() == 1:
            raise TableError(
                f"Line {batch.lines[-1]}, the last, is labelled as a total. Delete it or, if it "
                "is a row of data, move it up."
            )
