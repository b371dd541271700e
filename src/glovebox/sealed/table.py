"""Sealed tables. The records are the category names, then blocks of rows, then the statistics."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.fields import malformed
from glovebox.sealed.header import (
    COLUMN_KEYS,
    MAX_BLOCK_SIZE,
    Column,
    Header,
    byte_size,
    make_header,
)
from glovebox.sealed.keys import TableKey
from glovebox.sealed.records import RecordCipher, encode_array, view_array

# The code of a category that the table given to `--like` does not have.
UNSEEN = -1

# Small enough that reading blocks in random order shuffles a sorted table well.
BLOCK_SIZE = 1 << 18
# Of a float64. Only infinity and NaN have all those bits, and only negative numbers lie above -0.
_EXPONENT, _MINUS_ZERO = 0x7FF << 52, 1 << 63


def check_key(header: Header, table_key: TableKey) -> None:
    """Says more of a wrong key than a failed MAC would."""
    if header.kind != "table":
        raise IntegrityError(f"This file is a sealed {header.kind}, not a table.")
    if header.tables != (table_key.id,):
        raise IntegrityError(
            "The key or grant is for another table, or this file's header was altered. "
            "Each sealing of a table needs a grant of its own."
        )


class TableWriter:
    """Seals a table's header, `names` record and blocks: all that `start` and `write` yield."""

    def __init__(
        self,
        table_key: TableKey,
        columns: Sequence[Column],
        rows: int,
        block_size: int,
        names: bytes | memoryview = b"",
        min_version: int = 1,
        **fields: bytes,
    ) -> None:
        row_size = sum(byte_size(column) for column in columns)
        if row_size > MAX_BLOCK_SIZE:
            raise UnsupportedError(f"One row may take at most {MAX_BLOCK_SIZE >> 20} MiB.")
        self._names = names
        body = {
            "kind": "table",
            "tables": [table_key.id],
            "rows": rows,
            "columns": [{key: getattr(c, key) for key in COLUMN_KEYS.split()} for c in columns],
            "block_rows": max(1, block_size // row_size),
            "names_size": len(self._names),
        }
        self.header = make_header(body | fields, table_key.key, min_version)
        self._cipher = RecordCipher(self.header, table_key.key)
        self._next, self.rows_left = 0, rows
        # The block that is being filled, and the rows that it has so far.
        self._block, self._filled = memoryview(b""), 0

    def start(self) -> Iterator[bytes]:
        yield self.header.raw
        yield from self.seal_next(self._names)

    def write(self, batch: Sequence[np.ndarray]) -> Iterator[bytes]:
        """Add up to `rows_left` rows. The caller checks that each array has its column's type."""
        rows, done = len(batch[0]), 0
        columns, offsets = list(map(encode_array, batch)), self.header.column_offsets
        while done < rows:
            full = min(self.header.block_rows, self._filled + self.rows_left)
            taken = min(full - self._filled, rows - done)
            if len(columns) == 1 and taken == full:
                block = columns[0][done * offsets[1] :][: taken * offsets[1]]
            else:
                if len(self._block) != full * offsets[-1]:
                    self._block = memoryview(bytearray(full * offsets[-1]))
                block = self._block
                for column, (before, after) in zip(columns, pairwise(offsets), strict=True):
                    size = after - before
                    start = full * before + self._filled * size
                    block[start : start + taken * size] = column[
                        done * size : (done + taken) * size
                    ]
            done += taken
            self.rows_left -= taken
            self._filled = (self._filled + taken) % full
            if not self._filled:
                yield from self.seal_next(block)

    def seal_next(self, plain: bytes | memoryview) -> Iterator[bytes]:
        """Seal the file's next record. No index is used twice."""
        self._next += 1
        return self._cipher.seal(self._next - 1, plain)


def view_block(plain: bytes, header: Header, indices: Iterable[int]) -> list[np.ndarray]:
    """The columns with these indices in one block, without copies."""
    rows, view, block = len(plain) // header.row_size, memoryview(plain), []
    offsets = header.column_offsets
    for index in indices:
        column = header.columns[index]
        data = view[rows * offsets[index] : rows * offsets[index + 1]]
        array = view_array(data, column.dtype, (rows, *column.shape))
        if column.categories and ((array < UNSEEN) | (array >= column.categories)).any():
            raise malformed("category code")
        block.append(array)
    return block


def decode_statistics(plain: bytes) -> np.ndarray:
    """float64 [columns, 2]: the mean and population standard deviation of each one's finite values.

    Zeros for a category column, or if no value is finite.
    """
    statistics = view_array(plain, "float64", (-1, 2)).astype(np.float64)
    bits = statistics.view(np.uint64)  # NumPy's work on floats is not constant-time.
    if (bits & _EXPONENT == _EXPONENT).any() or (bits[:, 1] > _MINUS_ZERO).any():
        raise malformed("statistics")
    return statistics
