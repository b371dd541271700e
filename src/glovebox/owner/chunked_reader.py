"""Decrypts parts of a sealed file on demand, for files too large to open in memory."""

import functools
import math
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from glovebox.errors import IntegrityError
from glovebox.sealed.header import Header, byte_size
from glovebox.sealed.offsets import array_offsets, block_span
from glovebox.sealed.owner_table import CategoryNames, decode_names
from glovebox.sealed.records import CHUNK_SIZE, TAG_SIZE, RecordCipher, decode_array
from glovebox.sealed.table import decode_statistics, view_block


@dataclass(frozen=True)
class LazyArray:
    """An array that is decrypted on demand: `read(start, stop)` gives flat elements, in C order."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]
    # Tells a time of day from a duration, which has the same dtype.
    is_time_of_day: bool = False

    def rows(self, start: int, stop: int) -> np.ndarray:
        """array[start:stop], where a scalar counts as one row."""
        count, *shape = self.shape or (1,)
        stop, row_size = min(stop, count), math.prod(shape)
        return self.read(start * row_size, stop * row_size).reshape(stop - start, *shape)

    @classmethod
    def of(cls, array: np.ndarray) -> "LazyArray":
        flat = array.reshape(-1)
        return cls(array.shape, array.dtype, lambda start, stop: flat[start:stop])

    @classmethod
    def in_parts(
        cls, shape: tuple[int, ...], dtype: np.dtype, part: Callable[[int], np.ndarray], size: int
    ) -> "LazyArray":
        """`part(index)` gives the next `size` flat elements, or the rest."""
        return cls(shape, dtype, functools.partial(_elements, part, size, dtype))

    def whole(self) -> np.ndarray:
        return self.read(0, math.prod(self.shape)).reshape(self.shape)


class _RandomAccessFile:
    def __init__(self, stream: BinaryIO) -> None:
        self._file = open(os.dup(stream.fileno()), "rb")  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self._file.close)

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def require_size(self, size: int) -> None:
        if (found := self._file.seek(0, os.SEEK_END)) < size:
            raise IntegrityError("The file is cut short. Copy it again.")
        if found > size:
            raise IntegrityError("The file has bytes after its end. Get a fresh copy.")


def lazy_arrays(header: Header, stream: BinaryIO, key: bytes) -> dict[str, LazyArray]:
    """The arrays of a result or checkpoint. Their elements are authenticated when read."""
    file, cipher = _RandomAccessFile(stream), RecordCipher(header, key)
    offsets, step = array_offsets(header), CHUNK_SIZE + TAG_SIZE
    file.require_size(offsets[-1])

    @functools.lru_cache(min(len(header.arrays), 64))
    def chunk(index: int, part: int) -> np.ndarray:
        start = offsets[index] + part * step
        sealed = file.read(start, min(step, offsets[index + 1] - start))
        return decode_array(cipher.open_chunk(index, part, sealed), specs[index].dtype, (-1,))

    specs, arrays = header.arrays, {}
    for index, spec in enumerate(specs):
        if not byte_size(spec):
            chunk(index, 0)  # An empty array is never read, so authenticate it now.
        dtype = np.dtype(spec.dtype)
        part = functools.partial(chunk, index)
        size = CHUNK_SIZE // dtype.itemsize
        arrays[spec.name] = LazyArray.in_parts(spec.shape, dtype, part, size)
    return arrays


def lazy_columns(
    header: Header, stream: BinaryIO, key: bytes, cache_bytes: int
) -> tuple[dict[str, LazyArray], CategoryNames]:
    """A table's columns, whose elements are authenticated when read, and its category names.

    Each block holds every column, so the last `cache_bytes` of blocks stay decrypted.
    """
    file, cipher = _RandomAccessFile(stream), RecordCipher(header, key)
    end, last = sum(block_span(header, header.blocks - 1)), header.records - 1
    file.require_size(end + cipher.sealed_size(last))
    decode_statistics(cipher.open(last, file.read(end, cipher.sealed_size(last))))
    first = cipher.open(0, file.read(len(header.raw), cipher.sealed_size(0)))
    names = decode_names(first, header)

    @functools.lru_cache(cache_bytes // header.record_size(1) + 2)
    def block(index: int) -> bytes:
        return cipher.open(1 + index, file.read(*block_span(header, index)))

    def part(position: int, index: int) -> np.ndarray:
        return view_block(block(index), header, [position])[0].reshape(-1)

    arrays = {}
    for position, column in enumerate(header.columns):
        size, dtype = header.block_rows * math.prod(column.shape), np.dtype(column.dtype)
        shape, own = (header.rows, *column.shape), functools.partial(part, position)
        arrays[column.name] = LazyArray.in_parts(shape, dtype, own, size)
    return arrays, names


def _elements(
    part: Callable[[int], np.ndarray], size: int, dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    """Elements `start` to `stop` of an array that comes in parts of `size`."""
    found, done = np.empty(stop - start, dtype), start
    while done < stop:
        values = part(done // size)[done % size :][: stop - done]
        found[done - start :][: len(values)] = values
        done += len(values)
    return found
