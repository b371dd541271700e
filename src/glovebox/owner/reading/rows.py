"""From lines of text to columns of cells, each row with its line number."""

import csv
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from glovebox.errors import TableError
from glovebox.owner.reading.cells import PADDING, to_mask, trim
from glovebox.owner.reading.layout import TextLayout, format_field_count


@dataclass(frozen=True)
class CellBatch:
    """Trimmed cells, by column. `dropped` counts the rows that had nothing but dashes."""

    columns: list[pa.Array]
    lines: np.ndarray
    dropped: int


def read_batches(pieces: Iterator[list[str]], layout: TextLayout) -> Iterator[CellBatch]:
    """Split every line below the header. Raises TableError on a ragged row or a stray quote."""
    pending: deque[str] = deque()
    line = 1
    while True:
        if not pending:
            pending.extend(next(pieces, ()))
            if not pending:
                return
        if line <= layout.lines_before:
            pending.popleft()
            line += 1
            continue
        if columns := _split_with_pyarrow("".join(pending), len(pending), layout):
            lines = np.arange(line, line + len(pending))
            line += len(pending)
            pending.clear()
        else:
            columns, lines, line = _split_with_csv(pending, pieces, line, layout)
        yield _without_empty_rows([trim(column) for column in columns], lines)


def _split_with_pyarrow(text: str, lines: int, layout: TextLayout) -> list[pa.Array] | None:
    """Split with pyarrow, which is fast, if each line is one whole row with well-formed quotes.

    On other text pyarrow lets an unclosed quote swallow rows, and cannot give line numbers.
    """
    separator = f"\\x{ord(layout.separator):02x}"
    field = f'(?:"(?:[^"\\n]|"")*"|[^"{separator}\\n]*)'
    well_quoted = f"^{field}(?:[{separator}\\n]{field})*$"
    if layout.separator == " " or (
        '"' in text and not pc.match_substring_regex(text, well_quoted).as_py()
    ):
        return None
    names, data = [str(index) for index in range(len(layout.names))], text.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.separator),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return [column.combine_chunks() for column in table.columns] if len(table) == lines else None


def _split_with_csv(
    pending: deque[str], pieces: Iterator[list[str]], first_line: int, layout: TextLayout
) -> tuple[list[pa.Array], np.ndarray, int]:
    """Split the pending lines, and any more that their last row spans.

    Returns the columns, each row's line number, and the number of the next line.
    """

    def next_lines() -> Iterator[str]:
        while True:
            if not pending:
                pending.extend(next(pieces, ()))
                if not pending:
                    return
            text = pending.popleft()
            yield text.strip(" \n") + "\n" if layout.separator == " " else text

    width, count = len(layout.names), len(pending)
    reader = csv.reader(
        next_lines(), delimiter=layout.separator, skipinitialspace=True, strict=True
    )
    rows, lines = [], []
    while reader.line_num < count:
        line = first_line + reader.line_num
        try:
            row = next(reader)
        except csv.Error:
            raise TableError(
                f"Line {line} has a quote that does not close at the end of its field, or a field "
                f"of over {csv.field_size_limit():,} characters. Write a quote inside a quoted "
                'field as "", or check --separator.'
            ) from None
        if len(row) == width:
            rows.append(row)
            lines.append(line)
        elif any(cell.strip(PADDING) for cell in row):
            raise TableError(
                f"Line {line} has {format_field_count(row)}, but the table has {width}. "
                "Correct or delete that line, putting quotes around any field that contains "
                f"{layout.separator!r}, or pass --separator."
            )
    columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(width)]
    return columns, np.array(lines, np.int64), first_line + reader.line_num


def _without_empty_rows(columns: list[pa.Array], lines: np.ndarray) -> CellBatch:
    # In a single column, an empty cell on a line that is not blank is a missing value.
    empty = np.full(len(lines), len(columns) > 1)
    for column in columns:
        if not empty.any():
            return CellBatch(columns, lines, 0)
        empty &= to_mask(pc.equal(pc.utf8_trim(column, "-"), ""))
    return CellBatch([column.filter(~empty) for column in columns], lines[~empty], int(empty.sum()))
