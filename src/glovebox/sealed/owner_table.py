"""Sealed tables with their category names, which only the owner encodes and decodes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.errors import UnsupportedError
from glovebox.sealed.description import describe_table, hash_id, with_description
from glovebox.sealed.fields import malformed
from glovebox.sealed.header import BYTES_PER_NAME, MAX_NAMES_SIZE, Column, Header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.names import KEY_SIZE, NAMES_BASE_SIZE, NUMBER, ORDERED, keys_start
from glovebox.sealed.reading import DEFAULT_READING, Reading
from glovebox.sealed.records import RecordReader, encode_array
from glovebox.sealed.table import BLOCK_SIZE, TableWriter, check_key, decode_statistics, view_block
from glovebox.sealed.text import TEXT_VERSION

# For each column: its category names in the order of their codes, or None if it has none.
CategoryNames = tuple[tuple[str, ...] | None, ...]
_FEW_ROWS = 1024
_KEY = np.dtype([("hash", "S16"), ("rank", "<u4")])
# The names that are held as Python objects at a time.
_BATCH_NAMES = 1 << 15


class OwnerTableReader:
    """Decrypts the bytes after a table's header. Raises IntegrityError, and then stays failed.

    A block is authentic as soon as it is delivered, but only `finish` shows that none is missing.
    """

    # Set before the first block.
    category_names: CategoryNames
    reading: Reading
    # Set by the last record: see `decode_statistics`.
    statistics: np.ndarray

    def __init__(self, header: Header, table_key: TableKey) -> None:
        check_key(header, table_key)
        self.header, self._records = header, RecordReader(header, table_key.key)

    def visit(self, data: bytes | memoryview, take: Callable[[list[np.ndarray]], None]) -> None:
        """Take the next bytes. `take` gets each finished block, as read-only, unaligned columns."""
        self._records.feed(data, partial(self._accept, take))

    def _accept(self, take: Callable[[list[np.ndarray]], None], index: int, plain: bytes) -> None:
        if index == 0:
            self.category_names = decode_names(plain, self.header)
            self.reading = decode_reading(plain, self.header)
        elif index < self.header.records - 1:
            take(view_block(plain, self.header, range(len(self.header.columns))))
        else:
            self.statistics = decode_statistics(plain)

    def feed(self, data: bytes | memoryview) -> list[list[np.ndarray]]:
        """Take the next bytes. Return the row blocks that they complete: one array per column."""
        blocks: list[list[np.ndarray]] = []
        self.visit(data, lambda block: blocks.append([a.astype(a.dtype.name) for a in block]))
        return blocks

    def finish(self) -> None:
        """Raise IntegrityError unless the whole file has been fed."""
        self._records.finish()


class OwnerTableWriter(TableWriter):
    """Seals a table. The file is all that `start`, each `write` and `finish` yield, in order.

    A column's `category_names`, a tuple or an Arrow array, are distinct and in their codes' order.
    `like` is the `inherited_ids` of the table whose categories and statistics this one has.
    """

    def __init__(
        self,
        table_key: TableKey,
        columns: Sequence[Column],
        rows: int,
        category_names: Sequence[Sequence[str] | pa.Array | None],
        block_size: int = BLOCK_SIZE,
        like: Sequence[bytes] = (),
        reading: Reading = DEFAULT_READING,
    ) -> None:
        stored = [replace(c, kind="number") if c.kind in ("id", "text") else c for c in columns]
        names, description = _encode_names(category_names, reading), describe_table(columns, like)
        version = TEXT_VERSION if any(column.kind == "text" for column in columns) else 2
        super().__init__(
            table_key, stored, rows, block_size, names, version, description=description
        )
        self.header = with_description(self.header)

    def write(self, batch: Sequence[np.ndarray]) -> Iterator[bytes]:
        """A wide table has few rows in a block, so each column is copied to many blocks at once."""
        rows, size = len(batch[0]), self.header.block_rows
        first = (self.rows_left - self.header.rows) % size  # These complete the current block.
        blocks = (rows - first) // size
        expected = [(column.dtype, (rows, *column.shape)) for column in self.header.columns]
        if rows > self.rows_left or [(a.dtype.name, a.shape) for a in batch] != expected:
            raise ValueError("the batch does not match the header")
        if size >= _FEW_ROWS or len(batch) == 1 or blocks < 2:
            yield from super().write(batch)
            return
        yield from super().write([array[:first] for array in batch])
        last, offsets = first + blocks * size, self.header.column_offsets
        plain = np.empty((blocks, size * offsets[-1]), np.uint8)
        for array, (start, stop) in zip(batch, pairwise(offsets), strict=True):
            data = np.frombuffer(encode_array(array[first:last]), np.uint8)
            plain[:, size * start : size * stop] = data.reshape(blocks, -1)
        for block in plain:
            self.rows_left -= size
            yield from self.seal_next(block.data)
        yield from super().write([array[last:] for array in batch])

    def finish(self, statistics: np.ndarray) -> Iterator[bytes]:
        """The last record. A spool is read only by block, and has none."""
        if self.rows_left:
            raise ValueError("the header promises more rows")
        yield from self.seal_next(encode_array(statistics.astype(np.float64)))


def _encode_names(
    category_names: Sequence[Sequence[str] | pa.Array | None], reading: Reading
) -> memoryview:
    lengths, texts, arrays = [], [], []
    for names in category_names:
        if names is not None:
            array = names if isinstance(names, pa.Array) else pa.array(names, pa.large_string())
            array = array.cast(pa.large_string())
            arrays.append(array)
            _, offsets, text = array.buffers()
            ends = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
            lengths.append(np.diff(ends).astype("<u4").view(np.uint8))
            texts.append(np.frombuffer(text, np.uint8)[ends[0] : ends[-1]])
    texts.append(np.frombuffer(reading.encode(), np.uint8))
    count, used = sum(map(len, lengths)) // 4, sum(map(len, lengths + texts))
    # The record's size is public, so it follows from the public count unless the names are long.
    size = NAMES_BASE_SIZE + BYTES_PER_NAME * count
    while size < used:
        size *= 2
    if size + KEY_SIZE * count > MAX_NAMES_SIZE:
        raise UnsupportedError(
            f"The category names take more than {MAX_NAMES_SIZE >> 30} GiB. "
            "Pass --id or --drop for columns of ids or free text."
        )
    record = np.zeros(size + KEY_SIZE * count, np.uint8)
    np.concatenate(lengths + texts, out=record[:used])
    keys = record[size:].view(_KEY)
    for array in arrays:
        _fill_keys(keys[: len(array)], array)
        keys = keys[len(array) :]
    return record.data


def _fill_keys(keys: np.ndarray, names: pa.Array) -> None:
    """As `is_ordered` and `ranks_of` would, without making Python objects of all the names."""
    for start in range(0, len(names), _BATCH_NAMES):
        texts = names.slice(start, _BATCH_NAMES).cast(pa.large_binary()).to_numpy(False)
        keys["hash"][start : start + _BATCH_NAMES] = list(map(hash_id, texts))
    keys["rank"] = codes = np.arange(len(names), dtype=np.uint32)
    is_named = pc.not_equal(names, "")
    named = names.filter(is_named)
    if pc.any(pc.greater(named[:-1], named[1:])).as_py():
        keys["rank"] |= ORDERED
    elif all(
        pc.all(pc.match_substring_regex(x, f"^{NUMBER}$")).as_py() for x in (named[:9], named)
    ):
        values = pc.if_else(is_named, names, "inf").cast(pa.float64())
        keys["rank"][values.to_numpy().argsort(kind="stable")] = codes


def decode_names(
    plain: bytes, header: Header, only: Collection[int] | None = None
) -> CategoryNames:
    """With `only`, the columns at other indices get None."""
    counts = [column.categories or 0 for column in header.columns]
    lengths = np.frombuffer(plain, "<u4", sum(counts))
    ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]) + lengths.nbytes
    decode_reading(plain, header)  # It checks where the names end, and what follows them.
    return tuple(
        _column_names(plain, ends[first : last + 1].tolist(), header, index)
        if last > first and (only is None or index in only)
        else None
        for index, (first, last) in enumerate(pairwise(accumulate(counts, initial=0)))
    )


def decode_reading(plain: bytes, header: Header) -> Reading:
    """What the names record has after the names."""
    lengths = np.frombuffer(plain, "<u4", sum(column.categories or 0 for column in header.columns))
    end = lengths.nbytes + int(lengths.sum(dtype=np.int64))
    stop = keys_start(header)
    if end > stop or (header.version == 1 and plain.count(0, end, stop) != stop - end):
        raise malformed("category names")
    return Reading.decode(plain[end:stop])


def _column_names(plain: bytes, ends: list[int], header: Header, index: int) -> tuple[str, ...]:
    try:
        names = tuple(plain[start:end].decode() for start, end in pairwise(ends))
    except UnicodeDecodeError:
        raise malformed("category names") from None
    if header.version == 1:
        valid = all(first < second for first, second in pairwise(names))
    else:
        valid = len(set(names)) == len(names)
    if not valid or header.columns[index].category_names not in (None, names):
        raise malformed("category names")
    return names
