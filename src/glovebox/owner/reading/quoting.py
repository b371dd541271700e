"""Where the quoted cells are in a piece of text.

pyarrow accepts any quotes, and lets one that does not close swallow rows, so they are checked here.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from glovebox.errors import TableError
from glovebox.owner.reading.lines import NEWLINE

_QUOTE, _SPACE = ord('"'), ord(" ")
_NOWHERE = np.empty(0, np.int64)


@dataclass(frozen=True)
class TextDialect:
    """How a line splits into cells. With " " as the separator, a run of spaces counts once."""

    separator: str
    quoting: Literal["standard", "backslash", "none"]


@dataclass(frozen=True)
class QuotedText:
    """Whole lines, and the positions of the quotes that open and close cells.

    `opens` has one more entry if the last cell is still open. `fault` is the position of the first
    opening quote whose cell has more text after the closing one.
    """

    text: bytes
    opens: np.ndarray
    closes: np.ndarray
    fault: int | None = None

    def find(self, code: int) -> tuple[np.ndarray, np.ndarray]:
        """Each position of a byte, and whether it is outside quotes."""
        positions = np.flatnonzero(np.frombuffer(self.text, np.uint8) == code)
        return positions, self.is_outside(positions)

    def is_outside(self, positions: np.ndarray) -> np.ndarray:
        if not len(self.opens):
            return np.ones(len(positions), bool)
        return np.asarray(self.opens.searchsorted(positions) == self.closes.searchsorted(positions))


def find_quotes(text: bytes, dialect: TextDialect) -> QuotedText:
    """`text` starts a row. Spaces that pyarrow would misread are taken out of it."""
    quoted, starts, stops = _scan(text, dialect)
    if dialect.separator == " ":
        starts, stops = _extra_spaces(quoted)
    if not len(starts):
        return quoted
    return _scan(without_ranges(text, starts, stops), dialect)[0]


def without_ranges(text: bytes, starts: np.ndarray, stops: np.ndarray) -> bytes:
    """The ranges are in order, and do not overlap."""
    edges = np.concatenate([[0], np.column_stack([starts, stops]).ravel(), [len(text)]])
    kept = np.repeat(np.arange(len(edges) - 1) % 2 == 0, np.diff(edges))
    return bytes(np.frombuffer(text, np.uint8)[kept])


def with_plain_escapes(text: bytes) -> bytes:
    """Double each backslash that escapes neither a quote nor a backslash, to keep it as text."""
    parts = text.split(b"\\\\")
    return b"\\\\".join(part.replace(b"\\", b"\\\\").replace(b'\\\\"', b'\\"') for part in parts)


def quote_error(line: int, text: bytes, dialect: TextDialect) -> TableError:
    """For a cell that starts on this line, and at the start of `text`."""
    return TableError(
        f"Line {line} has a quote that does not close at the end of its field. "
        f"{quoting_advice(text, dialect)} Otherwise correct the line, writing a quote inside "
        'quotes as "", or check --separator.'
    )


def quoting_advice(text: bytes, dialect: TextDialect) -> str:
    """A sentence on the flag for a row that fails, which is at the start of `text`."""
    next_quote = text.find(b'"', text.find(b'"') + 1)
    row = text[: text.find(b"\n", max(next_quote, 0))]
    if dialect.quoting == "standard" and b'\\"' in row:
        return 'If the file writes a quote as \\", pass --quoting backslash.'
    return "If quotes in this file are ordinary text, pass --quoting none."


def _scan(text: bytes, dialect: TextDialect) -> tuple[QuotedText, np.ndarray, np.ndarray]:
    """The quotes, and the start and stop of each run of spaces before one that opens a cell."""
    if dialect.quoting == "none" or b'"' not in text:
        return QuotedText(text, _NOWHERE, _NOWHERE), _NOWHERE, _NOWHERE
    plain = text
    if dialect.quoting == "backslash":
        plain = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    # The text ends with a line end, so position -1 stands for the one before its start.
    codes, separator = np.frombuffer(plain, np.uint8), ord(dialect.separator)
    quotes = np.flatnonzero(codes == _QUOTE)

    # In most files, quotes take turns to open and to close. A doubled one closes and reopens.
    opens, closes = quotes[0::2].copy(), quotes[1::2].copy()
    beside = np.concatenate([codes.take(opens - 1), codes.take(closes + 1)])
    if ((beside == separator) | (beside == NEWLINE) | (beside == _QUOTE)).all():
        return QuotedText(text, opens, closes), _NOWHERE, _NOWHERE

    # Otherwise go by runs of quotes. An even run changes nothing. An odd one closes an open cell;
    # with none open, it opens one if it follows a separator, and is text if not.
    starts, stops = _runs(quotes)
    before, after = starts - 1, stops.copy()
    if separator != _SPACE:
        space_starts, space_stops = _runs(np.flatnonzero(codes == _SPACE))
        spaced = codes[before] == _SPACE
        before[spaced] = space_starts[space_stops.searchsorted(starts[spaced])] - 1
        spaced = codes[after] == _SPACE
        after[spaced] = space_stops[space_starts.searchsorted(stops[spaced])]
    odd = (stops - starts) % 2 == 1
    at_start = (codes[before] == separator) | (codes[before] == NEWLINE)
    turns = np.cumsum(odd & at_start)
    leaves_open = (turns - np.maximum.accumulate(np.where(odd & ~at_start, turns, 0))) % 2 == 1
    was_open = np.concatenate([[False], leaves_open[:-1]])
    opening = at_start & ~was_open
    closing = np.where(odd, was_open, opening)
    opens, following = starts[opening], codes[after[closing]]
    faulty = (following != separator) & (following != NEWLINE)
    fault = int(opens[faulty.argmax()]) if faulty.any() else None
    indented = opening & (before + 1 < starts)
    return (
        QuotedText(text, opens, stops[closing] - 1, fault),
        before[indented] + 1,
        starts[indented],
    )


def _extra_spaces(quoted: QuotedText) -> tuple[np.ndarray, np.ndarray]:
    """The spaces at either end of a line, and all but one of those between two cells."""
    codes = np.frombuffer(quoted.text, np.uint8)
    spaces, outside = quoted.find(_SPACE)
    starts, stops = _runs(spaces[outside])
    starts += (codes[starts - 1] != NEWLINE) & (codes[stops] != NEWLINE)
    return starts[starts < stops], stops[starts < stops]


def _runs(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and stop of each run of consecutive positions."""
    first = np.diff(positions, prepend=-2) > 1
    return positions[first], positions[np.roll(first, -1)] + 1
