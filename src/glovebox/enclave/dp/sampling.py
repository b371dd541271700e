"""Poisson sampling: each batch takes each row, or person, independently, with one probability."""

import math

from glovebox.core.expr import Expr, placeholder
from glovebox.core.types import FLOAT64, INT32, INT64, Array, TensorType
from glovebox.enclave.dp.programs import PlannedStep, uniform
from glovebox.enclave.randomness import Generator
from glovebox.enclave.stopping import Stop
from glovebox.primitives.elementwise import floor, log
from glovebox.primitives.index import gather
from glovebox.primitives.order import Argsort, Sort
from glovebox.primitives.reduce import Cumsum, SegmentScan
from glovebox.primitives.select import mask, where
from glovebox.primitives.shape import concatenate


class Sampler(PlannedStep):
    """Draws `steps` batches at once, each padded with -1 to its `slots`, or else cut to them.

    A row's slot is random, and so tells nothing of the other rows: a kernel may round differently
    from one slot to the next, and a program could magnify that.
    """

    def __init__(
        self, rows: int, rate: float, steps: int, slots: int, guarded: bool, *numbers: Array
    ) -> None:
        """Given the rows' person `numbers`, it samples persons, and takes one row of each."""
        self._generator, self._numbers = Generator(), numbers
        self._shape = (2 + len(numbers), steps, slots)
        inputs = [placeholder(TensorType((steps, slots), INT64)) for _ in range(self._shape[0])]
        # The gaps between chosen rows are geometric. Each slot draws one, needed or not.
        fractions = ((inputs[0] & (2**63 - 1)).astype(FLOAT64) + 0.5) * 2.0**-63
        gaps = floor(log(fractions) * (1 / math.log1p(-rate) if rate < 1 else 0)) + 1
        ends = Cumsum(1)(gaps)
        chosen = where(ends <= rows, ends - 1, -1).astype(INT64)
        if numbers:
            inputs.append(placeholder(TensorType((rows,), INT32)))
            chosen = _one_row_each(chosen, *inputs[2:])
        super().__init__([Sort(1)(chosen, inputs[1])], [], inputs, len(inputs) * guarded)
        self.bytes += 8 * math.prod(self._shape)

    def draw(self, stop: Stop) -> Array:
        """Row indices, int64 [steps, slots]."""
        words = self._generator.integers(math.prod(self._shape), INT64).reshape(self._shape)
        return self.begin(stop, [*words, *self._numbers]).outputs[0]


def _one_row_each(places: Expr, words: Expr, numbers: Expr) -> Expr:
    """With the rows sorted by person, a person's last place gives a random row. Others give -1."""
    ordered = Sort(0)(numbers, numbers)
    kept, changes = ordered >= 0, ordered[1:] != ordered[:-1]
    so_far = SegmentScan(0, "sum")(kept.astype(INT32), concatenate([kept[:1], changes]))
    sizes = gather(mask(so_far, concatenate([changes, kept[-1:]])), places)
    back = (uniform(words, FLOAT64) * sizes.astype(FLOAT64)).astype(INT64)
    return where(sizes > 0, gather(Argsort(0)(numbers), places - back), -1)
