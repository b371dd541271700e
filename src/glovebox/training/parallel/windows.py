"""The round trips of a training epoch on a pool."""

import functools
from collections.abc import Sequence
from contextlib import suppress

from glovebox.client.session import Handle
from glovebox.core.types import Array
from glovebox.training.batches import Batches
from glovebox.training.epochs import WindowSteps, steps_that_fit
from glovebox.training.parallel.loops import SplitLoop, SplitLoops, TableBatches
from glovebox.training.steps import Step
from glovebox.wire.codec import NoRoomError


class SplitWindowSteps(WindowSteps):
    """For steps without outputs. The lead opens the window only to deal it out or work alone."""

    def __init__(self, loops: SplitLoops, batches: Batches, positions: Array) -> None:
        super().__init__(batches, positions)
        self._loops, self._batches = loops, batches

    def stride(self, step: Step, size: int) -> int:
        most = len(self.positions) // size
        if (stride := self._split(step).stride(most)) is None:
            return super().stride(step, size)
        if self._loops.planner(self._batches.data) is None:
            return steps_that_fit(step, self._batches.feed, size, stride)
        return stride

    def run(self, step: Step, start: int, steps: int, size: int) -> list[Handle]:
        if not self._split(step).pays(steps):
            return super().run(step, start, steps, size)
        with suppress(NoRoomError):
            return step.run_with(functools.partial(self._run_split, step, start, steps, size))
        # One step at a time, as the round trip's length was chosen for the members.
        for first in range(start, start + steps * size, size):
            super().run(step, first, 1, size)
        return []

    def _run_split(
        self, step: Step, start: int, steps: int, size: int, state: Sequence[Handle]
    ) -> tuple[list[Handle], list[Handle]]:
        split, data = self._split(step), self._batches.data
        if (planner := self._loops.planner(data)) is None:
            return split.run(steps, state, self.window.take(start, (steps, size)))
        positions = self.positions[start : start + steps * size].reshape(steps, size)
        return split.run(steps, state, range(len(data.inputs)), TableBatches(planner, positions))

    def _split(self, step: Step) -> SplitLoop:
        return self._loops.of(step.loop, range(len(self._batches.data.inputs)))
