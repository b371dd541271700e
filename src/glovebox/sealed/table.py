"""Sealed tables. The records are the category names, then blocks of rows, then the statistics."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice, pairwise

import numpy as np

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.fields import malformed
from glovebox.sealed.header import (
    MAX_BLOCK_SIZE,
    MAX_NAMES_SIZE,
    NAME_ROOM,
    Column,
    Header,
    byte_size,
    make_header,
)
from glovebox.sealed.keys import TableKey
from glovebox.sealed.records import (
    RecordCipher,
    RecordReader,
    decode_array,
    encode_array,
    view_array,
)

# The code of a category that the table given to `--like` does not have.
UNSEEN = -1

# Small enough that reading blocks in random order mixes a sorted table well.
BLOCK_SIZE = 1 << 18
_NAMES_BASE_SIZE = 4096

CategoryNames = tuple[tuple[str, ...] | None, ...]


class TableReader:
    """Decrypts the bytes after a table's header. Raises IntegrityError, and then stays failed.

    Blocks are authentic as soon as they are returned, but only `finish` shows that none is missing.
    After it, these are set, with one entry per column:

    - `statistics`: float64 [columns, 2], the mean and population standard deviation of the finite
      values; zeros for a category column, or if there are none.
    - `category_names`: the names in the order of their codes, or None for a number column. These
      are already set when the first block is returned. Without `read_names` they are only
      authenticated: the memory and time that decoding them takes would depend on them.
    """

    statistics: np.ndarray
    category_names: CategoryNames

    def __init__(self, header: Header, table_key: TableKey, read_names: bool = True) -> None:
        if header.kind != "table":
            raise IntegrityError(f"This file is a sealed {header.kind}, not a table.")
        if header.tables != (table_key.id,):
            raise IntegrityError(
                "The key or grant is for another table, or this file's header was altered. "
                "Each sealing of a table needs a grant of its own."
            )
        self._header, self._read_names = header, read_names
        self._records = RecordReader(header, table_key.key)

    def feed(self, data: bytes | memoryview) -> list[list[np.ndarray]]:
        """Take the next bytes. Return the row blocks that they complete: one array per column."""
        blocks: list[list[np.ndarray]] = []
        self.visit(data, lambda block: blocks.append([a.astype(a.dtype.name) for a in block]))
        return blocks

    def visit(self, data: bytes | memoryview, take: Callable[[list[np.ndarray]], None]) -> None:
        """As `feed`, without copies: `take` gets each block as read-only, unaligned arrays."""
        header = self._header

        # A host can seal a table of its own, so authentic plaintext is still checked.
        def accept(index: int, plain: bytes) -> None:
            if index == 0:
                if self._read_names:
                    self.category_names = decode_names(plain, header.columns)
            elif index < header.records - 1:
                take(view_block(plain, header, range(len(header.columns))))
            else:
                self.statistics = decode_statistics(plain)

        self._records.feed(data, accept)

    def finish(self) -> None:
        """Raise IntegrityError unless the whole file has been fed."""
        self._records.finish()


class TableWriter:
    """Seals a table. The file is all that `start`, each `write` and `finish` yield, in order."""

    def __init__(
        self,
        table_key: TableKey,
        columns: Sequence[Column],
        rows: int,
        category_names: CategoryNames,
        block_size: int = BLOCK_SIZE,
    ) -> None:
        row_size = sum(byte_size(column) for column in columns)
        if row_size > MAX_BLOCK_SIZE:
            raise UnsupportedError(f"One row may take at most {MAX_BLOCK_SIZE >> 20} MiB.")
        self._names = _encode_names(category_names)
        body = {
            "kind": "table",
            "tables": [table_key.id],
            "rows": rows,
            "columns": [asdict(column) for column in columns],
            "block_rows": max(1, block_size // row_size),
            "names_size": len(self._names),
        }
        self.header = make_header(body, table_key.key)
        self._cipher = RecordCipher(self.header, table_key.key)
        self._next = 0
        self.rows_left = rows
        # The block that is being filled, and the rows that it has so far.
        self._block, self._filled = memoryview(b""), 0

    def start(self) -> Iterator[bytes]:
        yield self.header.raw
        yield from self._seal(self._names)

    def write(self, batch: Sequence[np.ndarray]) -> Iterator[bytes]:
        """Add any number of rows: one array per column, of that column's dtype."""
        rows, done = len(batch[0]), 0
        expected = [(column.dtype, (rows, *column.shape)) for column in self.header.columns]
        if rows > self.rows_left or [(a.dtype.name, a.shape) for a in batch] != expected:
            raise ValueError("the batch does not match the header")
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
                yield from self._seal(block)

    def finish(self, statistics: np.ndarray) -> Iterator[bytes]:
        if self.rows_left:
            raise ValueError("the header promises more rows")
        yield from self._seal(encode_array(statistics.astype(np.float64)))

    def _seal(self, plain: bytes | memoryview) -> Iterator[bytes]:
        self._next += 1
        return self._cipher.seal(self._next - 1, plain)


def _encode_names(category_names: CategoryNames) -> bytes:
    names = [name.encode() for column in category_names for name in column or ()]
    data = np.array([len(name) for name in names], "<u4").tobytes() + b"".join(names)
    # The size is public. It starts from the public count, and doubles only for long names.
    size = _NAMES_BASE_SIZE + NAME_ROOM * len(names)
    while size < len(data):
        size *= 2
    if size > MAX_NAMES_SIZE:
        raise UnsupportedError(
            f"The category names take more than {MAX_NAMES_SIZE >> 30} GiB. "
            "Leave out columns of ids or free text."
        )
    return data.ljust(size, b"\0")


def decode_names(plain: bytes, columns: Sequence[Column]) -> CategoryNames:
    count = sum(column.categories or 0 for column in columns)
    lengths = np.frombuffer(plain, "<u4", count)
    ends = [4 * count, *(4 * count + np.cumsum(lengths, dtype=np.int64)).tolist()]
    if ends[-1] > len(plain) or plain.count(0, ends[-1]) != len(plain) - ends[-1]:
        raise malformed("category names")
    texts = (plain[start:end].decode() for start, end in pairwise(ends))
    try:
        names = tuple(tuple(islice(texts, c.categories)) if c.categories else None for c in columns)
    except UnicodeDecodeError:
        raise malformed("category names") from None
    for column, found in zip(columns, names, strict=True):
        in_order = all(first < second for first, second in pairwise(found or ()))
        if not in_order or column.category_names not in (None, found):
            raise malformed("category names")
    return names


def view_block(plain: bytes, header: Header, places: Iterable[int]) -> list[np.ndarray]:
    """The columns at `places` of one block, without copies."""
    rows, view, block = len(plain) // header.row_size, memoryview(plain), []
    offsets = header.column_offsets
    for place in places:
        column, data = (
            header.columns[place],
            view[rows * offsets[place] : rows * offsets[place + 1]],
        )
        array = view_array(data, column.dtype, (rows, *column.shape))
        if column.categories and not UNSEEN <= array.min() <= array.max() < column.categories:
            raise malformed("category code")
        block.append(array)
    return block


def decode_statistics(plain: bytes) -> np.ndarray:
    statistics = decode_array(plain, "float64", (-1, 2))
    if not np.isfinite(statistics).all() or (statistics[:, 1] < 0).any():
        raise malformed("statistics")
    return statistics
