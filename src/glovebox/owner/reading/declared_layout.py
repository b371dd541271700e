"""The layout of a text file whose column names a schema gives.

Whatever one row holds, the other rows are split alike, or the file is refused. So the header is
found by its names, and a separator is taken from the rows only if no single row could change it.
"""

from collections.abc import Sequence
from dataclasses import replace

from glovebox.errors import TableError
from glovebox.owner.reading.cells import MISSING_NUMBER
from glovebox.owner.reading.header import (
    MAX_TITLE_ROWS,
    column_names,
    composed_cells,
    generated_name,
    is_header,
)
from glovebox.owner.reading.layout import (
    TextLayout,
    comment_names,
    first_lines,
    refuse_stray_quote,
    table_width,
    title_note,
    uneven_first_row,
)
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.quoting import TextDialect
from glovebox.owner.reading.sample import SampleRow, are_numbers, modal_width
from glovebox.owner.reading.separators import SEPARATORS, FirstLines, unclear_separator


def declared_layout(text: bytes, options: ReadingOptions, expected: Sequence[str]) -> TextLayout:
    """As `find_layout`, for a table whose columns should be `expected`, in any order."""
    start, separator = first_lines(text, options)
    named = {name for name in expected if not _is_generated(name)}
    # Generated names mark a file without a header, unless it starts with them, as mock rows do.
    if not named and start.text_of(start.line).rstrip("\r") == ",".join(expected):
        named = set(expected)
    if options.header is not False and (
        found := _header(start, separator, named, expected, options)
    ):
        return _below_header(start, *found, expected, options)

    separator = separator or _separator(start, len(expected))
    rows = start.rows(separator)
    width, titles = table_width(rows), 0
    while options.skip_rows is None and titles + 1 < len(rows) and _is_title(rows[titles], width):
        titles += 1
    rows, missing = rows[titles:], {*MISSING_NUMBER, *options.missing}
    header = options.header
    if header is None and named:
        header = is_header(rows, width, missing)
        if header is None and not are_numbers(rows[:1], missing):
            raise TableError(
                f"Line {rows[0].line} does not have the schema's column names. Correct them, or "
                "pass --no-header if it is data and the columns are in the schema's order."
            )
    if header:  # It has too few of the schema's names, which the caller reports.
        return _below_header(start, separator, rows[0], expected, options)
    if len(rows[0].cells) != width:
        raise uneven_first_row(rows[0], width)
    notes = [title_note(rows[0].line)] if titles else []
    if options.header is None:
        notes.append(f"Line {rows[0].line} is data, so the columns go by their position.")
    dialect = TextDialect(separator, start.quoting)
    return TextLayout(dialect, ("",) * width, rows[0].line - 1, tuple(notes), rows)


def _is_generated(name: str) -> bool:
    return name.startswith("column_") and name.removeprefix("column_").rstrip("_").isdigit()


def _is_title(row: SampleRow, width: int) -> bool:
    """Whether a line above a table without a header could be none of its rows."""
    comment = row.cells[0] == "#" or row.cells[0].startswith("# ")
    return comment or (len(row.cells) == 1 and width > 2)


def _header(
    start: FirstLines,
    given: str | None,
    named: set[str],
    expected: Sequence[str],
    options: ReadingOptions,
) -> tuple[str, SampleRow] | None:
    """The first row that has most of the names, and the separator under which it has them."""
    if not named:
        return None
    candidates: list[tuple[int, int, int, str, SampleRow]] = []
    depth = MAX_TITLE_ROWS if options.skip_rows is None else 1
    # A header of one name fits any separator, and then the first is taken.
    for separator in given or dict.fromkeys(f",{SEPARATORS} "):
        if separator == " " and candidates:  # A title may mention the names too.
            break
        for row in start.rows(separator, 2 * MAX_TITLE_ROWS)[:depth]:
            row = _without_comment_mark(row, named)
            cells = {name.casefold() for name in _as_declared(row, expected)}
            # `open` and `mock` put an apostrophe before a name that could pass for a formula.
            cells |= {cell.removeprefix("'") for cell in cells}
            count = sum(name.casefold() in cells for name in named)
            if 2 * count > len(named):
                candidates.append((row.line, -count, len(candidates), separator, row))
                break
    if not candidates:
        return None
    *_, separator, row = min(candidates)
    commented = start.text_of(row.line).startswith("#") and not row.cells[0].startswith("#")
    if commented and not given and len(row.cells) > 1:
        # savetxt writes a header as it is given, whatever separates the numbers.
        separator = _separator(start.after(row.last_line + 1 - start.line), len(row.cells))
    return separator, row


def _without_comment_mark(row: SampleRow, named: set[str]) -> SampleRow:
    first, *others = row.cells
    if not first.startswith("#") or first in named:
        return row
    if not others and (names := comment_names(first, ",", len(named))):
        return replace(row, cells=names)
    return replace(row, cells=[first[1:].lstrip(), *others] if first[1:] else others)


def _as_declared(row: SampleRow, expected: Sequence[str]) -> list[str]:
    """The row's names. Other tools call an empty one "field3", and number one that repeats."""
    names, seen = composed_cells(row), set()
    if len(names) == len(expected):
        for index, (cell, name) in enumerate(zip(names, expected, strict=True)):
            stem = cell or "field"
            if (cell in seen or not cell) and name.startswith(stem) and name[len(stem) :].isdigit():
                names[index] = name
            seen.add(cell)
    return names


def _separator(start: FirstLines, columns: int) -> str:
    """The only separator that gives all rows, or all but one, at least this many fields."""
    fitting, samples = [], start.splits()
    for separator, rows in samples.items():
        width = modal_width(rows)
        uneven = sum(len(row.cells) != width and not _is_title(row, width) for row in rows)
        if width >= columns and uneven <= 1:
            fitting.append(separator)
    if len(fitting) > 1:
        raise unclear_separator(start.line, fitting)
    return next(iter([*fitting, *samples]), " " if columns > 1 else ",")


def _below_header(
    start: FirstLines,
    separator: str,
    header: SampleRow,
    expected: Sequence[str],
    options: ReadingOptions,
) -> TextLayout:
    rows = start.rows(separator)
    titles = [row for row in rows if row.line < header.line]
    below = [row for row in rows if row.line > header.last_line]
    header = replace(header, cells=_as_declared(header, expected))
    width, dialect = table_width(below or [header]), TextDialect(separator, start.quoting)
    if width != len(header.cells):
        refuse_stray_quote(start.after(header.last_line + 1 - start.line), dialect)
    for title in titles:
        if len(title.cells) == width and 2 * title.filled > width > 1 and title.cells[0][:1] != "#":
            raise TableError(
                f"Line {title.line} could be a row, but the schema's column names are on line "
                f"{header.line}. Pass --skip-rows {header.line - 1} if the table starts there."
            )
    # A header that is one cell short has row names below it only if the schema says so.
    if len(header.cells) == width - 1 and generated_name(0) in (*expected, *options.drop):
        if header.cells[0]:
            header = replace(header, cells=["", *header.cells])
    elif len(header.cells) == width - 1 and any(row.cells[-1] for row in below):
        raise TableError(
            f"Line {header.line} has one name fewer than there are columns. If the first column "
            f"has row names, as R writes them, add {generated_name(0)} to the schema or pass "
            f"--drop {generated_name(0)}. Otherwise correct the line."
        )
    if len(header.cells) < width - 1 or any(header.cells[width:]):
        raise uneven_first_row(header, width)
    notes = (title_note(header.line),) if titles else ()
    return TextLayout(dialect, column_names(header, width), header.last_line, notes, below)
