"""Measurements: the mechanism over each row once, with no sampling. One call pays for many."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from glovebox.core import gaussian_dp
from glovebox.core.program import Program, check
from glovebox.core.types import Array, require
from glovebox.enclave import policy
from glovebox.enclave.dp import persons
from glovebox.enclave.dp.clipping import rounded
from glovebox.enclave.dp.mechanism import add_microbatch
from glovebox.enclave.dp.noise import NoiseSource
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.dp.programs import ClippedSum
from glovebox.enclave.memory import Lease, Reservation, probe
from glovebox.enclave.store import Store, Stream
from glovebox.errors import PolicyError
from glovebox.primitives.index import Gather, ScatterAdd

BYTES_PER_VALUE = 4096  # Roughly what is kept for each value of a per-example program.
_CACHED_PLANS = 8


class MeasurementPlan:
    """The program's inputs are a row's index, its `columns` and constants. All outputs count."""

    def __init__(
        self, store: Store, guarded: bool, program: Program, columns: int, rows: int, norm: float
    ) -> None:
        types, self.norm = check(program), norm
        require(0 < columns < len(program.inputs), "the program has too few inputs")
        require(any(types[y].size for y in program.outputs), "the program has nothing to sum")
        self._lease = store.lease(BYTES_PER_VALUE * len(types))
        # Planning a lookup takes an offset for each row.
        lookups = sum(isinstance(op, Gather | ScatterAdd) for op, _ in program.instructions)
        store.pool.require(8 * rows * lookups)
        self.example = PerExampleProgram(program, types, range(1 + columns), program.outputs, ())
        self.sum = ClippedSum(self.example, self.example.row[1:], rounded(rows), norm, guarded)
        self.noise = NoiseSource(self.sum.clipped.total.size)


class Measurement:
    """A clipped sum that is still taking rows. Making one takes its memory, but reads no row."""

    def __init__(
        self, plan: MeasurementPlan, share: float, constants: Sequence[Array], store: Store
    ) -> None:
        self.plan, self.share, self.microbatches, self._next_row = plan, share, 0, 0
        self.scratch = max(plan.noise.bytes, plan.sum.draw_bytes) + 40 * plan.sum.rows
        # The memory that it keeps in use.
        self.held: list[Lease | Reservation | None] = [store.lease(plan.sum.bytes + self.scratch)]
        probe(plan.sum.bytes + self.scratch)
        self.frame = plan.sum.begin(store.stop, constants, [np.zeros(())])

    def take(self, rows: range) -> None:
        if rows.start < self._next_row:
            raise PolicyError("a measurement takes each row at most once, in the stored order")
        self._next_row = rows.stop

    def add(self, rows: range, columns: Sequence[Array], numbers: Array | None) -> None:
        """A row becomes padding if it has no person's number."""
        for start in range(0, len(rows), size := self.plan.sum.rows):
            own, indices = rows[start : start + size], np.full(size, -1)
            left_out = 0 if numbers is None else numbers[own.start : own.stop] >> 31
            indices[: len(own)] = np.arange(own.start, own.stop) | left_out
            microbatch = [indices, *(x[start : start + size] for x in columns)]
            add_microbatch(self.plan.sum, self.frame, self.plan.noise, microbatch)
            self.microbatches += 1


class PaidCall(Stream):
    """What is left of one debit. It has at most one `measurement` under way."""

    noun = "call"

    def __init__(self, label: policy.Label, epsilon: float, delta: float, store: Store) -> None:
        self.label, self.privacy = label, policy.affordable(label, epsilon, delta)
        self.numbers = persons.numbers_of(store, label)
        self._noise = gaussian_dp.noise_for(*self.privacy)
        # Equal shares, as floats, may add up to slightly more than 1. The noise's margin pays.
        self._share_left, self._tails_left = Fraction(1 + 1e-9), gaussian_dp.TAILS * self.privacy[1]
        planner = functools.partial(MeasurementPlan, store, policy.is_guarded(label))
        self.plan = functools.lru_cache(_CACHED_PLANS)(planner)
        self.measurement: Measurement | None = None

    def allow(self, share: float, size: int, spend: bool) -> float:
        """The noise multiplier for `size` sums with this share of the call, or PolicyError."""
        noise = self._noise / math.sqrt(share)
        if share > self._share_left:
            left = float(self._share_left)
            raise PolicyError(f"this call has a share of {left:.6f} left, and not {share:g}")
        if (tails := gaussian_dp.small_tails(noise, size)) > self._tails_left:
            raise PolicyError("this call's delta is too small for so many sums. Ask for more")
        if spend:
            self._share_left -= Fraction(share)
            self._tails_left -= tails
        return noise

    def release(self, measurement: Measurement) -> tuple[Array, float]:
        """The noisy sums, which have no label, and the deviation of their noise."""
        plan, total = measurement.plan, measurement.frame.slots[0]
        error = max(plan.sum.clipped.error(measurement.microbatches), gaussian_dp.ROUNDING)
        (account,) = self.label
        sensitivity = account.grant.policy.max_rows * plan.norm * (1 + error)
        deviation = sensitivity * self.allow(measurement.share, total.size, spend=True)
        return plan.noise.add_noise(total, deviation), deviation
