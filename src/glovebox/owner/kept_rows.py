"""Shows only the rows of a result that its mask keeps, without holding the result in memory."""

import math
from dataclasses import replace

import numpy as np

from glovebox.owner.chunked_reader import LazyArray

# The kept rows are counted ahead for stretches of this many rows.
_STRETCH = 1 << 16
# About the most elements that are decrypted at once to pick some of them.
_ELEMENTS = 1 << 20


class KeptRows:
    """The rows at which a boolean array is true."""

    def __init__(self, mask: LazyArray) -> None:
        self._mask = mask
        starts = range(0, mask.shape[0], _STRETCH)
        counts = [np.count_nonzero(mask.rows(start, start + _STRETCH)) for start in starts]
        # How many are kept before each stretch, and in all.
        self._before = np.cumsum([0, *counts])

    def of(self, array: LazyArray) -> LazyArray:
        width = math.prod(array.shape[1:])

        def read(start: int, stop: int) -> np.ndarray:
            if start == stop:
                return np.empty(0, array.dtype)
            rows = self._numbers(start // width, -(-stop // width))
            cuts = np.flatnonzero(np.diff(rows // max(1, _ELEMENTS // width))) + 1
            parts = [
                array.rows(int(run[0]), int(run[-1]) + 1)[run - run[0]]
                for run in np.split(rows, cuts)
            ]
            return np.concatenate(parts).reshape(-1)[start % width :][: stop - start]

        return replace(array, shape=(int(self._before[-1]), *array.shape[1:]), read=read)

    def _numbers(self, start: int, stop: int) -> np.ndarray:
        """Where the kept rows from `start` to `stop` are stored."""
        first, last = self._before.searchsorted([start, stop - 1], "right") - 1
        rows = np.concatenate(
            [
                begin + np.flatnonzero(self._mask.rows(begin, begin + _STRETCH))
                for begin in range(first * _STRETCH, last * _STRETCH + 1, _STRETCH)
            ]
        )
        found: np.ndarray = rows[start - self._before[first] :][: stop - start]
        return found
