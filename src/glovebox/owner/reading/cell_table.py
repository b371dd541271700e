"""A text file or a sheet as columns of trimmed cells, with the checks that concern whole rows."""

import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.reading import limits
from glovebox.owner.reading.cells import MISSING_NUMBER, to_mask
from glovebox.owner.reading.declared_layout import declared_layout
from glovebox.owner.reading.footer import check_footer
from glovebox.owner.reading.header import generated_name
from glovebox.owner.reading.layout import find_layout
from glovebox.owner.reading.lines import (
    Pieces,
    TextFile,
    count_lines,
    pieces_of_rows,
    without_first_lines,
    without_last_lines,
)
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.rows import CellBatch, RowBlock, read_blocks, split_blocks
from glovebox.owner.reading.stray_quotes import StrayQuotes

# The layout is judged from the first pieces, which have at least this many lines and bytes.
_SAMPLE_LINES = 50
_SAMPLE_BYTES = 1 << 19


class CellTable:
    """Rows of text, of which only a few megabytes are in memory at a time.

    `names` has a generated name for each column whose index is in `unnamed`. `decimal_mark` is set
    if the source fixes the mark. `rows`, `blank_columns` and `notes` are complete once `batches`
    has run to its end. `blank_columns` are the last columns that have neither names nor values, as
    a separator at the end of every line makes. With `expected`, those are left out of `names`.
    """

    def __init__(
        self,
        pieces: Callable[[], Pieces],
        options: ReadingOptions,
        expected: Sequence[str] | None = None,
        decimal_mark: str | None = None,
        count_times: Callable[[int, Literal["time", "duration"], range], int] | None = None,
    ) -> None:
        self._count_times = count_times
        self._pieces, self._options, self.decimal_mark = pieces, options, decimal_mark
        text = self._first_text()
        if expected is None:
            self._layout = find_layout(text, options)
        else:
            self._layout = declared_layout(text, options, expected)
        given = self._layout.names
        limits.check_columns(len(given))
        taken = set(given)
        self.names = [name or generated_name(index, taken) for index, name in enumerate(given)]
        if expected is not None:
            self._leave_out_blank_columns(expected)
        self.unnamed = {index for index in range(len(self.names)) if not given[index]}
        self.separator = self._layout.dialect.separator
        self.notes = list(self._layout.notes)
        self.rows = 0
        self.blank_columns: set[int] = set()
        self._last_line = self._layout.lines_before
        self._footer_notes: list[str] = []

    def batches(self, indices: Sequence[int]) -> Iterator[CellBatch]:
        """One pass over the rows. Each batch has a row or more, and the columns in this order.

        Raises TableError, perhaps after the last batch, if the lines do not make one table.
        """
        layout, width = self._layout, len(self._layout.names)
        with closing(self._lines_after(layout.lines_before)) as pieces:
            blocks = read_blocks(pieces, layout.lines_before + 1, layout.dialect, width)
            checked = (block for block, _ in blocks) if self.rows else self._check_blocks(blocks)
            with closing(split_blocks(checked, layout.dialect, width)) as batches:
                for batch in batches if self.rows else self._check_batches(batches):
                    if len(batch.lines):
                        yield CellBatch([batch.columns[index] for index in indices], batch.lines, 0)

    def stored_as(self, index: int, values: int) -> Literal["time", "duration"] | None:
        """What a sheet's column of this many numbers holds, if all are seconds of one kind."""
        lines = range(self._layout.lines_before + 1, self._last_line + 1)
        for kind in "time", "duration":
            if self._count_times and 0 < values <= self._count_times(index, kind, lines):
                return kind
        return None

    def _lines_after(self, count: int) -> Pieces:
        with closing(self._pieces()) as pieces:
            below = without_first_lines(pieces, count)
            yield from without_last_lines(below, self._options.skip_footer or 0)

    def _first_text(self) -> bytes:
        text = b""
        with closing(self._lines_after(self._options.skip_rows or 0)) as pieces:
            for piece in pieces:
                text += piece
                enough = len(text) >= _SAMPLE_BYTES and count_lines(text) >= _SAMPLE_LINES
                if enough or len(text) > 2 * limits.MAX_LINE_BYTES:
                    break
        return text

    def _leave_out_blank_columns(self, expected: Sequence[str]) -> None:
        wanted = {*expected, *self._options.drop}
        while len(self.names) > len(expected) and self.names[-1] not in wanted:
            last = len(self.names) - 1
            cells = (cell for row in self._layout.sample for cell in row.cells[last : last + 1])
            if self._layout.names[last] or any(cells):
                return
            self.names.pop()

    def _check_blocks(self, blocks: Iterator[tuple[RowBlock, bool]]) -> Iterator[RowBlock]:
        layout, options, width = self._layout, self._options, len(self._layout.names)
        missing = {*MISSING_NUMBER, *options.missing}
        strays = StrayQuotes(self.separator, width, layout.sample, missing)
        for block, is_last in blocks:
            if options.quoting is None:
                strays.add(block)
            if is_last:
                strays.check()
                self._footer_notes = check_footer(block, layout.dialect, width, options.skip_footer)
            self._last_line = int(block.lines[-1]) - 1
            yield block

    def _check_batches(self, batches: Iterator[CellBatch]) -> Iterator[CellBatch]:
        """The first whole pass, which also counts the rows."""
        given = self._layout.names
        # The last columns that have no name, and no value so far, start here.
        blank = max((index for index, name in enumerate(given) if name), default=0) + 1
        rows = dropped = last_line = 0
        for batch in batches:
            dropped += batch.dropped
            if not len(batch.lines):
                continue
            self._refuse_repeated_header(batch)
            blank = self._first_blank_column(batch, blank)
            rows, last_line = rows + len(batch.lines), batch.lines[-1]
            yield batch
        if not rows:
            also = ", and --skip-footer" if self._options.skip_footer else ""
            raise TableError(
                f"There are no rows below the header. Check that the export finished{also}."
            )
        self.rows, self.blank_columns = rows, set(range(blank, len(self.names)))
        self.notes += self._footer_notes
        if self._options.skip_footer:
            self.notes.append(f"Skipped the footer below line {self._last_line}.")
        if dropped:
            self.notes.append(f"Skipped rows that have only empty cells or dashes: {dropped:,}.")
        if len(given) == 1 and last_line > self._layout.lines_before + rows:
            self.notes.append('Blank lines are not rows. Write a missing value as "" or NA.')

    def _first_blank_column(self, batch: CellBatch, start: int) -> int:
        for index in range(len(batch.columns) - 1, start - 1, -1):
            filled = to_mask(pc.not_equal(batch.columns[index], ""))
            if filled.any() and index >= len(self.names):
                raise TableError(
                    f"Line {batch.lines[filled.argmax()]} has a value in column {index + 1}, which "
                    "has no name and is not in the schema. Correct the line."
                )
            if filled.any():
                return index + 1
        return start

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


