"""Runs a plan: once, or as a loop of steps over the same buffers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.op import View
from glovebox.core.types import Array, TensorType
from glovebox.enclave.planner import Plan


class Loop(NamedTuple):
    """Repeat a program. Its first `carried` outputs are the next step's first inputs.

    The next `scanned` inputs have one more axis, of which each step gets one entry. The outputs
    that are not carried are stacked along a new first axis.
    """

    steps: int
    carried: int
    scanned: int

    def widen(self, type: TensorType) -> TensorType:
        return TensorType((self.steps, *type.shape), type.dtype)


def allocate(size: int) -> Array:
    return np.empty(size, np.uint8)


class Frame:
    """The memory of one run, with every kernel bound to its operands.

    The inputs are never written, so a run that fails or is abandoned changes nothing.
    """

    def __init__(self, plan: Plan, inputs: Sequence[Array]) -> None:
        self._plan = plan
        self._inputs = inputs
        self._buffers = [allocate(size) for size in plan.sizes]
        self._values = [self._place(value) for value in range(plan.owned)]
        self._values += inputs[plan.owned :]
        self._calls: list[Callable[[], None]] = []
        for op, args in plan.program.instructions:
            operands = [self._values[arg] for arg in args]
            if len(self._values) in plan.views:
                assert isinstance(op, View)
                self._values.append(op.view(*operands))
            else:
                self._values.append(self._place(len(self._values)))
                self._calls.append(functools.partial(op.kernel, *operands, out=self._values[-1]))

    def run(self) -> list[Array]:
        self._step()
        return [self._detach(output) for output in self._plan.program.outputs]

    def run_loop(self, loop: Loop) -> list[Array]:
        plan, values = self._plan, self._values
        state, collected = (
            plan.program.outputs[: loop.carried],
            plan.program.outputs[loop.carried :],
        )
        stacks = [np.empty(*loop.widen(plan.types[output])) for output in collected]
        moves = [
            # New state that sits in another state's buffer must be read before that is written.
            (values[slot], values[output], plan.homes[output] in range(plan.owned))
            for slot, output in enumerate(state)
            if plan.homes[output] != slot or output in plan.views
        ]
        for slot in range(loop.carried):
            values[slot][...] = self._inputs[slot]
        for step in range(loop.steps):
            for slot in range(loop.carried, plan.owned):
                values[slot][...] = self._inputs[slot][step]
            self._step()
            for stack, output in zip(stacks, collected, strict=True):
                stack[step] = values[output]
            for old, new in [(old, new.copy() if staged else new) for old, new, staged in moves]:
                old[...] = new
        return values[: loop.carried] + stacks

    def _step(self) -> None:
        with np.errstate(all="ignore"):
            for call in self._calls:
                call()

    def _place(self, value: int) -> Array:
        home = self._plan.homes[value]
        assert home is not None
        return np.ndarray(*self._plan.types[value], self._buffers[home])

    def _detach(self, value: int) -> Array:
        """An output that is contiguous, and holds on to no more memory than its own."""
        array, home = self._values[value], self._plan.homes[value]
        whole = home is None or self._plan.sizes[home] == array.nbytes
        return array if whole and value not in self._plan.views else array.copy()
