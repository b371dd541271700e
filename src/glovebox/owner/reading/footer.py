"""Totals and notes below a table, which must not pass for rows."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from glovebox.errors import TableError
from glovebox.owner.reading.cells import MISSING_NUMBER, CellType
from glovebox.owner.reading.lines import BLANK, count_lines
from glovebox.owner.reading.quoting import TextDialect
from glovebox.owner.reading.rows import RowBlock, ragged_error
from glovebox.owner.reading.sample import SampleRow, classify, sample_rows
from glovebox.owner.reading.totals import has_a_sum, has_only_sums, is_summary

# How many of the last rows are looked at, and about how many cells.
_TAIL_ROWS = 100
_TAIL_CELLS = 50_000

_TOTALS = (
    "(grand |sub-?)?totals?|sum|summe|gesamt(summe|ergebnis)?|insgesamt|total(es?|t)|totaal|totaux"
    "|somme|suma|summa|razem|\u0438\u0442\u043e\u0433\u043e|\u5408\u8ba1|\u5408\u8a08|\u603b\u8ba1"
)
_TOTAL = re.compile(f"(?i)({_TOTALS}) ?:?")
# These may be values too, so they count only in a row that lacks what the others have.
_SUMMARY = re.compile(
    f"(?i)({_TOTALS})\\b.*|.* totals?:?"
    "|(all|overall|average|avg|mean|median|count|durchschnitt|mittelwert|moyenne)[.]?:?"
)
# These are also people's names, so they never mark a footer, but can be in one.
_STATISTIC = re.compile("(?i)(min|max|minimum|maximum|std|stdev|sd|n)[.]?:?")
_NOTE = re.compile(
    r"(?is)((foot)?notes?|(data )?sources?|n\.?b\.?|quellen?|hinweis|anmerkung|fuente|nota) ?:.*"
    r"|(report |data )?(generated|exported|printed|downloaded|extracted|last updated)\b.*\d.*"
    r"|(\xa9|copyright |\(c\) |[*\u2020]+ ?\w+ |#+( |$)|end of (report|file|data|table)).*"
    r"|\(?[\d,]+ (rows?|records?)\b.*"
)


def check_footer(
    block: RowBlock, dialect: TextDialect, width: int, skipped: int | None
) -> list[str]:
    """Raise TableError if the last block ends in a footer. `skipped` is --skip-footer.

    Returns a note if a total stands among the last rows, where no footer could remove it.
    """
    # Blank lines and lines of nothing but separators may be many, so they are not counted.
    sizes = np.diff(block.starts)
    used = np.flatnonzero((sizes > 1) & (sizes != width))
    if skipped == 0 or not len(used):
        return []
    first = used[-max(min(_TAIL_ROWS, _TAIL_CELLS // width), 10) :][0]
    text, line = block.text(first, len(block)), int(block.lines[first])
    tail = sample_rows(text[: text.find(b"\n", len(text.rstrip(BLANK))) + 1], line, dialect, None)
    is_whole = bool(first == used[0])
    start, what = _footer(block, tail, dialect, width, is_whole)
    if early := [found for found in _sparse_ends(block, tail, dialect, width) if found[0] < start]:
        start, what = early[0]
    if start == len(tail):
        plain = _data(tail, width)
        totals = (row for row in tail if _TOTAL.fullmatch(_label(row)) and _has_new_gap(row, plain))
        note = "Line {} is labelled as a total, and was kept as a row. Delete any such lines."
        if not is_whole and tail and _has_summary_label(block, tail[-1], dialect):
            return [
                f"Line {tail[-1].line}, the last, is labelled like a total or an average, and was "
                "kept as a row. If it is one, leave it out with --skip-footer."
            ]
        return [note.format(row.line) for row in islice(totals, 1)]
    row = tail[start]
    index = int(block.lines.searchsorted(row.line))
    text = block.text(index, len(block))
    count = count_lines(text) + skipped if skipped else count_lines(text.rstrip(BLANK)) + 1
    advice = f"If the table ends above it, pass --skip-footer {count}."
    if what is None:
        error = ragged_error(row.line, block.text(index, index + 1), len(row.cells), dialect, width)
        raise TableError(f"{error} {advice}")
    where = ", the last," if start == len(tail) - 1 else ""
    data = "delete the lines below the table and pass" if skipped else "pass"
    raise TableError(
        f"Line {row.line}{where} {what}. {advice} If it is a row of data, {data} --skip-footer 0."
    )


def _footer(
    block: RowBlock, tail: Sequence[SampleRow], dialect: TextDialect, width: int, is_whole: bool
) -> tuple[int, str | None]:
    """Where in `tail` a footer starts, and the sign of it: None for a wrong number of fields."""
    found: tuple[int, str | None] = len(tail), None
    for index in range(len(tail) - 1, -1, -1):
        row, label = tail[index], _label(tail[index])
        totals = filter(_TOTAL.fullmatch, row.cells)
        if any(not _occurs_above(block, row, total, dialect) for total in totals):
            found = index, "is labelled as a total"
            continue
        above = _data(tail[:index], width)
        summary = _has_summary_label(block, row, dialect)
        if not above:
            break
        if _sums_up(row, above, summary, is_whole):
            found = index, "looks like a row of totals or averages"
        elif _is_note(row, above):
            found = index, "looks like a note"
        elif len(row.cells) < width or (len(row.cells) > width and not _fits(row, above)):
            found = index, None
        elif not summary and not _STATISTIC.fullmatch(label) and _fits(row, above):
            break
    return found


def _has_summary_label(block: RowBlock, row: SampleRow, dialect: TextDialect) -> bool:
    label = _label(row)
    return bool(_SUMMARY.fullmatch(label)) and not _occurs_above(block, row, label, dialect)


def _sums_up(row: SampleRow, above: Sequence[list[str]], labelled: bool, is_whole: bool) -> bool:
    """The less that a row's label and gaps suggest a summary, the more its numbers must."""
    is_sparse = _has_new_gap(row, above) and _has_one_word(row)
    if is_sparse and (labelled or (not row.cells[0] and has_a_sum(row.cells, above))):
        return True
    if labelled:
        return is_summary(row.cells, above, is_whole)
    is_new = all(cells[0] != row.cells[0] for cells in above)
    return is_whole and is_new and _is_word(row.cells[:1])[0] and has_only_sums(row.cells, above)


