"""Gaussian noise on a grid, and the other random numbers that the host must not predict."""

import numpy as np

from glovebox.core import native
from glovebox.core.expr import placeholder
from glovebox.core.types import FLOAT64, Array, TensorType
from glovebox.enclave.dp.programs import PlannedStep
from glovebox.enclave.randomness import Generator
from glovebox.enclave.stopping import Stop
from glovebox.primitives.elementwise import rint

if native.kernels() is None:  # An enclave that has the core does not load this.
    from glovebox.enclave.dp.numpy_noise import box_muller

# Released values are whole multiples of the noise's standard deviation divided by this.
GRID = 16


class NoiseSource(PlannedStep):
    """For sums of `size` elements. It is constant-time under every grant."""

    def __init__(self, size: int) -> None:
        sums, normal = (placeholder(TensorType((size,), FLOAT64)) for _ in range(2))
        step = placeholder(TensorType((), FLOAT64))
        whole = rint(scaled := sums * (1 / step))
        # The noise is added to the exact remainder, so a large sum costs it none of its digits.
        whole += rint(scaled - whole + GRID * normal)
        # The sign of a zero would tell on which side of it the sum lay. Adding 0 drops it.
        super().__init__([(whole + 0.0) * step], [], [sums, normal, step], 2)
        self.bytes += 4 * 8 * size  # The temporary arrays behind the normal values.
        self._generator = Generator()

    def words(self, count: int, width: int) -> Array:
        """Signed integers of `width` bytes, uniform over all their values."""
        return self._generator.integers(count, f"i{width}")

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
        inputs = [sums, self.normal(len(sums)), np.array(deviation / GRID)]
        return self.begin(Stop(), inputs).outputs[0]
