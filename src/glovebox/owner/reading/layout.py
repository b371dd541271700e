"""Where the table is in a text file: its separator, its first line and its header."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from glovebox.errors import TableError
from glovebox.owner.reading import limits
from glovebox.owner.reading.cells import MISSING_NUMBER, CellType
from glovebox.owner.reading.header import (
    column_names,
    composed_cells,
    fits_as_header,
    is_header,
    short_header,
    title_rows,
)
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.quoting import TextDialect, find_quotes, quote_error
from glovebox.owner.reading.sample import (
    SampleRow,
    are_numbers,
    classify,
    format_field_count,
    modal_width,
)
from glovebox.owner.reading.separators import FirstLines, find_separator, has_row_names

_SEPARATOR_HINT = re.compile(r'"?sep=([,;|\t])"?[,;\s]*')
_COMMENTS = re.compile(rb"(?:#(?: [^\n]*|[A-Za-z][^\n]*)?\n+)*")


@dataclass(frozen=True)
class TextLayout:
    """`names` has "" for a column without one. Rows start after the first `lines_before` lines.

    `sample` has the first of those rows.
    """

    dialect: TextDialect
    names: tuple[str, ...]
    lines_before: int
    notes: tuple[str, ...]
    sample: Sequence[SampleRow]


def first_lines(text: bytes, options: ReadingOptions) -> tuple[FirstLines, str | None]:
    """What follows --skip-rows and any "sep=" line, and the separator if one is named."""
    start = FirstLines(text, (options.skip_rows or 0) + 1, options.quoting or "standard")
    if hint := _SEPARATOR_HINT.fullmatch(start.text_of(start.line)):
        return start.after(1), options.separator or hint[1]
    return start, options.separator


def find_layout(text: bytes, options: ReadingOptions) -> TextLayout:
    """Work out the layout from the first lines after --skip-rows, or raise TableError."""
    start, separator = first_lines(text, options)
    missing = {*MISSING_NUMBER, *options.missing}
    if layout := _below_comments(start, separator, options, missing):
        return layout
    return _layout(start, separator or find_separator(start), options, missing)


def table_width(rows: Sequence[SampleRow]) -> int:
    if not rows:
        raise TableError(
            "There are no rows. Check that the export finished, and any --skip-rows or "
            "--skip-footer."
        )
    limits.check_columns(len(rows[-1].cells))  # The sample ends at a row that is too wide.
    return modal_width(rows)


def comment_names(comment: str, separator: str, width: int) -> list[str] | None:
    """The names in a line such as "# depth load", if it has one for each column."""
    text = comment.removeprefix("#").strip()
    for parts in text.split(","), text.split(separator), re.split(r"\t|  +", text), text.split():
        names = [name.strip().strip('"') for name in parts]
        if len(names) == width and all(names):
            return names
    return None


def uneven_first_row(row: SampleRow, width: int) -> TableError:
    row_names = " If the first column has row names, start the line with a name for it."
    return TableError(
        f"Line {row.line} has {format_field_count(len(row.cells))}, but most lines have "
        f"{width}. If the table starts further down, pass --skip-rows with the number of lines "
        "above it; otherwise correct the line, or pass --separator."
        + (row_names if row.filled == width - 1 > 1 else "")
    )


def title_note(line: int) -> str:
    return f"Skipped the title above line {line}."


def _layout(
    start: FirstLines, separator: str, options: ReadingOptions, missing: Collection[str]
) -> TextLayout:
    dialect, rows = TextDialect(separator, start.quoting), start.rows(separator)
    width, notes = table_width(rows), []
    titles = (
        0 if options.skip_rows is not None else title_rows(rows, width, missing, options.header)
    )
    if not fits_as_header(rows[titles], rows[titles + 1 :], width):
        short = None if options.header is False else short_header(rows, width)
        if (
            short is None
            or (short and options.skip_rows is not None)
            or not has_row_names(start, rows[short + 1 :], separator)
        ):
            refuse_stray_quote(start, dialect)
            raise uneven_first_row(rows[titles], width)
        titles, line = short, rows[short].line
        rows[short] = replace(rows[short], cells=["", *rows[short].cells])
        if options.header is None and is_header(rows[short:], width, missing) is False:
            raise uneven_first_row(replace(rows[short], cells=rows[short].cells[1:]), width)
        notes.append(
            f"Line {line} has one name fewer than there are columns, so the first column is taken "
            "for row names, as R writes them."
        )
    if titles:
        notes.insert(0, title_note(rows[titles].line))

    first, *below = rows = rows[titles:]
    header = options.header
    if header is None:
        # Any line of free text could be a name, but --text says what one of the names is.
        names_text = not set(options.text).isdisjoint(composed_cells(first))
        header = names_text or is_header(rows, width, missing)
    if header is None:
        refuse_stray_quote(start, dialect)
        raise _unclear_header(start, rows, width)
    if header:
        return TextLayout(dialect, column_names(first, width), first.last_line, tuple(notes), below)
    if options.header is None:
        notes.append(f"Line {first.line} is data, so the columns are named by their position.")
    return TextLayout(dialect, ("",) * width, first.line - 1, tuple(notes), rows)


def _below_comments(
    start: FirstLines, separator: str | None, options: ReadingOptions, missing: Collection[str]
) -> TextLayout | None:
    """The layout of numbers below lines that start with "#", as NumPy's savetxt writes them."""
    comments = _COMMENTS.match(start.text)
    if not comments or not comments[0]:
        return None
    body = start.after(comments[0].count(b"\n"))
    line = start.line + comments[0].rstrip().count(b"\n")
    if not separator and len(body.splits()) > 1:
        return None
    separator = separator or _separator_below_comments(body, missing)
    rows = body.rows(separator)
    rows[1:] = [row for row in rows[1:] if not row.cells[0].startswith("#")]
    if not rows or not are_numbers(rows[1:], missing):
        return None
    width, comment = table_width(rows), start.text_of(line)
    # "#" can also be a column's name, or begin one, as in "#id" and "# of rooms".
    cells = start.after(line - start.line).rows(separator, 1)[0].cells
    named = len(cells) == width and (cells[0] == "#" or not comment.startswith("# "))
    named |= comment.startswith("# of ")
    names = comment_names(comment, separator, width)
    notes: tuple[str, ...] = (title_note(line),) if line > start.line else ()
    if not are_numbers(rows[:1], missing):
        if separator != " " or (classify(rows[0].cells, missing) < CellType.HEX).any():
            return None
    elif named:
        return None
    elif names and options.header is not False:
        header = SampleRow(line, line, names)
        if options.header is None and (classify(names, missing) < CellType.HEX).any():
            raise _unclear_header(start, [header, *rows], width)
        notes += (f"Line {line} is a comment, whose words are taken for the column names.",)
        dialect = TextDialect(separator, start.quoting)
        return TextLayout(dialect, column_names(header, width), line, notes, rows)
    elif options.header:
        raise TableError(
            f"Line {line} is a comment that does not have one name for each of the {width} "
            f"columns. Correct it, or pass --no-header, or --skip-rows {line} if the next line "
            "has the names."
        )
    layout = _layout(body, separator, options, missing)
    return replace(layout, notes=(title_note(body.line), *layout.notes))


