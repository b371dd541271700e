"""One run of DP-SGD: sample, clip, sum, add noise, update."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.secret import type_of
from glovebox.core.types import Array, TensorType
from glovebox.enclave.dp import accountant, programs
from glovebox.enclave.dp.chance import DPSampler
from glovebox.enclave.dp.clipping import rounded
from glovebox.enclave.dp.recipe import PerExampleProgram
from glovebox.enclave.executor import Frame
from glovebox.enclave.memory import Lease, Pool, Reservation, probe
from glovebox.enclave.policy import Label
from glovebox.enclave.store import OVERHEAD, Store, Stream
from glovebox.ops.random import Normal

# A batch has room for so many deviations above its expected size, so that steps take equal work.
_DEVIATIONS = 5
_FEATURED_ROWS = 2048
# The temporary arrays behind one random number.
_BYTES_PER_DRAW = 48


class DPParams(NamedTuple):
    """What the host asks for. Each step takes each row with probability `rate`."""

    epsilon: float
    delta: float
    clip_norm: float
    rate: float
    steps: int


class Run(Stream):
    """Making one plans it and takes its memory, but reads no row.

    `arrays` are the stored numbers of the rows to train on, then whole columns. `room` is about
    how many bytes a part of a batch may take, and the features of all rows.
    """

    def __init__(
        self,
        recipe: PerExampleProgram,
        terms: DPParams,
        label: Label,
        arrays: Sequence[Array],
        constants: Sequence[Array],
        store: Store,
        room: int,
    ) -> None:
        self.recipe, self.terms, self.label, self.steps_left = recipe, terms, label, terms.steps
        self._stop = store.stop
        self._arrays, self._constants, self._rows = list(arrays), constants, len(arrays[0])
        source = programs.Rows(recipe.row, [TensorType(x.shape, x.dtype) for x in arrays], True)
        types = [recipe.types[value] for value in recipe.features]
        self._features = [TensorType((self._rows, *type.shape), type.dtype) for type in types]
        self._featuring, size = None, sum(type.nbytes for type in self._features)
        if 0 < size <= room and terms.rate * terms.steps > 1:
            rows = min(self._rows, _FEATURED_ROWS)
            if (featuring := programs.featuring(recipe, source, rows)).bytes <= room:
                self._featuring, self._features_lease = (
                    featuring,
                    store.lease(size + featuring.bytes),
                )
                source = programs.Rows(recipe.features, self._features, False)

        expected = terms.rate * self._rows
        spread = math.sqrt(expected * (1 - terms.rate))
        wanted = min(self._rows, math.ceil(expected + _DEVIATIONS * spread) + _DEVIATIONS)
        self._summing = programs.Summing(recipe, source, rounded(wanted), terms.clip_norm)
        parts = min(wanted, -(-self._summing.bytes // room))
        if parts > 1:
            rows = rounded(-(-wanted // parts))
            self._summing = programs.Summing(recipe, source, rows, terms.clip_norm)
        self._places = -(-wanted // self._summing.rows) * self._summing.rows
        self._updating = programs.updating(recipe)
        # Noise takes a few temporary arrays of the size of the sum.
        noise = 6 * type_of(self._summing.clipped.total).nbytes + 32 * self._places
        draws = _BYTES_PER_DRAW * self._summing.largest_draw
        self.results = [recipe.types[output] for output in recipe.new_state + recipe.figures]
        figures = sum(type.nbytes for type in self.results[recipe.states :])
        self._scratch = self._summing.bytes + self._updating.bytes + noise + draws + figures
        # Results have a pool of their own, with room for the last request's and the next one's.
        self.pool = Pool(store.pool)
        room = 2 * sum(type.nbytes + OVERHEAD for type in self.results)
        # The memory that this run keeps in use.
        self.held: list[Lease | Reservation | None] = [
            store.lease(self._scratch),
            Reservation(self.pool, room),
        ]

        self.noise = accountant.calibrate(terms.epsilon, terms.rate, terms.steps, terms.delta)
        reach = terms.clip_norm * (1 + self._summing.clipped.error(self._places))
        self._deviation, self._expected = self.noise * reach, expected
        self._chance = DPSampler()
        self._batches = self._chance.batches(self._rows, terms.rate, self._places)

    def probe(self) -> None:
        """Raise MemoryError now, if the system would in the next steps."""
        features = sum(type.nbytes for type in self._features)
        probe(self._scratch + (features + self._featuring.bytes if self._featuring else 0))

    def advance(self, steps: int, state: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The state after so many steps, which has no label, and the figures, which have."""
        self._make_features()
        summing = self._summing.begin(self._stop, [*self._arrays, *self._constants])
        updating = self._updating.begin(self._stop, self._constants, state)
        total, *figures = (np.zeros_like(output) for output in summing.outputs)
        with np.errstate(all="ignore"):
            for _ in range(steps):
                total.fill(0)
                for part in next(self._batches).reshape(-1, self._summing.rows):
                    self._fill(summing, part, updating.slots)
                    summing.step()
                    for sums, more in zip((total, *figures), summing.outputs, strict=True):
                        sums += more
                noisy = self._chance.noisy(total, self._deviation)
                np.divide(noisy, self._expected, out=updating.slots[-1])
                updating.step()
                updating.carry()
            types = [self.recipe.types[value] for value in self.recipe.figures]
            figures = [x.astype(type.dtype) for x, type in zip(figures, types, strict=True)]
        return updating.slots[:-1], figures

    def _fill(self, summing: Frame, places: Array, state: Sequence[Array]) -> None:
        slots = iter(summing.slots)
        next(slots)[...] = places
        for read in self._summing.reads:
            next(slots)[...] = state[read]
        for op, slot in zip(self._summing.draws, slots, strict=True):
            chance, size = self._chance, slot.size
            drawn = (
                chance.normal(size) if isinstance(op, Normal) else chance.uniform(size, slot.dtype)
            )
            slot[...] = drawn.reshape(slot.shape)

    def _make_features(self) -> None:
        if self._featuring is None:
            return
        frame = self._featuring.begin(self._stop, [*self._arrays, *self._constants])
        features, (places,) = [np.empty(*type) for type in self._features], frame.slots
        for start in range(0, self._rows, len(places)):
            places[...] = np.arange(start, start + len(places))
            frame.step()
            for whole, part in zip(features, frame.outputs, strict=True):
                whole[start : start + len(part)] = part[: self._rows - start]
        self._arrays, self._featuring = features, None
