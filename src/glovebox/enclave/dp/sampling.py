"""Poisson sampling: each batch takes each row independently, with one probability."""

import math

from glovebox.core.expr import placeholder
from glovebox.core.types import FLOAT64, INT64, Array, TensorType
from glovebox.enclave.dp.programs import PlannedStep
from glovebox.enclave.randomness import Generator
from glovebox.enclave.stopping import Stop
from glovebox.primitives.elementwise import floor, log
from glovebox.primitives.order import Sort
from glovebox.primitives.reduce import Cumsum
from glovebox.primitives.select import where


class Sampler(PlannedStep):
    """Draws `steps` batches at once, each padded with -1 to its `slots`, or else cut to them.

    A row's slot is random, and so tells nothing of the other rows: a kernel may round differently
    from one slot to the next, and a program could magnify that.
    """

    def __init__(self, rows: int, rate: float, steps: int, slots: int, guarded: bool) -> None:
        words, keys = (placeholder(TensorType((steps, slots), INT64)) for _ in range(2))
        # The gaps between chosen rows are geometric. Each slot draws one, needed or not.
        fractions = ((words & (2**63 - 1)).astype(FLOAT64) + 0.5) * 2.0**-63
        gaps = floor(log(fractions) * (1 / math.log1p(-rate) if rate < 1 else 0)) + 1
        ends = Cumsum(1)(gaps)
        chosen = where(ends <= rows, ends - 1, -1).astype(INT64)
        super().__init__([Sort(1)(chosen, keys)], [], [words, keys], 2 * guarded)
        self.bytes += 16 * words.size
        self._generator, self._shape = Generator(), (2, steps, slots)

    def draw(self, stop: Stop) -> Array:
        """Row indices, int64 [steps, slots]."""
        words = self._generator.integers(math.prod(self._shape), INT64).reshape(self._shape)
        return self.begin(stop, list(words)).outputs[0]
