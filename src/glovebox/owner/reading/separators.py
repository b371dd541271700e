"""Which character separates the fields of a text file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from glovebox.errors import TableError
from glovebox.owner.reading.cells import MISSING_NUMBER, CellType
from glovebox.owner.reading.quoting import TextDialect
from glovebox.owner.reading.sample import SampleRow, are_numbers, classify, modal_width, sample_rows

SEPARATORS = "\t;|,"
_SPACED_NAMES = re.compile(rb'\s*"[^"\n]*"( +"[^"\n]*")+ *\n')
_SPLIT_NUMBER = re.compile(r"\W*[\d.]+,(\d+|\d{3}[.]\d+)\W*")


@dataclass(frozen=True)
class FirstLines:
    """The start of a file, from line number `line` on."""

    text: bytes
    line: int
    quoting: Literal["standard", "backslash", "none"]

    def rows(self, separator: str, limit: int = 500) -> list[SampleRow]:
        return sample_rows(self.text, self.line, TextDialect(separator, self.quoting), limit)

    def splits(self) -> dict[str, list[SampleRow]]:
        """The rows under each of the usual separators that splits most of them."""
        samples = {mark: self.rows(mark) for mark in SEPARATORS if mark.encode() in self.text}
        return {mark: rows for mark, rows in samples.items() if rows and modal_width(rows) > 1}

    def after(self, count: int) -> "FirstLines":
        return FirstLines(self.text.split(b"\n", count)[-1], self.line + count, self.quoting)

    def text_of(self, line: int) -> str:
        return self.after(line - self.line).text.partition(b"\n")[0].decode()


def find_separator(start: FirstLines) -> str:
    """The separator under which the largest fraction of rows has the same number of fields."""
    if start.quoting != "none" and _SPACED_NAMES.match(start.text):
        return " "
    samples, agreement = start.splits(), {}
    for separator, rows in samples.items():
        width = modal_width(rows)
        even = sum(len(row.cells) == width for row in rows)
        agreement[separator] = even / len(rows)
    if not agreement:
        return " " if _is_spaced(start) else ","
    highest = max(agreement.values())
    best = [separator for separator, fraction in agreement.items() if fraction == highest]
    if len(best) == 1 or best[0] == "\t":
        return best[0]
    # A tie with the comma is resolved if every comma lies within a number.
    cells = [cell for row in samples[best[0]] for cell in row.cells if "," in cell]
    if (
        best[1:] == [","]
        and np.isin(classify(cells, ()), [CellType.COMMA, CellType.COMMA_OR_GROUP]).all()
    ):
        return best[0]
    raise unclear_separator(start.line, best)


def unclear_separator(line: int, separators: Sequence[str]) -> TableError:
    return TableError(
        f"From line {line} on, the fields could be separated by {separators[0]!r} or by "
        f"{separators[1]!r}. Pass --separator with the right one."
    )


def has_row_names(start: FirstLines, body: Sequence[SampleRow], separator: str) -> bool:
    """Whether rows have one cell more than their header because R's write.table named them.

    The other explanation is a separator within a cell of each row, as in 12,5 or Lee, Ann.
    """
    first, width = start.text_of(body[0].line), len(body[0].cells)
    if first.startswith(f'"{body[0].cells[0]}"{separator}'):
        return True
    # Above two columns, one cell is more likely a title than a name.
    if width == 2 or len(body) == 1:
        return False
    counted = all(row.cells[0] == str(number) for number, row in enumerate(body, 1))
    if separator == " ":
        values = [replace(row, cells=row.cells[1:]) for row in body]
        return counted or are_numbers(values, MISSING_NUMBER)
    if separator != ",":
        return True
    columns = list(zip(*(row.cells for row in body), strict=False))[counted:]
    halves = (map(",".join, zip(*pair, strict=True)) for pair in pairwise(columns))
    return ", " not in first and not any(all(map(_SPLIT_NUMBER.fullmatch, half)) for half in halves)


def _is_spaced(start: FirstLines) -> bool:
    """Whether spaces separate fields, rather than the words of one column's cells."""
    rows = start.rows(" ")
    while rows and rows[-1].cells[0] == "#":  # The full pass asks about a footer.
        rows.pop()
    if len(rows) < 2:
        return False
    header, body = rows[0], rows[1:]
    width = len(body[0].cells)
    if width < 2 or any(len(row.cells) != width for row in body):
        return False
    quoted = start.quoting != "none" and '" "' in start.text_of(header.line)
    if len(header.cells) == width:
        return quoted or are_numbers(body, ()) or (width > 2 and are_numbers(body, MISSING_NUMBER))
    return len(header.cells) == width - 1 and has_row_names(start, body, " ")
