"""Which of a file's first rows has the column names, if any has."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from glovebox.errors import TableError
from glovebox.owner.reading.cells import CellType, likely_values
from glovebox.owner.reading.sample import SampleRow, classify

MAX_TITLE_ROWS = 30
# A first row of text is a header only if a row of data would be this unlikely to look like it.
_MAX_DATA_PROBABILITY = 1e-3


def fits_as_header(row: SampleRow, below: Sequence[SampleRow], width: int) -> bool:
    """Whether the row has the table's width, up to trailing separators on it or on the rest."""
    if len(row.cells) == width - 1:
        return bool(below) and not any(other.cells[-1] for other in below)
    return len(row.cells) >= width and not any(row.cells[width:])


def title_rows(
    rows: Sequence[SampleRow], width: int, missing: Collection[str], header: bool | None
) -> int:
    """How many leading rows are certainly titles, and not part of the table."""
    for start, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if not fits_as_header(row, rows[start + 1 :], width) or 2 * row.filled <= width:
            continue
        above = rows[:start]
        if not above or is_header(rows[start:], width, missing):
            return start
        # With no header to mark the start, a short line could be a damaged row, or a damaged
        # header, in whose place --header would publish a row.
        lone = not header and width > 2 and all(len(title.cells) == 1 for title in above)
        words = (classify([title.cells[0] for title in above], missing) == CellType.WORD).all()
        return start if lone and words else 0
    return 0


def short_header(rows: Sequence[SampleRow], width: int) -> int | None:
    """The index of a header that has no cell above a first column of row names, as R writes it."""
    start = next((i for i, row in enumerate(rows) if len(row.cells) == width), len(rows))
    if not 0 < start <= MAX_TITLE_ROWS or rows[start - 1].filled != width - 1:
        return None
    titles, body = rows[: start - 1], rows[start:]
    row_names = {row.cells[0] for row in body} - {""}
    # A last column that is mostly empty may come from a separator at the end of each line.
    last_filled = 2 * sum(bool(row.cells[-1]) for row in body) > len(body)
    certain = all(2 * title.filled <= width for title in titles) and len(row_names) == len(body)
    return start - 1 if certain and last_filled and len(rows[start - 1].cells) < width else None


def is_header(rows: Sequence[SampleRow], width: int, missing: Collection[str]) -> bool | None:
    """Whether the first row has names rather than data, or None if that is not clear."""
    first = (rows[0].cells + [""] * width)[:width]
    # Files that were joined end to end repeat their header; the full pass reports that.
    body = [row.cells for row in rows[1:] if len(row.cells) == width and row.cells != first]
    if not body:
        return None
    top = classify(first, missing)
    cell_types = classify([cell for row in body for cell in row], missing).reshape(-1, width)
    word_above_values = looks_like_value = False
    recurs, data_probability = 0, 1.0
    present = cell_types != CellType.MISSING
    mostly_values = 2 * (present & (cell_types < CellType.HEX)).sum(axis=0) > present.sum(axis=0)
    for index, (cell, column) in enumerate(zip(first, zip(*body, strict=True), strict=True)):
        if not cell:
            continue
        counts, holds_values = Counter(column), bool(mostly_values[index])
        # "1 year" can name a column of numbers, but not one of "2 years" and "3 years".
        likely = None if holds_values else likely_values([cell, *counts])
        if likely is not None and 2 * likely[1:].sum() > len(counts):
            holds_values = True
            top[index] = CellType.DECORATED if likely[0] else top[index]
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


def composed_cells(row: SampleRow) -> list[str]:
    """A header's cells as names. A line break within a sheet's cell arrives as "\\r"."""
    return [unicodedata.normalize("NFC", cell.replace("\r", "\n")) for cell in row.cells]


def column_names(row: SampleRow, width: int) -> tuple[str, ...]:
    names = (composed_cells(row) + [""] * width)[:width]
    seen: dict[str, int] = {}
    for position, name in enumerate(names, 1):
        if name and seen.setdefault(name, position) != position:
            raise TableError(
                f"Line {row.line} gives columns {seen[name]} and {position} the same name. Rename "
                f"one, or pass --skip-rows {row.last_line} to leave this line out."
            )
    return tuple(names)


def generated_name(index: int, taken: Collection[str] = ()) -> str:
    name = f"column_{index + 1}"
    while name in taken:
        name += "_"
    return name
