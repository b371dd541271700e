"""Runs a plan: once, or as a loop of steps over the same buffers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from glovebox.core import native
from glovebox.core.types import Array, TensorType
from glovebox.enclave.planner import Call, Place, Plan
from glovebox.enclave.stopping import Stop

_CACHE_LINE = 64

# Replaces the kernel of a product that goes to workers. It takes both operands; for each, the
# loop-invariant input of which it is a view, or None; and the output. False leaves it to the op.
Multiply: TypeAlias = Callable[[Array, Array, Sequence[Array | None], Array], bool]


class LoopSpec(NamedTuple):
    """Repeat a program. Its first `carried` outputs are the next step's first inputs.

    The next `scanned` inputs have one more axis, of which each step gets one entry. The outputs
    that are not carried are stacked along a new first axis.
    """

    steps: int
    carried: int
    scanned: int

    def stacked(self, type: TensorType) -> TensorType:
        return TensorType((self.steps, *type.shape), type.dtype)


def allocate(size: int) -> Array:
    if size < 64 * _CACHE_LINE:
        return np.empty(size, np.uint8)
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]


class Frame:
    """The memory of one run, with every kernel bound to its operands.

    The inputs are never written, so a run that fails or is abandoned changes nothing. Only the
    plan's products in `offloaded` can leave the enclave. Once `stop` is set, work ends with
    Stopped before the next kernel.
    """

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Array],
        offloaded: Mapping[int, Multiply] | None = None,
        stop: Stop | None = None,
    ) -> None:
        self._stop = stop or Stop()
        self._plan, self._inputs, self._offloaded = plan, inputs, offloaded or {}
        fixed = [_contiguous(array) for array in inputs[plan.owned :]]
        self._buffers = [
            *map(allocate, plan.sizes[: plan.owned]),
            *fixed,
            *map(allocate, plan.sizes[len(inputs) :]),
        ]
        self._native = plan.routine and native.module().Bound(plan.routine, self._buffers)
        self._setup, self._body = (list(map(self._bind, work)) for work in (plan.setup, plan.body))
        self.slots = [np.ndarray(*plan.types[i], self._buffers[i]) for i in range(plan.owned)]
        self._moves: list[tuple[Array, Array, bool]] = []
        self.outputs = [
            np.ndarray(*plan.types[output], self._buffers[buffer])
            for output, buffer in zip(plan.program.outputs, plan.outputs, strict=True)
        ]

    def run(self) -> list[Array]:
        self._call(self._setup + self._body)
        # An output must hold on to no more memory than its own.
        return [
            array if self._plan.sizes[buffer] <= array.nbytes else array.copy()
            for array, buffer in zip(self.outputs, self._plan.outputs, strict=True)
        ]

    def run_loop(self, loop: LoopSpec) -> list[Array]:
        collected = self.outputs[loop.carried :]
        stacks = [np.empty((loop.steps, *array.shape), array.dtype) for array in collected]
        self.begin(loop.carried)
        for step in range(loop.steps):
            for slot in range(loop.carried, self._plan.owned):
                self.slots[slot][...] = self._inputs[slot][step]
            self.step()
            for stack, array in zip(stacks, collected, strict=True):
                stack[step] = array
            self.carry()
        return self.slots[: loop.carried] + stacks

    def begin(self, carried: int) -> None:
        """Start a loop. Before each `step`, the caller fills the `slots` that are not carried."""
        for slot in range(carried):
            self.slots[slot][...] = self._inputs[slot]
        self._moves = [
            # New state that sits in another state's buffer must be read before that is written.
            (self.slots[slot], self.outputs[slot], buffer < self._plan.owned)
            for slot, buffer in enumerate(self._plan.outputs[:carried])
            if buffer != slot
        ]
        self._call(self._setup)

    def step(self) -> None:
        """Compute `outputs`. This may overwrite any slot."""
        self._call(self._body)

    def carry(self) -> None:
        """Put the new state in its slots. This may overwrite any output."""
        for old, new in [(old, new.copy() if staged else new) for old, new, staged in self._moves]:
            old[...] = new

    def _call(self, calls: Sequence[Callable[[], None]]) -> None:
        # First, as there may be no calls; and after each, as a C++ routine may have stopped midway.
        self._stop.check()
        with np.errstate(all="ignore"):
            for call in calls:
                call()
                self._stop.check()

    def _bind(self, work: Call | range) -> Callable[[], None]:
        if isinstance(work, range):
            return functools.partial(self._native.run, work.start, work.stop, self._stop.flag)
        operands, out = list(map(self._array, work.operands)), self._array(work.out)
        kernel = functools.partial(work.op.kernel, *operands, out=out)
        if work.product is not None and (multiply := self._offloaded.get(work.product)):
            fixed, (a, b) = range(self._plan.owned, len(self._inputs)), operands
            bases = [self._buffers[x.buffer] if x.buffer in fixed else None for x in work.operands]
            return lambda: None if multiply(a, b, bases, out) else kernel()
        return kernel

    def _array(self, place: Place) -> Array:
        shape, dtype, buffer, offset, strides = place
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self._buffers[buffer], offset, strides)


def _contiguous(array: Array) -> Array:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()
