"""A text file or a sheet as columns of trimmed cells, with the checks that concern whole rows."""

import os
import re
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.reading.cells import to_mask
from glovebox.owner.reading.layout import find_layout
from glovebox.owner.reading.lines import TextFile
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.rows import CellBatch, read_batches

_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|sum|summe|gesamt|totale|totaal|\u5408\u8ba1):?")


class CellTable:
    """Rows of text, of which only a few megabytes are in memory at a time.

    `names` has a generated name for each column whose index is in `unnamed`. `decimal_mark` is set
    if the source fixes the mark. `rows`, `blank_columns` and `notes` are complete once `batches`
    has run to its end. `blank_columns` are the last columns that have neither names nor values, as
    a separator at the end of every line makes. With `expected`, those are left out of `names`.
    """

    def __init__(
        self,
        lines: Callable[[], Generator[list[str], None, None]],
        options: ReadingOptions,
        expected: Sequence[str] | None = None,
        decimal_mark: str | None = None,
    ) -> None:
        self._lines, self.decimal_mark = lines, decimal_mark
        with closing(lines()) as pieces:
            self._layout = find_layout(_first_lines(pieces, options.skip_rows or 0), options)
        given = self._layout.names
        taken = set(given)
        self.names = [name or _generated_name(index, taken) for index, name in enumerate(given)]
        self.unnamed = {index for index, name in enumerate(given) if not name}
        self.separator = self._layout.separator
        self.notes = list(self._layout.notes)
        self.rows = 0
        self.blank_columns: set[int] = set()

    def batches(self, indices: Sequence[int]) -> Iterator[CellBatch]:
        """One pass over the rows. Each batch has a row or more, and the columns in this order.

        Raises TableError, perhaps after the last batch, if the lines do not make one table.
        """
        first_pass = not self.rows
        blank = set(self.unnamed)
        rows, dropped, last = 0, 0, None
        with closing(self._lines()) as pieces:
            for batch in read_batches(pieces, self._layout):
                dropped += batch.dropped
                if not len(batch.lines):
                    continue
                if first_pass:
                    self._refuse_repeated_header(batch)
                    blank = {i for i in blank if not any(batch.columns[i].unique().tolist())}
                rows, last = rows + len(batch.lines), batch
                yield CellBatch([batch.columns[index] for index in indices], batch.lines, 0)
        if not first_pass:
            return
        if last is None:
            raise TableError("There are no rows below the header. Check that the export finished.")
        _refuse_totals(last)
        self.rows = rows
        for index in range(len(self.names) - 1, 0, -1):
            if index not in blank:
                break
            self.blank_columns.add(index)
        if dropped:
            self.notes.append(f"Skipped rows that have only empty cells or dashes: {dropped:,}.")
        if len(self.names) == 1 and last.lines[-1] > self._layout.lines_before + rows:
            self.notes.append('Blank lines are not rows. Write a missing value as "" or NA.')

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

        lines, options, mark = workbook_lines(path, options)
        return CellTable(lines, options, expected, mark)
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


def _first_lines(pieces: Iterator[list[str]], skipped: int) -> list[str]:
    lines: list[str] = []
    while len(lines) < skipped + 50 and (piece := next(pieces, None)):
        lines += piece
    return lines


def _generated_name(index: int, taken: set[str]) -> str:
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
