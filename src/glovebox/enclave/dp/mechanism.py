"""The one mechanism: clip each row's vector, sum, and add Gaussian noise. Here, over sampled rows.

Its user plans it, leases its `scratch`, calibrates it and pays for it, in that order, so that
whatever can refuse comes before the debit. No row is read until then.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core import native
from glovebox.core.types import Array
from glovebox.enclave import policy
from glovebox.enclave.dp import accountant, persons
from glovebox.enclave.dp.clipping import rounded
from glovebox.enclave.dp.noise import NoiseSource
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.dp.programs import ClippedSum
from glovebox.enclave.dp.rows import RowSource
from glovebox.enclave.executor import Frame
from glovebox.enclave.store import Store, Value
from glovebox.errors import PolicyError
from glovebox.primitives.random import Normal

# The most bytes for one microbatch, for a cache of all rows, and for the rows fetched ahead.
_MAX_WORKING_BYTES = 64 << 20


def add_microbatch(
    step: ClippedSum,
    frame: Frame,
    noise: NoiseSource,
    rows: Sequence[Array],
    parameters: Sequence[Array] = (),
) -> None:
    """Add to the frame's sums. `rows` are the indices and the values, which padding may lack."""
    slots = iter(frame.slots[len(frame.outputs) :])
    for x, slot in zip(rows, slots, strict=False):
        slot[: len(x)], slot[len(x) :] = x.reshape(len(x), slot.shape[1]), 0
    for op, slot in zip(step.draws, slots, strict=False):
        size = slot.size
        drawn = noise.normal(size) if isinstance(op, Normal) else noise.words(size, slot.itemsize)
        slot[...] = drawn.reshape(slot.shape)
    for read, slot in zip(step.reads, slots, strict=True):
        slot[...] = parameters[read]
    frame.step()
    frame.carry()


class DPParams(NamedTuple):
    """Epsilon and delta are for all the steps. Each step takes each row with probability `rate`."""

    epsilon: float
    delta: float
    clip_norm: float
    rate: float
    steps: int


class Mechanism:
    """Works on the `rows` of whole `columns` of one table. The `constants` are public."""

    def __init__(
        self,
        example: PerExampleProgram,
        params: DPParams,
        rows: Array,
        columns: Sequence[Value],
        constants: Sequence[Array],
        store: Store,
    ) -> None:
        self.example, self.params, self.label = example, params, columns[0].label
        self.constants, self.rows, self.stop = constants, len(rows), store.stop
        self._steps_left = self._steps_due = 0
        limit = min(_MAX_WORKING_BYTES, store.pool.limit // 8)
        guarded = policy.is_guarded(self.label) and native.kernels() is not None
        arrays, reused = [column.array for column in columns], params.rate * params.steps > 1
        room = min(limit, store.pool.free // 4)
        self._source = RowSource(example, rows, arrays, guarded, reused, room)

        def plan(size: int) -> ClippedSum:
            return ClippedSum(
                example, self._source.values, rounded(size), params.clip_norm, guarded
            )

        # A batch that would pass the limit is summed in equal microbatches.
        capacity = accountant.capacity(self.rows, params.rate, params.steps, params.delta)
        self._sum = plan(capacity)
        if (parts := min(capacity, -(-self._sum.bytes // limit))) > 1:
            self._sum = plan(-(-capacity // parts))
        self._slots = -(-capacity // self._sum.rows) * self._sum.rows
        numbers = persons.numbers_of(store, self.label)
        self._source.reserve(params.rate, params.steps, self._slots, self._sum.rows, store, numbers)
        self._noise = NoiseSource(self._sum.clipped.total.size)
        brief = self._source.scratch, self._noise.bytes, self._sum.draw_bytes
        exact = sum(example.types[value].nbytes for value in example.exact)
        self.scratch = self._sum.bytes + max(brief) + exact

    def calibrate(self) -> float:
        """Set the noise, and return its multiplier. Raises PolicyError if none is enough."""
        epsilon, delta, clip_norm, rate, steps = self.params
        multiplier = accountant.calibrate(epsilon, rate, steps, delta)
        sensitivity = clip_norm * (1 + self._sum.clipped.error(self._slots // self._sum.rows))
        self._deviation = multiplier * sensitivity
        return multiplier

    def pay(self) -> None:
        """Debit the grant for all the steps. Until then, there are none to take."""
        policy.authorize_private(self.label, self.params.epsilon, self.params.delta, debit=True)
        self._steps_left = self.params.steps

    def require_steps(self, steps: int) -> None:
        if not 0 < steps <= self._steps_left:
            raise PolicyError(f"this private run has {self._steps_left} steps left; start another")

    def spend(self, steps: int) -> None:
        """Give so many steps to the next `run`. They are gone, however that ends."""
        self.require_steps(steps)
        self._steps_left, self._steps_due = self._steps_left - steps, steps

    def run(self, parameters: Sequence[Array], release: Callable[[Array], None]) -> list[Array]:
        """Give each step's flat noisy sum to `release`, which may overwrite the `parameters`.

        Returns the exact sums over all these steps, which must keep the label.
        """
        steps, self._steps_due = self._steps_due, 0
        self._source.prepare(self.constants)
        sums = [np.zeros(())] * (1 + len(self.example.exact))
        frame = self._sum.begin(self.stop, self.constants, sums)
        total, *exact = frame.slots[: len(sums)]
        for _ in range(steps):
            total.fill(0)
            for microbatch in self._source.batch():
                add_microbatch(self._sum, frame, self._noise, microbatch, parameters)
            with np.errstate(all="ignore"):
                release(self._noise.add_noise(total, self._deviation))
        return [x.copy() for x in exact]
