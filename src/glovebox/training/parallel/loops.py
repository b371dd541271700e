"""Runs a Loop on a pool: split among the members where that pays, and otherwise on the lead."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glovebox.client import caveats
from glovebox.client.messages import addressed
from glovebox.client.programs import packed
from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle, made_resident
from glovebox.client.team import Team, team_of
from glovebox.core.secret import constant
from glovebox.core.types import Array
from glovebox.rows.member_tables import has_old_grant
from glovebox.training.batches import Dataset
from glovebox.training.loop import Loop
from glovebox.training.parallel.costs import SplitCosts
from glovebox.training.parallel.jobs import Supply, Trip
from glovebox.training.parallel.partition import BatchSplit
from glovebox.training.parallel.reading import RowPlanner, is_readable
from glovebox.training.parallel.replicas import Replicas, TripWork
from glovebox.wire.codec import NoRoomError

_numbers = itertools.count()


class TableBatches(NamedTuple):
    """Batches that members read for themselves: their `positions`, as [steps, rows]."""

    planner: RowPlanner
    positions: Array


class SplitLoops:
    """The loops that one model runs on a pool. They share the members' replicas."""

    def __init__(self, runtime: Runtime, team: Team) -> None:
        self.replicas = Replicas(runtime, team)
        self._loops = weakref.WeakKeyDictionary[Loop, SplitLoop]()
        self._planners = weakref.WeakKeyDictionary[Dataset, RowPlanner | None]()

    def of(self, loop: Loop, batch: Sequence[int]) -> "SplitLoop":
        """`batch` says which of the scanned inputs have the batch's rows on their first axis."""
        if loop not in self._loops:
            self._loops[loop] = SplitLoop(self.replicas, loop, batch)
        return self._loops[loop]

    def may_share(self, data: Dataset) -> bool:
        """Not if members would work on it under another grant than its own."""
        team = self.replicas.team
        if not has_old_grant(team, self.replicas.runtime.session, data.plan):
            return True
        team.note_unsharded("training on a table that has since been loaded again")
        return False

    def planner(self, data: Dataset) -> RowPlanner | None:
        """None if the rows are on the lead alone, which must then deal them out."""
        if data not in self._planners:
            readable = data.mask is None and is_readable(self.replicas.team, data.plan)
            self._planners[data] = RowPlanner(self.replicas.team, data) if readable else None
        return self._planners[data]


def split_loops(runtime: Runtime) -> SplitLoops | None:
    """None unless this is a pool with several members."""
    team = team_of(runtime)
    return SplitLoops(runtime, team) if team is not None and len(team.alive()) > 1 else None


class SplitLoop:
    def __init__(self, replicas: Replicas, loop: Loop, batch: Sequence[int]) -> None:
        self._replicas, self._runtime, self._number = replicas, replicas.runtime, next(_numbers)
        self._program, self._carried, self._given = loop.program, loop.carried, loop.constants
        inputs = tuple(loop.carried + place for place in batch)
        rows = loop.program.inputs[inputs[0]].shape[0]
        self._split = BatchSplit(inputs, rows, min(rows, replicas.shards))
        self._costs = SplitCosts(loop.program, loop.carried, self._split, replicas.team.threads)
        self._longest, self._fits = 0, True

    def is_by_row(self, scanned: int) -> bool:
        return self._carried + scanned in self._split.batch

    def stride(self, most: int) -> int | None:
        """The steps for a round trip, up to `most`. None if it would not be split."""
        if not self._fits or not self._costs.pays(most):
            return None
        steps = min(most, self._costs.steps_per_round_trip())
        return steps if self._costs.pays(steps) else None

    def pays(self, steps: int) -> bool:
        """Whether to split this round trip. The rest of an epoch goes the way of its start."""
        self._longest = max(self._longest, steps)
        if self._costs.pays(self._longest):
            return self._fits
        rows = self._split.rows
        self._replicas.team.note_unsharded(
            f"a step on {rows:,} row{'s' * (rows > 1)}, which would gain nothing from a split,"
        )
        return False

    def run(
        self,
        steps: int,
        state: Sequence[Handle],
        scanned: Sequence[Handle | Array | int],
        table: TableBatches | None = None,
    ) -> tuple[list[Handle], list[Handle]]:
        """As `Loop.run`, with the carried and fixed inputs as `state`.

        A scanned input that is a number is that column of the `table`'s batches. After a
        NoRoomError nothing has changed, and the step is not split again.
        """
        carried, shared = state[: self._carried], table.planner.shared if table else []
        try:
            fixed = [*state[self._carried :], *self._constants]
            supply = functools.partial(self._supply, scanned, table)
            step = self._number, self._packed, self._split, steps
            results = self._replicas.run(TripWork(*step, carried, fixed, shared, supply))
        except NoRoomError:
            self._fits = False
            self._replicas.clear(wait=True)
            self._replicas.team.note_unsharded("a step whose replicas do not fit in memory")
            raise
        # The table's columns have no caveats of their own.
        column = Handle(self._runtime.session)
        column.caveats = caveats.union(handle.caveats for handle in shared)
        inputs = [*carried, *(column if isinstance(x, int) else x for x in scanned), *fixed]
        inherited = caveats.propagate(self._program, inputs, self._carried)
        for handle, own in zip(results, inherited, strict=True):
            handle.caveats = own
        return results[: self._carried], results[self._carried :]

    @functools.cached_property
    def _packed(self) -> bytes:
        return packed(self._program)

    @functools.cached_property
    def _constants(self) -> list[Handle]:
        given = made_resident(self._given)
        arrays = [x for x in given if isinstance(x, np.ndarray)]
        uploaded = iter(self._runtime.session.upload(arrays) if arrays else ())
        return [x if isinstance(x, Handle) else next(uploaded) for x in given]

    def _supply(
        self,
        scanned: Sequence[Handle | Array | int],
        table: TableBatches | None,
        trip: Trip,
        shard: int,
    ) -> Supply:
        runtime, span = self._runtime, self._split.span(shard)
        own, dealt = slice(span.start, span.stop), []
        for place, x in enumerate(scanned):
            if not isinstance(x, int):
                whole = runtime.stored(x) if isinstance(x, Handle) else constant(x)
                dealt.append(whole[:, own] if self.is_by_row(place) else whole)
        values = addressed(trip.purpose(f"rows of shard {shard}"), runtime.handles(dealt))
        return Supply(
            columns=[x if isinstance(x, int) else None for x in scanned],
            rows=table.planner.rows(table.positions[:, own]) if table else None,
            dealt=self._replicas.team.seal(runtime, values) if values else None,
        )