def _sparse_ends(
    block: RowBlock, tail: Sequence[SampleRow], dialect: TextDialect, width: int
) -> Iterator[tuple[int, str]]:
    """Where a total, or the first blank line, is followed only by rows with gaps.

    Such rows, as in "Prepared by,Ann,", could each pass for data.
    """
    start = max((i + 1 for i, row in enumerate(tail) if row.filled == width), default=len(tail))
    spaced = (i for i, (a, b) in enumerate(pairwise(tail), 1) if b.line > a.last_line + 1)
    after_blank = next(spaced, None)
    for index, row in enumerate(tail[start:], start):
        above = _data(tail[:index], width)
        if len(row.cells) != width or not _has_new_gap(row, above):
            continue
        if _TOTAL.fullmatch(_label(row)) and not _occurs_above(block, row, _label(row), dialect):
            yield index, "is labelled as a total"
        elif index == after_blank and len(above) > 4 and _is_word([_label(row)])[0]:
            yield index, "looks like a note, below a blank line"


def _label(row: SampleRow) -> str:
    return next(filter(None, row.cells))


def _data(rows: Sequence[SampleRow], width: int) -> list[list[str]]:
    """The cells of the rows that are surely data: no summary, and no lone label at the end."""
    whole = [r for r in rows if len(r.cells) == width and not _SUMMARY.fullmatch(_label(r))]
    while whole and whole[-1].filled < min(width, 2):
        whole.pop()
    return [row.cells for row in whole]


def _occurs_above(block: RowBlock, row: SampleRow, cell: str, dialect: TextDialect) -> bool:
    text, edges = block.quoted.text, (dialect.separator.encode(), b"\n", b"")
    padding = b'"' if dialect.separator == " " else b' "'
    stop = block.starts[block.lines.searchsorted(row.line)]
    return any(
        text[max(match.start() - 80, 0) : match.start()].rstrip(padding)[-1:] in edges
        and text[match.end() : match.end() + 80].lstrip(padding)[:1] in edges
        for match in re.compile(re.escape(cell.encode())).finditer(text, 0, stop)
    )


def _is_word(cells: Sequence[str]) -> np.ndarray:
    return np.asarray(classify(cells, MISSING_NUMBER) == CellType.WORD)


def _has_one_word(row: SampleRow) -> bool:
    return bool(_is_word(row.cells).sum() <= 1)


def _fits(row: SampleRow, above: Sequence[list[str]]) -> bool:
    """Whether it has more than a label, and no word in a column that has none in the rows above."""
    width, rows = len(above[0]), above[:10]
    if row.filled < min(width, 2):
        return False
    cells = [cell for other in [row.cells + [""] * width, *rows] for cell in other[:width]]
    words = _is_word(cells).reshape(-1, width)
    filled = np.array([any(column) for column in zip(*rows, strict=True)])
    return not (words[0] & filled & ~words[1:].any(axis=0)).any()


def _has_new_gap(row: SampleRow, above: Sequence[list[str]]) -> bool:
    """Whether it lacks a cell in a column that has one in each row above."""
    columns = zip(row.cells, zip(*above, strict=True), strict=False)
    return len(above) > 1 and any(not cell and all(column) for cell, column in columns)


def _is_note(row: SampleRow, above: Sequence[list[str]]) -> bool:
    label = _label(row)
    position = row.cells.index(label)
    column = [cells[position] for cells in above if position < len(cells)]
    if _NOTE.fullmatch(label):
        odd = not _fits(row, above) or (label.endswith(":") and _has_new_gap(row, above))
        return odd and not any(map(_NOTE.fullmatch, column))
    # Otherwise it takes a sentence, alone in its row, below much shorter cells.
    long = len(label.split()) > 3 and len(label) > 2 * max(map(len, column), default=0)
    return long and row.filled == 1 and _has_new_gap(row, above)
