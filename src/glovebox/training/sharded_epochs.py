"""An epoch of predictions or of metrics on a pool. Each shard is a run of whole batches."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.program import check, total_cost
from glovebox.core.types import TensorType
from glovebox.rows.feed import Feed
from glovebox.rows.sharding.jobs import joined
from glovebox.rows.sharding.passes import ShardedPass, Workload, sharded_pass, sharding_team
from glovebox.rows.sharding.shipping import BoundProgram
from glovebox.training.additive import additive_state
from glovebox.training.batches import Batches
from glovebox.training.epochs import Observer, as_rows, run_epoch
from glovebox.training.steps import Step

# In the units of `Op.cost`: the overhead of a kernel call.
_CALL_COST = 1000


class _RunSteps(NamedTuple):
    """A Fold. It gives the state after a shard's steps from zeros, and then their outputs."""

    loop: BoundProgram
    carried: int

    def __call__(
        self, runtime: Runtime, chunks: Iterator[list[Handle]], shared: list[Handle]
    ) -> list[Handle]:
        types, carried, outputs = self.loop.types, self.carried, []
        state = runtime.session.upload([np.zeros(*t) for t in types[:carried]]) if carried else []
        for batches in chunks:
            steps = batches[0].type.shape[0]
            stacked = [TensorType((steps, *type.shape), type.dtype) for type in types[carried:]]
            inputs = self.loop.inputs([*state, *batches], shared)
            keep, loop = [*types[:carried], *stacked], (steps, carried, len(batches))
            results = runtime.session.run(self.loop.program, inputs, keep, loop, self.loop.code)
            state = results[:carried]
            outputs.append(results[carried:])
            del batches, inputs  # Two chunks are never in the enclave at once.
        return [*state, *joined(runtime, iter(outputs))]


def run_scoring_epoch(
    batches: Batches, step_for: Callable[[int], Step], observer: Observer, what: str
) -> None:
    """As `run_epoch`, from the first row and in order. A pool's log calls the epoch `what`."""
    data, size = batches.data, batches.size
    if (team := sharding_team(data.runtime)) is None:
        return run_epoch(batches, step_for, observer)
    step, shards = step_for(size), None
    rows = min(data.rows, batches.steps * size)
    adds = additive_state(step.loop.program, step.loop.carried)
    if observer.stride():
        team.note_unsharded(f"{what} with a callback for each batch")
    elif adds is None:
        team.note_unsharded(f"{what} whose batches depend on earlier ones")
    elif step.written or step.output_bytes:
        work = _workload(what, batches, step, rows // size)
        shards = sharded_pass(data.runtime, data.feed.plan, work, _opener(batches))
    if shards is None or adds is None:
        return run_epoch(batches, step_for, observer)
    if not _run_shards(data.runtime, shards, step, adds, observer) and (rest := rows % size):
        observer.before(done := rows // size)
        outputs = step_for(rest).run(shards.rows_on_lead(rows - rest, (1, rest)))
        observer.after(range(done, done + 1), [as_rows(data.runtime, y) for y in outputs])
    return None


def _workload(what: str, batches: Batches, step: Step, steps: int) -> Workload:
    loop = step.loop
    calls = _CALL_COST * len(loop.program.instructions)
    return Workload(
        what,
        steps,
        batches.size,
        cost=calls + total_cost(loop.program, check(loop.program)),
        output_bytes=step.output_bytes,
        result_bytes=sum(variable.type.nbytes for variable in step.written),
        shared_bytes=step.variable_bytes,
        reordered=batches.compacts,
    )


def _opener(batches: Batches) -> Callable[[], Feed]:
    opened = False

    def open_feed() -> Feed:
        nonlocal opened
        if opened:
            batches.forget_feed()
        opened = True
        batches.restart()
        for _ in batches.epoch():  # This moves a filter's kept rows first, and regroups a split's.
            pass
        return batches.feed

    return open_feed


def _run_shards(
    runtime: Runtime, shards: ShardedPass, step: Step, adds: list[bool], observer: Observer
) -> bool:
    """Says whether the observer ended the epoch."""
    program, carried = step.loop.program, step.loop.carried
    types = check(program)
    outputs = [types[output] for output in program.outputs]
    loop = shards.shipper.bind(program, [*step.fixed(), *step.loop.constants], outputs)

    def combine(results: list[Handle], held: list[Handle]) -> tuple[list[Handle], list[Handle]]:
        pairs = zip(adds, map(runtime.stored, held), map(runtime.stored, results), strict=False)
        state = [old + new if is_added else new for is_added, old, new in pairs]
        return runtime.handles(state), results[carried:]

    with closing(shards.results(_RunSteps(loop, carried))) as results:
        for steps, values in results:
            observer.before(steps.start)
            collected = step.run_with(functools.partial(combine, values))
            if observer.after(steps, [as_rows(runtime, y) for y in collected]):
                return True
    return False
