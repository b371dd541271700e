"""Sealed tables with their category names, which only the owner encodes and decodes."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from glovebox.errors import UnsupportedError
from glovebox.sealed.fields import malformed
from glovebox.sealed.header import BYTES_PER_NAME, MAX_NAMES_SIZE, Column
from glovebox.sealed.keys import TableKey
from glovebox.sealed.records import encode_array
from glovebox.sealed.table import BLOCK_SIZE, NAMES_BASE_SIZE, TableReader, TableWriter

# For each column: its category names in the order of their codes, or None for a number column.
CategoryNames = tuple[tuple[str, ...] | None, ...]


class OwnerTableReader(TableReader):
    """Also decodes `category_names`, which are set before the first block is delivered."""

    category_names: CategoryNames

    def accept_names(self, plain: bytes) -> None:
        self.category_names = decode_names(plain, self.header.columns)

    def feed(self, data: bytes | memoryview) -> list[list[np.ndarray]]:
        """Take the next bytes. Return the row blocks that they complete: one array per column."""
        blocks: list[list[np.ndarray]] = []
        self.visit(data, lambda block: blocks.append([a.astype(a.dtype.name) for a in block]))
        return blocks


class OwnerTableWriter(TableWriter):
    """Seals a table. The file is all that `start`, each `write` and `finish` yield, in order."""

    def __init__(
        self,
        table_key: TableKey,
        columns: Sequence[Column],
        rows: int,
        category_names: CategoryNames,
        block_size: int = BLOCK_SIZE,
    ) -> None:
        super().__init__(table_key, columns, rows, block_size, _encode_names(category_names))

    def finish(self, statistics: np.ndarray) -> Iterator[bytes]:
        """The last record. A spool is read only by block, and has none."""
        if self.rows_left:
            raise ValueError("the header promises more rows")
        yield from self.seal_next(encode_array(statistics.astype(np.float64)))


def _encode_names(category_names: CategoryNames) -> bytes:
    names = [name.encode() for column in category_names for name in column or ()]
    data = np.array([len(name) for name in names], "<u4").tobytes() + b"".join(names)
    # The record's size is public, so it follows from the public count unless the names are long.
    size = NAMES_BASE_SIZE + BYTES_PER_NAME * len(names)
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