def _separator_below_comments(body: FirstLines, missing: Collection[str]) -> str:
    rows = body.rows(" ", 2)
    spaced = rows and len(rows[-1].cells) > 1 and are_numbers(rows[-1:], missing)
    return " " if spaced and not body.splits() else find_separator(body)


def _unclear_header(start: FirstLines, rows: Sequence[SampleRow], width: int) -> TableError:
    if len(rows) == 1:
        return TableError(
            f"Line {rows[0].line} is the only row. Check that the export finished, or pass "
            "--no-header if that line is data."
        )
    spaced = {len(row.cells) for row in start.rows(" ")} if width == 1 else {1}
    return TableError(
        f"Line {rows[0].line} could be column names or a row of data, and column names are "
        "public. Pass --header if it has the names, --no-header if it is data, or --skip-rows "
        "with the number of lines above the table."
        + (" If spaces separate columns, pass --separator ' '." if min(spaced) > 1 else "")
    )


def refuse_stray_quote(start: FirstLines, dialect: TextDialect) -> None:
    """A quote that swallows the first rows is the true cause of what seems wrong with them."""
    quoted = find_quotes(start.text, dialect)
    unclosed = len(quoted.opens) == 1 and not len(quoted.closes)
    position = int(quoted.opens[0]) if unclosed else quoted.fault
    if position is not None:
        line = start.line + quoted.text.count(b"\n", 0, position)
        raise quote_error(line, quoted.text[position:], dialect)