def holds_cells(source: Any) -> bool:
    """Whether `source` is for `open_cells`, rather than a table with types of its own."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source)
    if path.exists() and not path.is_file():
        raise TableError("This is not a regular file. Give the path of one saved table.")
    # A text file may start with these letters, but it has no control character after them.
    return _first_bytes(path, 5) not in (b"PAR1", b"PAR1\x15", b"PAR1\0")


def open_cells(
    source: str | os.PathLike[str], options: ReadingOptions, expected: Sequence[str] | None = None
) -> CellTable:
    """Find the table in a text file or a workbook. `expected` has a schema's column names."""
    path = Path(source)
    if _is_workbook(path):
        # Importing openpyxl takes longer than sealing a small table.
        from glovebox.owner.reading.workbook import workbook_lines

        sheet, options, mark = workbook_lines(path, options)
        return CellTable(
            lambda: pieces_of_rows(sheet.pieces()), options, expected, mark, sheet.count_times
        )
    if options.sheet is not None:
        raise TableError("--sheet is for xlsx workbooks, and this is none. Leave the option out.")
    return CellTable(TextFile(path, options.encoding).pieces, options, expected)


def _first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as stream:
        return stream.read(count)


def _is_workbook(path: Path) -> bool:
    if _first_bytes(path, 4) != b"PK\x03\x04":
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False
