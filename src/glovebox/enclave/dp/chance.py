"""The random choices of a private run: its batches and its noise."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from glovebox.core import native
from glovebox.core.types import Array, DType
from glovebox.enclave.randomness import Generator

# Released values are whole multiples of the noise's deviation over this.
GRID = 16
_PLACES_AT_ONCE = 1 << 14


def box_muller(words: Array, out: Array) -> None:
    """Random words to standard normal values. Small words give the tails, and lose no bits."""
    sizes, turns = words.reshape(2, -1)
    radii = np.sqrt(-2 * np.log((sizes + 0.5) * 2.0**-64))
    angles = (((turns >> 12) + 0.5) * 2.0**-52 - 0.5) * math.pi
    out.reshape(2, -1)[...] = radii * [np.cos(angles) * (1 - 2.0 * (turns & 1)), np.sin(angles)]


class DPSampler:
    def __init__(self) -> None:
        self._generator = Generator()

    def uniform(self, count: int, dtype: DType) -> Array:
        """In [0, 1)."""
        width, digits = dtype.itemsize, np.finfo(dtype).nmant + 1
        words = self._generator.integers(count, f"u{width}") >> (8 * width - digits)
        found: Array = words.view(f"i{width}").astype(dtype) * 2.0**-digits
        return found

    def normal(self, count: int) -> Array:
        words = self._generator.integers(count + count % 2, np.uint64)
        values, kernels = np.empty(len(words)), native.kernels()
        (kernels.normal if kernels else box_muller)(words, values)
        return values[:count]

    def noisy(self, sums: Array, deviation: float) -> Array:
        """sums + Gaussian noise, rounded to a grid that does not depend on the sums.

        A plain floating-point sum would keep traces of its terms in its last bits. Here every
        result is a whole number of steps, and neighbouring sums can give the same ones.
        """
        step = deviation / GRID
        scaled = sums * (1 / step)
        whole = np.rint(scaled)
        # The exact remainder meets the noise, so a large sum costs the noise none of its digits.
        scaled -= whole
        scaled += GRID * self.normal(len(sums))
        whole += np.rint(scaled)
        whole += 0.0  # The sign of a zero would tell on which side of it the sum lay.
        found: Array = whole * step
        return found

    def batches(self, rows: int, rate: float, room: int) -> Iterator[Array]:
        """Each has each of range(rows) with probability `rate`, in a multiple of `room` places.

        Empty places hold -1. A row's place is random, and so tells nothing of the other rows: a
        kernel may round differently from one place to the next, and a program could magnify that.
        """
        steps = max(1, _PLACES_AT_ONCE // room)
        while True:
            chosen = self._skip_through(steps * rows, rate, steps * room)
            ends = chosen.searchsorted(rows * np.arange(steps + 1)).tolist()
            chosen %= rows
            for (start, end), order in zip(pairwise(ends), self._orders(steps, room), strict=True):
                if end - start > room:
                    (order,) = self._orders(1, -((start - end) // room) * room)
                places = np.full(len(order), -1)
                places[order[: end - start]] = chosen[start:end]
                yield places

    def _orders(self, count: int, length: int) -> Array:
        return self._generator.integers(count * length, np.int64).reshape(count, -1).argsort()

    def _skip_through(self, rows: int, rate: float, count: int) -> Array:
        """The gaps between chosen rows are geometric, so the work does not grow with `rows`."""
        if rate == 1:
            return np.arange(rows)
        found = np.array([-1.0])
        while found[-1] < rows:
            fractions = ((self._generator.integers(count, np.int64) & (2**63 - 1)) + 0.5) * 2.0**-63
            gaps = np.floor(np.log(fractions) / math.log1p(-rate)) + 1
            found = np.concatenate([found, found[-1] + gaps.cumsum()])
        return found[1 : found.searchsorted(rows)].astype(np.int64)
