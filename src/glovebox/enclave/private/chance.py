"""The random choices of a private run: its batches and its noise."""

import math

import numpy as np

from glovebox.core.types import Array, DType
from glovebox.enclave.randomness import Generator

# Released values are whole multiples of the noise's deviation over this.
GRID = 16
_PAIRS = 8192


class Chance:
    def __init__(self) -> None:
        self._generator = Generator()
        self._normals = np.empty(0)

    def uniform(self, count: int, dtype: DType) -> Array:
        """In [0, 1)."""
        width, digits = dtype.itemsize, np.finfo(dtype).nmant + 1
        words = self._generator.integers(count, f"u{width}") >> (8 * width - digits)
        found: Array = words.view(f"i{width}").astype(dtype) * 2.0**-digits
        return found

    def normal(self, count: int) -> Array:
        """By Marsaglia's polar method. The tails come of tiny inputs, which keep all their bits."""
        parts = [self._normals]
        have = len(self._normals)
        while have < count:
            pairs = self._generator.integers(2 * _PAIRS, np.int64).reshape(2, -1) * 2.0**-63
            squares = pairs[0] * pairs[0] + pairs[1] * pairs[1]
            (inside,) = ((squares < 1) & (squares > 0)).nonzero()
            squares = squares.take(inside)
            scales = np.sqrt(np.log(squares) * -2 / squares)
            parts += [pairs[0].take(inside) * scales, pairs[1].take(inside) * scales]
            have += 2 * len(inside)
        pool = np.concatenate(parts) if len(parts) > 1 else self._normals
        self._normals = pool[count:]
        return pool[:count]

    def noisy(self, sums: Array, deviation: float) -> Array:
        """sums + Gaussian noise, rounded to a grid that does not depend on the sums.

        A plain floating-point sum would keep traces of its terms in its last bits. Here every
        result is a whole number of steps, and any sum can give any such number.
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

    def sample(self, rows: int, rate: float, room: int) -> Array:
        """Each of range(rows) with probability `rate`, in a multiple of `room` places.

        Empty places hold -1. A row's place is random, and so tells nothing of the other rows: a
        kernel may round differently from one place to the next, and a program could magnify that.
        """
        chosen = np.arange(rows) if rate == 1 else self._skip_through(rows, rate, room + 1)
        places = np.full(room * max(1, -(-len(chosen) // room)), -1)
        order = self._generator.integers(len(places), np.int64).argsort()
        places[order[: len(chosen)]] = chosen
        return places

    def _skip_through(self, rows: int, rate: float, count: int) -> Array:
        """The gaps between chosen rows are geometric, so the work does not grow with `rows`."""
        found = np.array([-1.0])
        while found[-1] < rows:
            fractions = ((self._generator.integers(count, np.int64) & (2**63 - 1)) + 0.5) * 2.0**-63
            gaps = np.floor(np.log(fractions) / math.log1p(-rate)) + 1
            found = np.concatenate([found, found[-1] + gaps.cumsum()])
        return found[1 : found.searchsorted(rows)].astype(np.int64)
