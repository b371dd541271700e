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
from glovebox.owner.reading.cells import PADDING, mask, trim
from glovebox.owner.reading.layout import Layout, fields


@dataclass(frozen=True)
class Batch:
    """Trimmed cells, by column. `dropped` counts the rows that had nothing but dashes."""

    columns: list[pa.Array]
    lines: np.ndarray
    dropped: int


def read_batches(pieces: Iterator[list[str]], layout: Layout) -> Iterator[Batch]:
    """Split every line below the header. Raises TableError on a ragged row or a stray quote."""
    waiting: deque[str] = deque()
    line = 1
    while True:
        if not waiting:
            waiting.extend(next(pieces, ()))
            if not waiting:
                return
        if line <= layout.lines_before:
            waiting.popleft()
            line += 1
            continue
        if columns := _split_simple("".join(waiting), len(waiting), layout):
            lines = np.arange(line, line + len(waiting))
            line += len(waiting)
            waiting.clear()
        else:
            columns, lines, line = _split_any(waiting, pieces, line, layout)
        yield _without_empty_rows([trim(column) for column in columns], lines)


def _split_simple(text: str, lines: int, layout: Layout) -> list[pa.Array] | None:
    """Split with pyarrow, which is fast, if each line is one whole row with tidy quotes.

    On other text pyarrow lets an unclosed quote swallow rows, and cannot give line numbers.
    """
    mark = f"\\x{ord(layout.separator):02x}"
    field = f'(?:"(?:[^"\\n]|"")*"|[^"{mark}\\n]*)'
    tidy = f"^{field}(?:[{mark}\\n]{field})*$"
    if layout.separator == " " or (
        '"' in text and not pc.match_substring_regex(text, tidy).as_py()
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


def _split_any(
    waiting: deque[str], pieces: Iterator[list[str]], first_line: int, layout: Layout
) -> tuple[list[pa.Array], np.ndarray, int]:
    """Split the waiting lines, and any more that their last row takes. Also give the next line."""

    def supply() -> Iterator[str]:
        while True:
            if not waiting:
                waiting.extend(next(pieces, ()))
                if not waiting:
                    return
            text = waiting.popleft()
            yield text.strip(" \n") + "\n" if layout.separator == " " else text

    width, count = len(layout.names), len(waiting)
    reader = csv.reader(supply(), delimiter=layout.separator, skipinitialspace=True, strict=True)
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
                f"Line {line} has {fields(row)}, but the table has {width}. Correct or delete "
                f"that line, putting quotes around any field that contains {layout.separator!r}, "
                "or pass --separator."
            )
    columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(width)]
    return columns, np.array(lines, np.int64), first_line + reader.line_num


def _without_empty_rows(columns: list[pa.Array], lines: np.ndarray) -> Batch:
    # In a single column, an empty cell on a line that is not blank is a missing value.
    empty = np.full(len(lines), len(columns) > 1)
    for column in columns:
        if not empty.any():
            return Batch(columns, lines, 0)
        empty &= mask(pc.equal(pc.utf8_trim(column, "-"), ""))
    return Batch([column.filter(~empty) for column in columns], lines[~empty], int(empty.sum()))
