"""A step that the enclave repeats many times in one round trip."""

from collections.abc import Callable, Sequence
from typing import Any

from glovebox.client.session import Handle, Session
from glovebox.core.collector import paused_collector
from glovebox.core.graph import Streamed
from glovebox.core.lower import lower
from glovebox.core.program import Instruction, Program, check, total_cost
from glovebox.core.secret import Secret, type_of
from glovebox.core.types import Array, TensorType
from glovebox.primitives.product import LAYER, Matmul

# In the units of `Op.cost`: the overhead of a kernel call, and the target for one round trip.
_CALL_COST = 1000
_ROUND_TRIP_COST = 1_500_000_000
# A constant of this size is uploaded once, and not sent with each run.
_RESIDENT_BYTES = 1 << 16
# What the enclave counts for each value of a program, at most.
_BYTES_PER_VALUE = 1536


def steps_per_round_trip(program: Program, scale: float = 1) -> int:
    """Enough steps to amortise a round trip, and few enough for prompt progress and Ctrl-C."""
    return _steps_per_round_trip(program, check(program), scale)


def _steps_per_round_trip(program: Program, types: list[TensorType], scale: float) -> int:
    cost = _CALL_COST * (1 + len(program.instructions)) + scale * total_cost(program, types)
    return max(1, int(_ROUND_TRIP_COST // cost))


def _footprint(program: Program, types: list[TensorType]) -> int:
    """About what the enclave needs to plan a program and run it, beside the values that it has."""
    first = len(program.inputs)
    last_use = {arg: at for at, (_, args) in enumerate(program.instructions, first) for arg in args}
    live = peak = 0
    for value, (_, args) in enumerate(program.instructions, first):
        peak = max(peak, live := live + types[value].nbytes)
        live -= sum(
            types[arg].nbytes for arg in set(args) if arg >= first and last_use[arg] == value
        )
    outputs = sum(types[output].nbytes for output in program.outputs)
    return peak + 2 * outputs + _BYTES_PER_VALUE * (len(types) + len(program.outputs) + 1)


def with_layer_products(program: Program) -> Program:
    """Shared, the negligible results that weight decay leaves would be NaN, and ruin a model."""
    plain = Matmul()
    instructions = [
        Instruction(Matmul(LAYER) if op == plain else op, args) for op, args in program.instructions
    ]
    return program._replace(instructions=tuple(instructions))


class Loop:
    """A compiled step over placeholders.

    `carried` pairs each piece of state with its next value. Each step gets one entry of every
    `scanned` input and all of every `fixed` one, and adds one entry to every `collected` output.
    """

    @paused_collector()
    def __init__(
        self,
        session: Session,
        carried: Sequence[tuple[Secret, Secret]],
        scanned: Sequence[Secret],
        fixed: Sequence[Secret],
        collected: Sequence[Secret],
    ) -> None:
        self._session = session
        self._key = object()
        self._carried, self._scanned = len(carried), len(scanned)
        first = [*(old for old, _ in carried), *scanned, *fixed]
        program, sources = lower([*(new for _, new in carried), *collected], first)
        self.program = with_layer_products(program)
        self._constants = [
            source
            if isinstance(source, Handle | Streamed) or source.nbytes < _RESIDENT_BYTES
            else session.upload([source])[0]
            for source in sources[len(first) :]
        ]
        self._types = [type_of(y) for y in (*(new for _, new in carried), *collected)]
        types = check(self.program)
        self.steps_per_round_trip = _steps_per_round_trip(self.program, types, 1)
        self.footprint = _footprint(self.program, types)

    @property
    def carried(self) -> int:
        return self._carried

    @property
    def constants(self) -> Sequence[Handle | Array | Streamed]:
        """The program's last inputs."""
        return self._constants

    def run(
        self, steps: int, inputs: Sequence[Handle | Array]
    ) -> tuple[list[Handle], list[Handle]]:
        """Given the carried, scanned and fixed inputs, the last state and what was collected."""
        return self._split(self._session.run(*self._request(steps, inputs)))

    def start(
        self, steps: int, inputs: Sequence[Handle | Array]
    ) -> Callable[[], tuple[list[Handle], list[Handle]]]:
        """As `run`, but the host is free until it calls the result. That may be tried again."""
        finish = self._session.run_ahead(*self._request(steps, inputs))
        return lambda: self._split(found) if (found := finish()) else self.run(steps, inputs)

    def _request(self, steps: int, inputs: Sequence[Handle | Array]) -> tuple[Any, ...]:
        keep = self._types[: self._carried] + [
            TensorType((steps, *type.shape), type.dtype) for type in self._types[self._carried :]
        ]
        loop = (steps, self._carried, self._scanned)
        return self.program, [*inputs, *self._constants], keep, loop, self._key

    def _split(self, results: list[Handle]) -> tuple[list[Handle], list[Handle]]:
        return results[: self._carried], results[self._carried :]
