"""The columns of a spool, as arrays that the writers can read a part at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from glovebox.owner.chunked_reader import LazyArray
from glovebox.owner.schemas.spool import BatchSpool


class _Cursor:
    """Reads one column's elements. It is quick in order, and otherwise starts again."""

    # The batch that was read last, as flat elements, and the position of its first.
    _part: np.ndarray
    _start: int

    def __init__(self, spool: BatchSpool, index: int, dtype: np.dtype) -> None:
        self._spool, self._index, self._dtype = spool, index, dtype
        self._rewind()

    def read(self, start: int, stop: int) -> np.ndarray:
        if start < self._start:
            self._rewind()
        found, done = np.empty(stop - start, self._dtype), start
        while done < stop:
            while done >= self._start + len(self._part):
                self._start += len(self._part)
                (batch,) = next(self._batches)
                is_plain = isinstance(batch, np.ndarray)
                self._part = batch.ravel() if is_plain else batch.to_numpy(zero_copy_only=False)
            values = self._part[done - self._start : stop - self._start]
            found[done - start :][: len(values)] = values
            done += len(values)
        return found

    def _rewind(self) -> None:
        self._batches: Iterator[list[Any]] = self._spool.read([self._index])
        self._start, self._part = 0, np.empty(0, self._dtype)


def spooled(spool: BatchSpool, index: int, shape: tuple[int, ...], dtype: np.dtype) -> LazyArray:
    """A column of texts has the dtype `object`."""
    return LazyArray(shape, dtype, _Cursor(spool, index, dtype).read)
