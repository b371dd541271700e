"""Where the table is in a text file: its separator, its first line and its header."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from glovebox.errors import TableError
from glovebox.owner.reading.cells import MISSING_NUMBER, PADDING, CellType, classify_cells
from glovebox.owner.reading.options import ReadingOptions

_SAMPLE_ROWS = 500
_MAX_TITLE_ROWS = 30
# A first row of text is a header only if a row of data would be this unlikely to look like it.
_MAX_DATA_PROBABILITY = 1e-3


@dataclass(frozen=True)
class TextLayout:
    """`names` has "" for a column without one. Rows start after the first `lines_before` lines."""

    separator: str
    names: tuple[str, ...]
    lines_before: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Row:
    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def find_layout(lines: list[str], options: ReadingOptions) -> TextLayout:
    """Work out the layout from the file's first lines, or raise TableError."""
    skipped, separator = options.skip_rows or 0, options.separator
    if hint := re.fullmatch(r'"?sep=([,;|\t])"?[,;\s]*', "".join(lines[skipped : skipped + 1])):
        skipped, separator = skipped + 1, separator or hint[1]
    separator = separator or _separator(lines, skipped)
    rows = _sample(lines, skipped, separator)
    if not rows:
        raise TableError("There are no rows. Check that the export finished, and any --skip-rows.")
    width = _modal_width(rows)
    missing = {*MISSING_NUMBER, *options.missing}
    notes = []
    if options.skip_rows is None and (titles := _title_rows(rows, width, missing, options.header)):
        notes.append(f"Skipped the title above line {rows[titles].line}.")
        rows = rows[titles:]

    first = rows[0]
    if not _fits_as_header(first, rows[1:], width):
        raise TableError(
            f"Line {first.line} has {format_field_count(first.cells)}, but most lines have "
            f"{width}. If the table starts further down, pass --skip-rows with the number of lines "
            "above it; otherwise correct the line, or pass --separator."
        )
    header = _is_header(rows, width, missing) if options.header is None else options.header
    if header is None and len(rows) == 1:
        raise TableError(
            f"Line {first.line} is the only row. Check that the export finished, or pass "
            "--no-header if that line is data."
        )
    if header is None:
        raise TableError(
            f"Line {first.line} could be column names or a row of data, and column names are "
            "public. Pass --header if it has the names, --no-header if it is data, or --skip-rows "
            "with the number of lines above the table."
        )
    if header:
        return TextLayout(separator, _names(first, width), first.last_line, tuple(notes))
    if options.header is None:
        notes.append(f"Line {first.line} is data, so the columns are named by their position.")
    return TextLayout(separator, ("",) * width, first.line - 1, tuple(notes))


def format_field_count(cells: Sequence[str]) -> str:
    """How many cells there are, for a message."""
    return "1 field" if len(cells) == 1 else f"{len(cells)} fields"


def _sample(lines: list[str], skipped: int, separator: str) -> list[_Row]:
    """The first rows that are not blank, read leniently: the full pass reports any fault."""
    source = (line.strip(" \n") + "\n" if separator == " " else line for line in lines[skipped:])
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
    rows, line = [], skipped + 1
    try:
        for record in islice(reader, _SAMPLE_ROWS):
            cells = [cell.strip(PADDING) for cell in record]
            if any(cells):
                rows.append(_Row(line, skipped + reader.line_num, cells))
            line = skipped + reader.line_num + 1
    except csv.Error:
        pass
    return rows


