"""Captured calls on a pool, whose members each take a shard of the batch."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.secret import type_of
from glovebox.core.types import Array
from glovebox.torch.capturing.arguments import BatchValue
from glovebox.torch.columns import BatchColumn
from glovebox.training.loop import Loop
from glovebox.training.parallel.loops import SplitLoops, TableBatches, split_loops
from glovebox.training.recorded import StepGraph
from glovebox.wire.codec import NoRoomError

Calls: TypeAlias = list[list[BatchValue]]
# By the id of a runtime. Its captured steps share replicas, for as long as one of them lives.
_LOOPS = weakref.WeakValueDictionary[int, SplitLoops]()


class PooledCalls:
    """The batch's rows are on the first axis of the largest argument, and of any as long."""

    def __init__(self, loops: SplitLoops, step: StepGraph, loop: Loop) -> None:
        self._loops, self._step = loops, step
        largest = max((x for x in step.batch if x.ndim), key=lambda x: x.size)
        by_row = [at for at, x in enumerate(step.batch) if x.shape[:1] == largest.shape[:1]]
        self._split = loops.of(loop, by_row)

    def limit(self, batch: list[BatchValue], most: int) -> int | None:
        """The calls for a round trip, if it is split and members read its batches."""
        if len(self._read_by_members([batch])) < len(batch):
            return None
        # The lead may have to take them after all.
        size = sum(type_of(x).nbytes for x in (*self._step.batch, *self._step.outputs))
        room = self._loops.replicas.runtime.session.sizes.resident // size
        return self._split.stride(max(1, min(most, room)))

    def run(
        self,
        state: Sequence[Handle],
        calls: Calls,
        stack: Callable[[Calls], list[Handle | Array]],
        settings: Sequence[Array],
    ) -> tuple[list[Handle], list[Handle]] | None:
        """What `Loop.run` gives. None if the lead is to take these calls alone."""
        tables = {x.batch.data for own in calls for x in own if isinstance(x, BatchColumn)}
        if not all(map(self._loops.may_share, tables)) or not self._split.pays(len(calls)):
            return None
        read, table = self._read_by_members(calls), None
        if read:
            batches = [columns[0].batch for columns in zip(*read.values(), strict=True)]
            planner = self._loops.planner(batches[0].data)
            assert planner is not None
            table = TableBatches(planner, np.stack([batch.positions for batch in batches]))
        dealt = iter(stack([[x for at, x in enumerate(own) if at not in read] for own in calls]))
        scanned = [read[at][0].index if at in read else next(dealt) for at in range(len(calls[0]))]
        with suppress(NoRoomError):
            return self._split.run(len(calls), state, [*scanned, *settings], table)
        return None

    def _read_by_members(self, calls: Calls) -> dict[int, list[BatchColumn]]:
        """By an argument's place, its value in each call. All are columns of the same batches."""
        found: dict[int, list[BatchColumn]] = {}
        for at, values in enumerate(zip(*calls, strict=True)):
            if not isinstance(first := values[0], BatchColumn) or not self._split.is_by_row(at):
                continue
            known = next(iter(found.values()), values)
            is_alike = all(a.batch is b.batch for a, b in zip(values, known, strict=True))
            if is_alike and self._loops.planner(first.batch.data) is not None:
                found[at] = list(values)
        return found


def pooled_calls(runtime: Runtime, step: StepGraph, loop: Loop) -> PooledCalls | None:
    """None for an Enclave, and for a step without a batch."""
    if (loops := _LOOPS.get(id(runtime)) or split_loops(runtime)) is None:
        return None
    if not any(x.ndim and x.size for x in step.batch):
        loops.replicas.team.note_unsharded("a captured step that takes no batch as an argument")
        return None
    _LOOPS[id(runtime)] = loops
    return PooledCalls(loops, step, loop)
