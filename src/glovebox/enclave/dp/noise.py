"""Gaussian noise on a grid, and the other random numbers that the host must not predict."""

import math

import numpy as np

from glovebox.core import native
from glovebox.core.types import Array, DType
from glovebox.enclave.randomness import Generator

# Released values are whole multiples of the noise's standard deviation divided by this.
GRID = 16


def box_muller(words: Array, out: Array) -> None:
    """Random words to standard normal values. Small words give the tails, and lose no bits."""
    sizes, turns = words.reshape(2, -1)
    radii = np.sqrt(-2 * np.log((sizes + 0.5) * 2.0**-64))
    angles = (((turns >> 12) + 0.5) * 2.0**-52 - 0.5) * math.pi
    out.reshape(2, -1)[...] = radii * [np.cos(angles) * (1 - 2.0 * (turns & 1)), np.sin(angles)]


class NoiseSource:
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

    def add_noise(self, sums: Array, deviation: float) -> Array:
        """sums + Gaussian noise, rounded to a grid that does not depend on the sums.

        A plain floating-point sum would keep traces of its terms in its last bits. Here every
        result is a whole number of grid steps, and neighbouring sums can give the same ones.
        """
        step = deviation / GRID
        scaled = sums * (1 / step)
        whole = np.rint(scaled)
        # The noise is added to the exact remainder, so a large sum costs it none of its digits.
        scaled -= whole
        scaled += GRID * self.normal(len(sums))
        whole += np.rint(scaled)
        whole += 0.0  # The sign of a zero would tell on which side of it the sum lay.
        found: Array = whole * step
        return found
