"""Two quotes in unquoted text, rows apart, look like one quoted cell that holds those rows."""

from collections.abc import Collection, Sequence

import numpy as np

from glovebox.errors import TableError
from glovebox.owner.reading.cells import CellType
from glovebox.owner.reading.quoting import TextDialect
from glovebox.owner.reading.rows import RowBlock
from glovebox.owner.reading.sample import SampleRow, classify, sample_rows

_MAX_EXAMINED = 100


class StrayQuotes:
    """Watches the rows that span lines. One whose lines could not be rows proves real quoting."""

    def __init__(
        self, separator: str, width: int, sample: Sequence[SampleRow], missing: Collection[str]
    ) -> None:
        self._unquoted = TextDialect(separator, "none")
        self._width, self._missing = width, missing
        self._sample = [row.cells for row in sample if len(row.cells) == width]
        self._suspects: list[tuple[int, int]] = []
        self._rows = self._spanning = 0
        self._cleared = False

    def add(self, block: RowBlock) -> None:
        if self._cleared:
            return
        spanning = np.flatnonzero(np.diff(block.lines) > 1)
        self._rows += int(np.count_nonzero(np.diff(block.starts) > 1))
        self._spanning += len(spanning)
        for row in spanning[: _MAX_EXAMINED - len(self._suspects)]:
            if not self._could_be_rows(block.text(row, row + 1)):
                self._cleared = True
                return
            self._suspects.append((block.lines[row], block.lines[row + 1] - 1))

    def check(self) -> None:
        """Raise TableError if the quotes could be text. Call it after the last block."""
        # A column of addresses spans lines in most rows, and stray quotes do not.
        usual = self._spanning > 2 and 2 * self._spanning > self._rows
        if self._suspects and not self._cleared and not usual:
            first, last = self._suspects[0]
            raise TableError(
                f"Line {first} has a quote that closes on line {last}, and each of those lines "
                "could also be a row. Pass --quoting none if quotes in this file are ordinary "
                "text, or --quoting standard if those lines are one row."
            )

    def _could_be_rows(self, text: bytes) -> bool:
        rows = [row.cells for row in sample_rows(text, 1, self._unquoted)]
        # In a single column any few lines could be rows, and a blank one suggests paragraphs.
        fewest = 4 if self._width == 1 else 3 if b"\n\n" in text else 2
        if len(rows) < fewest or any(len(row) != self._width for row in rows):
            return False
        # The later lines of a real cell put words where the table has numbers or dates.
        cells = [cell.strip('"') for row in [*rows, *self._sample[:50]] for cell in row]
        words = (classify(cells, self._missing) == CellType.WORD).reshape(-1, self._width)
        holds_values = ~words[len(rows) :].any(axis=0) & (len(words) > len(rows))
        return bool(2 * words[: len(rows), holds_values].any(axis=1).sum() < len(rows))