def _modal_width(rows: Sequence[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _separator(lines: list[str], skipped: int) -> str:
    """The separator under which the largest fraction of rows has the same number of fields."""
    samples = {separator: _sample(lines, skipped, separator) for separator in "\t;|,"}
    agreement = {}
    for separator, rows in samples.items():
        if rows and (width := _modal_width(rows)) > 1:
            agreement[separator] = sum(len(row.cells) == width for row in rows) / len(rows)
    if not agreement:
        return " " if _is_spaced_numbers(_sample(lines, skipped, " ")) else ","
    highest = max(agreement.values())
    best = [separator for separator, fraction in agreement.items() if fraction == highest]
    if len(best) == 1 or best[0] == "\t":
        return best[0]
    # A tie with the comma is resolved if every comma lies within a number.
    cells = [cell for row in samples[best[0]] for cell in row.cells if "," in cell]
    if (
        best[1:] == [","]
        and np.isin(_classify(cells, ()), [CellType.COMMA, CellType.COMMA_OR_GROUP]).all()
    ):
        return best[0]
    raise TableError(
        f"From line {skipped + 1} on, the fields could be separated by {best[0]!r} or by "
        f"{best[1]!r}. Pass --separator with the right one."
    )


def _is_spaced_numbers(rows: Sequence[_Row]) -> bool:
    if len(rows) < 2 or len(rows[0].cells) < 2 or len({len(row.cells) for row in rows}) > 1:
        return False
    return bool((_classify([c for row in rows[1:] for c in row.cells], ()) <= CellType.POINT).all())


def _classify(cells: Sequence[str], missing: Collection[str]) -> np.ndarray:
    return classify_cells(pa.array(cells, pa.string()), missing)


def _fits_as_header(row: _Row, below: Sequence[_Row], width: int) -> bool:
    """Whether the row has the table's width, up to trailing separators on it or on the rest."""
    if len(row.cells) == width - 1:
        return bool(below) and not any(other.cells[-1] for other in below)
    return len(row.cells) >= width and not any(row.cells[width:])


def _title_rows(
    rows: Sequence[_Row], width: int, missing: Collection[str], header: bool | None
) -> int:
    """How many leading rows are certainly titles, and not part of the table."""
    for start, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if not _fits_as_header(row, rows[start + 1 :], width) or 2 * row.filled <= width:
            continue
        above = rows[:start]
        if not above or _is_header(rows[start:], width, missing):
            return start
        # With no header to mark the start, a short line could be a damaged row, or a damaged
        # header, in whose place --header would publish a row.
        lone = not header and width > 2 and all(len(title.cells) == 1 for title in above)
        words = (_classify([title.cells[0] for title in above], missing) == CellType.WORD).all()
        return start if lone and words else 0
    return 0


def _is_header(rows: Sequence[_Row], width: int, missing: Collection[str]) -> bool | None:
    """Whether the first row has names rather than data, or None if that is not clear."""
    first = (rows[0].cells + [""] * width)[:width]
    # Files that were joined end to end repeat their header; the full pass reports that.
    body = [row.cells for row in rows[1:] if len(row.cells) == width and row.cells != first]
    if not body:
        return None
    top = _classify(first, missing)
    cell_types = _classify([cell for row in body for cell in row], missing).reshape(-1, width)
    word_above_values = looks_like_value = False
    recurs, data_probability = 0, 1.0
    for index, cell in enumerate(first):
        if not cell:
            continue
        counts = Counter(row[index] for row in body)
        present = cell_types[cell_types[:, index] != CellType.MISSING, index]
        holds_values = 2 * (present < CellType.HEX).sum() > len(present)
        if top[index] < CellType.HEX:
            looks_like_value |= holds_values or top[index] != CellType.MISSING or cell in counts
        elif cell in counts:
            recurs += 1
        elif holds_values:
            word_above_values = True
        else:
            # Good-Turing estimate: an unseen value is about as likely as those seen just once.
            data_probability *= (sum(n == 1 for n in counts.values()) + 1) / (len(body) + 1)
    if not looks_like_value and not recurs:
        return True if word_above_values or data_probability < _MAX_DATA_PROBABILITY else None
    # Years and numbers can name columns, so looking like a value does not settle it alone.
    filled = [cell for cell in first if cell]
    repeats = len(set(filled)) < len(filled)
    sure = recurs > 1 or (looks_like_value and (recurs or repeats))
    return False if sure and not word_above_values else None


def _names(row: _Row, width: int) -> tuple[str, ...]:
    names = [unicodedata.normalize("NFC", cell) for cell in (row.cells + [""] * width)[:width]]
    seen: dict[str, int] = {}
    for position, name in enumerate(names, 1):
        if name and seen.setdefault(name, position) != position:
            raise TableError(
                f"Line {row.line} gives columns {seen[name]} and {position} the same name. Rename "
                f"one, or pass --skip-rows {row.last_line} to leave this line out."
            )
    return tuple(names)
