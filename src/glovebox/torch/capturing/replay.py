"""Repeats a recorded call: checks that it still applies, does its host's part, and queues it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from glovebox.torch.capturing import internals
from glovebox.torch.capturing.arguments import Arguments
from glovebox.torch.capturing.queues import CallQueue
from glovebox.torch.capturing.scalars import ScalarTape
from glovebox.torch.capturing.watch import Watch
from glovebox.torch.geometry import Geometry
from glovebox.torch.graph import SecretStorage
from glovebox.torch.recording import draw
from glovebox.torch.tensors import view_of

# What `RecordedCall.call` gives if the recording does not apply.
STALE = object()


class GradSlot(NamedTuple):
    """A leaf's `grad` before and after the recorded call, and whether the call used the first."""

    leaf: torch.Tensor
    before: torch.Tensor | None
    used: bool
    after: torch.Tensor | None


@dataclass
class RecordedCall:
    queue: CallQueue
    watch: Watch
    tape: ScalarTape
    draws: int
    schedule: Sequence[Callable[[], object]]
    grads: Sequence[GradSlot]
    # The result's leaves, with a Geometry for each tensor, and its structure if it has several.
    results: Sequence[Any]
    structure: Any
    # The arguments that count by their identity, which must not be given to other objects.
    objects: Sequence[object]

    def call(self, arguments: Arguments) -> Any:
        if not self.watch.holds():
            return STALE
        for leaf, before, used, _ in self.grads:
            grad = leaf.grad
            if grad is not before and (used or grad is None or before is None):
                return STALE
        self.queue.make_room(arguments.values)
        if (scalars := self.tape.replay()) is None:
            return STALE
        settings: list[Any] = [scalars] if scalars else []
        if self.draws:
            settings.append([draw() for _ in range(self.draws)])
        fill = self.queue.add(arguments.values, settings)
        for leaf, before, _, after in self.grads:
            if after is not before and leaf.grad is not after:
                leaf.grad = after
        for step in self.schedule:
            step()
        return self._result(fill)

    def _result(self, fill: Callable[[int, SecretStorage], None]) -> Any:
        leaves, count = [], 0
        for leaf in self.results:
            if type(leaf) is Geometry:
                store = SecretStorage(self.queue.graph, leaf, None, functools.partial(fill, count))
                leaves.append(view_of(store, leaf))
                count += 1
            else:
                leaves.append(leaf)
        return leaves[0] if self.structure is None else internals.unflatten(leaves, self.structure)
