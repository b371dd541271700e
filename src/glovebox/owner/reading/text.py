"""Tables in delimited text: one pass decides the types, and later ones convert the cells."""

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
    among,
    category_spellings,
    mask,
    plain_numbers,
)
from glovebox.owner.reading.layout import find_layout
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.rows import Batch, read_batches
from glovebox.owner.reading.source import Field, listing
from glovebox.owner.reading.type_inference import Reading, Survey, cell_error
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
        self._lines, self._mark = lines, mark
        self._extra_missing = [text.strip(PADDING) for text in options.missing]
        self._missing = [*MISSING_NUMBER, *self._extra_missing]
        with closing(lines()) as pieces:
            self._layout = find_layout(_first_lines(pieces, options.skip_rows or 0), options)
        self.notes = list(self._layout.notes)
        self.rows = 0

        given = self._layout.names
        names = [name or _made_up_name(index, given) for index, name in enumerate(given)]
        kinds = options.kinds(names, like)
        surveys = self._survey(names)
        # A separator at the end of every line makes a last column with no name and no values.
        while len(surveys) > 1 and surveys[-1].is_blank and not given[len(surveys) - 1]:
            if surveys[-1].name in kinds:
                break
            surveys.pop()
        self._readings = self._decide(surveys, kinds, options)
        self.fields = []
        for index, reading in enumerate(self._readings):
            name, unnamed = names[index], not given[index]
            if reading.holds == "text":
                self.fields.append(Field(index, name, "category", unnamed=unnamed))
            else:
                self.fields.append(Field(index, name, "number", reading.dtype, unnamed=unnamed))
            if reading.note:
                self.notes.append(f"Column {name!r} {reading.note}.")

    def read(self, fields: Sequence[Field]) -> Iterator[list[Any]]:
        for batch in self._batches():
            if len(batch.lines):
                yield [self._convert(batch, field) for field in fields]

    def spellings(self, texts: set[str], known: tuple[str, ...] | None) -> dict[str, str]:
        return category_spellings(texts, self._extra_missing, known)

    def _batches(self) -> Iterator[Batch]:
        with closing(self._lines()) as pieces:
            yield from read_batches(pieces, self._layout)

    def _survey(self, names: Sequence[str]) -> list[Survey]:
        surveys = [Survey(name, self._missing) for name in names]
        dropped, last = 0, None
        for batch in self._batches():
            dropped += batch.dropped
            if len(batch.lines):
                self._refuse_repeated_header(batch)
                self.rows, last = self.rows + len(batch.lines), batch
                for survey, cells in zip(surveys, batch.columns, strict=True):
                    survey.add(cells, batch.lines)
                progress.report("Checking the cells", self.rows)
        if last is None:
            raise TableError("There are no rows below the header. Check that the export finished.")
        _refuse_totals(last)
        if dropped:
            self.notes.append(f"Skipped rows that have only empty cells or dashes: {dropped:,}.")
        if len(names) == 1 and last.lines[-1] > self._layout.lines_before + self.rows:
            self.notes.append('Blank lines are not rows. Write a missing value as "" or NA.')
        return surveys

    def _refuse_repeated_header(self, batch: Batch) -> None:
        names = self._layout.names
        # A few numbers, or one word, can match a row of data by chance.
        same = np.full(len(batch.lines), len(names) > 1 and any(map(str.isalpha, "".join(names))))
        for name, cells in zip(names, batch.columns, strict=True):
            if not same.any():
                return
            same &= mask(pc.equal(cells, name))
        if same.any():
            raise TableError(
                f"Line {batch.lines[same.argmax()]} repeats the header, as when files are joined. "
                "Delete that line, or pass --no-header if both are data."
            )

    def _decide(
        self, surveys: Sequence[Survey], kinds: Mapping[str, str], options: ReadingOptions
    ) -> list[Reading]:
        marks = {
            mark
            for survey in surveys
            if kinds.get(survey.name) != "category"
            for mark in survey.decimal_marks()
        }
        if self._mark:
            marks = {self._mark}
        elif not marks and self._layout.separator == ";":
            marks = {".", ","}  # semicolons are the custom where 1.234 is over a thousand
        readings, errors = [], {}
        for survey in surveys:
            try:
                readings.append(survey.decide(kinds.get(survey.name), options, marks))
            except TableError as error:
                errors[survey.name] = error
        if errors:
            first, *others = errors
            also = f" Also unclear: {listing(others)}." if others else ""
            raise TableError(f"{errors[first]}{also}")
        return readings

    def _convert(self, batch: Batch, field: Field) -> Any:
        cells, reading = batch.columns[field.index], self._readings[field.index]
        if reading.holds == "text":
            return cells
        present = ~among(cells, self._missing)
        cells = cells.filter(present)
        if reading.holds == "booleans":
            values = mask(pc.equal(pc.utf8_lower(cells), "true"))
            bad, problem = np.zeros(len(values), bool), ""
        elif reading.holds == "dates":
            encoded = cells.dictionary_encode()
            seconds = [dates.seconds(t, reading.date_order) for t in encoded.dictionary.tolist()]
            values = np.array(seconds)[encoded.indices.to_numpy()]
            bad, problem = np.isnan(values), "is not a date of the calendar"
        else:
            values = plain_numbers(cells, reading.decimal).cast(reading.dtype).to_numpy()
            bad, problem = np.isinf(values), "is too large for float64"
            if bad.any():
                bad &= ~mask(pc.match_substring(cells, "inf", ignore_case=True))
        if bad.any():
            line = batch.lines[present][bad.argmax()]
            remedy = "Correct it, pass --missing TEXT if its text means no value"
            raise cell_error(line, field.name, problem, remedy)
        if present.all():
            return values.astype(reading.dtype, copy=False)
        with_gaps = np.full(len(present), np.nan)
        with_gaps[present] = values
        return with_gaps


def _first_lines(pieces: Iterator[list[str]], skipped: int) -> list[str]:
    lines: list[str] = []
    while len(lines) < skipped + 50 and (piece := next(pieces, None)):
        lines += piece
    return lines


def _made_up_name(index: int, taken: Sequence[str]) -> str:
    name = f"column_{index + 1}"
    while name in taken:
        name += "_"
    return name


def _refuse_totals(batch: Batch) -> None:
    """Refuse a last row that calls itself a total, unless the rows before it do so too."""
    for cells in batch.columns:
        label = cells[-1].as_py()
        if _TOTAL.fullmatch(label) and pc.sum(pc.equal(cells, label)).as_py() == 1:
            raise TableError(
                f"Line {batch.lines[-1]}, the last, is labelled as a total. Delete it or, if it "
                "is a row of data, move it up."
            )
