"""DP-SGD: the mechanism's vector is a row's gradient, and each noisy mean updates the state.

The host's program takes the state, each gradient's noisy mean, the row and constants. It gives the
next state, the row's gradients, and metrics, which are summed over the rows.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from glovebox.core.expr import placeholder
from glovebox.core.program import Program, check
from glovebox.core.types import FLOAT64, Array, TensorType, require
from glovebox.enclave.dp.mechanism import Mechanism
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.dp.programs import PlannedStep
from glovebox.enclave.memory import Lease, MemoryPool, Reservation
from glovebox.enclave.store import OVERHEAD, Store, Stream
from glovebox.errors import PolicyError


def check_program(program: Program, states: int, gradients: int, columns: int) -> PerExampleProgram:
    """Raises unless a row can reach the next state only through its clipped gradient."""
    types, outputs, paired = check(program), program.outputs, states + gradients
    require(min(states, gradients - 1, columns - 1) >= 0, "malformed counts")
    row = range(paired, paired + 1 + columns)
    require(row.stop <= len(program.inputs), "the program has too few inputs")
    same = [types[y] for y in outputs[:paired]] == types[:paired]
    require(same, "state and gradients must keep their types")
    example = PerExampleProgram(program, types, row, outputs[states:paired], outputs[paired:])
    if not example.dependents(row).isdisjoint(outputs[:states]):
        raise PolicyError(
            "this model learns from a row other than through its clipped gradient, as "
            "BatchNormalization does with its statistics. Use LayerNormalization or "
            "GroupNormalization, or freeze the layer"
        )
    independent = example.dependents(range(states, paired)).isdisjoint(outputs[states:])
    require(independent, "a row's gradient cannot depend on the batch's")
    return example


class SGDRun(Stream):
    """Making one plans its update step and takes its memory, but reads no row."""

    noun = "run"

    def __init__(self, mechanism: Mechanism, states: int, store: Store) -> None:
        self.mechanism, self.label, example = mechanism, mechanism.label, mechanism.example
        self.update = _plan_update(example, states)
        self.state_types = example.types[:states]
        self.results = self.state_types + [example.types[metric] for metric in example.exact]
        # Results have a pool of their own, with room for the last request's and the next one's.
        self.pool = MemoryPool(store.pool)
        # The memory that this run keeps in use.
        self.held: list[Lease | Reservation | None] = [
            store.lease(mechanism.scratch + self.update.bytes),
            Reservation(self.pool, 2 * sum(type.nbytes + OVERHEAD for type in self.results)),
        ]

    def advance(self, state: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The state after the steps just spent, which is public, and the metrics, which are not."""
        frame = self.update.begin(self.mechanism.stop, self.mechanism.constants, state)
        expected_batch_size = self.mechanism.params.rate * self.mechanism.rows

        def update(noisy_sum: Array) -> None:
            np.divide(noisy_sum, expected_batch_size, out=frame.slots[-1])
            frame.step()
            frame.carry()

        return frame.slots[:-1], self.mechanism.run(frame.slots[:-1], update)


def _plan_update(example: PerExampleProgram, states: int) -> PlannedStep:
    """From the state and the flat noisy mean to the next state. It sees nothing with a label."""
    values = list(map(placeholder, example.program.inputs))
    constants, types = values[example.row.stop :], example.types[states : example.row.start]
    ends = list(itertools.accumulate(type.size for type in types))
    flat = placeholder(TensorType((ends[-1],), FLOAT64))
    for mean, (type, end) in enumerate(zip(types, ends, strict=True), states):
        values[mean] = flat[end - type.size : end].astype(type.dtype).reshape(*type.shape)
    for op, args in example.program.instructions:
        values.append(op(*[values[arg] for arg in args]))
    outputs = [values[y] for y in example.program.outputs[:states]]
    return PlannedStep(outputs, [*values[:states], flat], constants)
