"""The one mechanism: sample rows, clip each row's vector, sum, and add Gaussian noise.

Its user plans it, leases its `scratch`, calibrates it and pays for it, in that order, so that
whatever can refuse comes before the debit. No row is read until then.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.expr import type_of
from glovebox.core.types import Array, TensorType
from glovebox.enclave import policy
from glovebox.enclave.dp import accountant, sampling
from glovebox.enclave.dp.clipping import rounded
from glovebox.enclave.dp.noise import NoiseSource
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.dp.programs import ClippedSum, RowLookup, plan_features
from glovebox.enclave.executor import Frame
from glovebox.enclave.memory import probe
from glovebox.enclave.store import Store, Value
from glovebox.errors import PolicyError
from glovebox.primitives.random import Normal

# The most bytes for one microbatch, and for the cached features of all rows.
_MAX_WORKING_BYTES = 64 << 20
_FEATURE_ROWS_AT_ONCE = 2048
# The temporary arrays behind one random number.
_BYTES_PER_DRAW = 48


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
        self._arrays = [rows, *(column.array for column in columns)]
        self._steps_left = self._steps_due = 0
        limit = min(_MAX_WORKING_BYTES, store.pool.limit // 8)
        lookup = RowLookup(example.row, [TensorType(x.shape, x.dtype) for x in self._arrays], True)

        # If rows will be used more than once, cache what no step changes.
        types = [example.types[value] for value in example.features]
        self._features = [TensorType((self.rows, *type.shape), type.dtype) for type in types]
        self._feature_step, size = None, sum(type.nbytes for type in self._features)
        if 0 < size <= limit and params.rate * params.steps > 1:
            step = plan_features(example, lookup, min(self.rows, _FEATURE_ROWS_AT_ONCE))
            if step.bytes <= limit:
                self._feature_step, self._features_lease = step, store.lease(size + step.bytes)
                lookup = RowLookup(example.features, self._features, False)

        # A batch that would pass the limit is summed in equal microbatches.
        capacity = sampling.capacity(self.rows, params.rate)
        self._sum = ClippedSum(example, lookup, rounded(capacity), params.clip_norm)
        if (parts := min(capacity, -(-self._sum.bytes // limit))) > 1:
            self._sum = ClippedSum(
                example, lookup, rounded(-(-capacity // parts)), params.clip_norm
            )
        self._slots = -(-capacity // self._sum.rows) * self._sum.rows
        self._batches = sampling.batches(self.rows, params.rate, self._slots)
        self._noise = NoiseSource()
        # Noise takes a few temporary arrays of the size of the sum.
        noise = 6 * type_of(self._sum.clipped.total).nbytes + 32 * self._slots
        exact = sum(example.types[value].nbytes for value in example.exact)
        self.scratch = self._sum.bytes + noise + _BYTES_PER_DRAW * self._sum.largest_draw + exact

    def calibrate(self) -> float:
        """Set the noise, and return its multiplier. Raises PolicyError if none is enough."""
        epsilon, delta, clip_norm, rate, steps = self.params
        multiplier = accountant.calibrate(epsilon, rate, steps, delta)
        sensitivity = clip_norm * (1 + self._sum.clipped.error(self._slots))
        self._deviation = multiplier * sensitivity
        return multiplier

    def probe(self, extra: int) -> None:
        """Raise MemoryError now, if the system would in steps that take `extra` bytes more."""
        if self._feature_step:
            extra += self._feature_step.bytes + sum(type.nbytes for type in self._features)
        probe(self.scratch + extra)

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
        self._cache_features()
        frame = self._sum.begin(self.stop, [*self._arrays, *self.constants])
        total, *exact = (np.zeros_like(output) for output in frame.outputs)
        with np.errstate(all="ignore"):
            for _ in range(steps):
                total.fill(0)
                for microbatch in next(self._batches).reshape(-1, self._sum.rows):
                    self._fill(frame, microbatch, parameters)
                    frame.step()
                    for sums, more in zip((total, *exact), frame.outputs, strict=True):
                        sums += more
                release(self._noise.add_noise(total, self._deviation))
            types = [self.example.types[value] for value in self.example.exact]
            return [x.astype(type.dtype) for x, type in zip(exact, types, strict=True)]

    def _fill(self, frame: Frame, indices: Array, parameters: Sequence[Array]) -> None:
        slots = iter(frame.slots)
        next(slots)[...] = indices
        for read in self._sum.reads:
            next(slots)[...] = parameters[read]
        for op, slot in zip(self._sum.draws, slots, strict=True):
            noise, size = self._noise, slot.size
            drawn = (
                noise.normal(size) if isinstance(op, Normal) else noise.uniform(size, slot.dtype)
            )
            slot[...] = drawn.reshape(slot.shape)

    def _cache_features(self) -> None:
        if self._feature_step is None:
            return
        frame = self._feature_step.begin(self.stop, [*self._arrays, *self.constants])
        features, (indices,) = [np.empty(*type) for type in self._features], frame.slots
        for start in range(0, self.rows, len(indices)):
            indices[...] = np.arange(start, start + len(indices))
            frame.step()
            for whole, part in zip(features, frame.outputs, strict=True):
                whole[start : start + len(part)] = part[: self.rows - start]
        self._arrays, self._feature_step = features, None
