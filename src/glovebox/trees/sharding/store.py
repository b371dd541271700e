"""The driver's side of a fit on a pool: where each shard is, and a sweep over all of them.

There is one shard for each member that the pool began with, and their sums are added in order. So
a member's death changes no bit of the forest.
"""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from glovebox.client.runtime import Runtime
from glovebox.client.seat import MemberLostError
from glovebox.client.team import Team, Ticket, note_unsharded
from glovebox.client.workspace import give_back_reserved, working
from glovebox.core import tree
from glovebox.core.secret import Secret, placeholder
from glovebox.core.types import FLOAT32, INT32, TensorType
from glovebox.rows.blocks import row_bytes
from glovebox.rows.rowwise import RowWise
from glovebox.rows.sharding.passes import ShardedPass, Workload, sharded_pass, sharding_team
from glovebox.trees.sharding import jobs
from glovebox.trees.sharding.costs import FitSize, pays
from glovebox.trees.sharding.jobs import SEALED, ShardName, SweepOrder
from glovebox.trees.store import Chunk, ChunkStep, Needs, Sweeper, open_store
from glovebox.wire.codec import NoRoomError

_NAMES = "a fit of trees", "an evaluation set of trees"
# An evaluation set that has to stay on the lead keeps only this part of its memory.
_LEAD_PART = 8
# The earlier sweeps that a member repeats in one job, which Ctrl-C does not cut short.
_REPEATED = 16


@contextmanager
def sharded_stores(
    runtime: Runtime, sets: Sequence[Sequence[Secret]], size: FitSize
) -> Iterator[list[Sweeper]]:
    """A Sweeper for the columns of the training rows, and one for those of any evaluation rows.

    The list is empty if the fit is for one enclave. On a pool, the log then says why.
    """
    team, limit = sharding_team(runtime), runtime.session.sizes.limit
    if team is None or not pays(team, size, _needs(sets[0], size), limit):
        note_unsharded(runtime, f"{_NAMES[0]} that is too small to gain")
        yield []
        return
    with working(runtime.session), _scope(team) as scope, ExitStack() as stack:
        stores: list[Sweeper] = []
        for what, columns in zip(_NAMES, sets, strict=False):
            # A sample of rows follows from their positions, so those must be one enclave's.
            any_order = bool(stores) or size.settings.subsample == 1
            work = Workload(what, len(columns[0]), any_order=any_order, kept=True)
            if reading := sharded_pass(runtime, RowWise(columns), work):
                source = _BinningPass(reading, stack.enter_context(reading.ordered()), columns)
                stores.append(ShardedStore(runtime, team, scope, source, size))
            elif stores:
                on_lead = open_store(runtime, columns, size.outputs, size.beside, _LEAD_PART)
                stores.append(stack.enter_context(on_lead))
            else:
                break
        if stores:
            yield stores
            return
    yield []


@contextmanager
def _scope(team: Team) -> Iterator[str]:
    """It waits until members have dropped their rows, if the lead's memory may be needed next."""
    with team.scope() as scope:
        try:
            yield scope
        except NoRoomError:
            team.everywhere(jobs.close_shards, scope)
            raise
        team.everywhere(jobs.close_shards, scope)


def _needs(columns: Sequence[Secret], size: FitSize) -> Needs:
    return Needs(len(columns[0]), row_bytes(columns), size.outputs, size.beside)


class _BinningPass(NamedTuple):
    """The pass that bins the rows, and its PassOrder. The pass's own shards are `pieces` here."""

    reading: ShardedPass
    order: Ticket
    columns: Sequence[Secret]


class _HeldShard(NamedTuple):
    name: ShardName
    pieces: range
    rows: range


class ShardedStore:
    """The Sweeper of a pool. Another member bins a lost shard again, and catches up."""

    def __init__(
        self, runtime: Runtime, team: Team, scope: str, source: _BinningPass, size: FitSize
    ) -> None:
        self._runtime, self._team, self._source = runtime, team, source
        self._needs, self._part = _needs(source.columns, size), size.part
        self._run, self._shipper = uuid.uuid4().hex, source.reading.shipper
        self._shards = _even_shards(scope, self._run, source.reading.units, team.size)
        self._homes: dict[_HeldShard, int] = {}
        self._numbers = itertools.count()
        # The sweeps so far that have moved the margins.
        self._history: list[SweepOrder] = []
        # For each step: whether it moves the margins, and a nest like that of its sums.
        self._outlines: dict[ChunkStep, tuple[bool, Any]] = {}
        # The lead's jobs cannot ask the driver for the memory of its caches.
        runtime.session.column_cache.clear()
        runtime.session.forget_programs()
        runtime.session.flush(at_once=True)
        self._place(self._shards)

    def sweep(self, step: ChunkStep, shared: Any) -> Any:
        runtime, order = self._runtime, self._order(step, shared)
        give_back_reserved(runtime.session)
        tickets = [self._submit(shard, order) for shard in self._shards]
        totals: list[Secret] = []
        for shard, ticket in zip(self._shards, tickets, strict=True):
            sums = self._sums(shard, order, ticket)
            if totals:
                sums = runtime.materialize([a + b for a, b in zip(totals, sums, strict=True)])
            totals = sums
        moves_margins, nest = self._outline(step, shared)
        if moves_margins:
            self._history.append(order)
        return tree.rebuild(nest, totals)

    def _order(self, step: ChunkStep, shared: Any) -> SweepOrder:
        number, sealed = next(self._numbers), None
        if secrets := [leaf for leaf in tree.leaves(shared) if isinstance(leaf, Secret)]:
            wanted = jobs.shared_purpose(self._run, number)
            sealed = self._shipper.send(wanted, self._runtime.handles(secrets))
        marked = tree.map_leaves(lambda x: SEALED if isinstance(x, Secret) else x, shared)
        return SweepOrder(number, step, marked, sealed)

    def _submit(self, shard: _HeldShard, order: SweepOrder) -> Ticket:
        return self._team.submit(self._homes[shard], jobs.sweep_shard, shard.name, order)

    def _sums(self, shard: _HeldShard, order: SweepOrder, ticket: Ticket) -> list[Secret]:
        while True:
            try:
                shipment = self._team.result(ticket)
            except MemberLostError:
                self._place([shard])
                ticket = self._submit(shard, order)
                continue
            handles = self._shipper.receive(jobs.sums_purpose(shard.name, order.number), shipment)
            return list(map(self._runtime.stored, handles))

    def _outline(self, step: ChunkStep, shared: Any) -> tuple[bool, Any]:
        if step not in self._outlines:
            types = [TensorType((), INT32), TensorType((1, self._needs.outputs), FLOAT32)]
            types += [TensorType((1, *x.shape[1:]), x.dtype) for x in self._source.columns]
            margins, sums = step(Chunk(*map(placeholder, types)), shared)
            self._outlines[step] = margins is not None, tree.map_leaves(lambda _: SEALED, sums)
        return self._outlines[step]

    def _place(self, shards: Sequence[_HeldShard]) -> None:
        """Give each to the member with the fewest. If that is lost too, a sweep finds out."""
        for shard in shards:
            self._homes[shard] = min(self._team.alive(), key=list(self._homes.values()).count)
        # Each member has one job in line behind the one that it runs, so few rows are under way.
        running: Iterable[Ticket | None] = ()
        for queued in itertools.zip_longest(*map(self._filling, shards)):
            self._wait(running)
            running = queued
        self._wait(running)

    def _filling(self, shard: _HeldShard) -> Iterator[Ticket]:
        """Submits the jobs that bring a shard's member up to date, one each time."""
        team, rank, (reading, order, _) = self._team, self._homes[shard], self._source
        needs = self._needs._replace(rows=len(shard.rows))
        layout = shard.rows.start, needs, needs.chunk_rows(self._runtime.session.sizes), self._part
        yield team.submit(rank, jobs.open_shard, shard.name, *layout)
        for piece in shard.pieces:
            if rank in team.lost:
                return
            yield team.submit(rank, jobs.add_rows, shard.name, reading.shard(piece), order)
        yield team.submit(rank, jobs.finish_shard, shard.name)
        for start in range(0, len(self._history), _REPEATED):
            orders = self._history[start : start + _REPEATED]
            yield team.submit(rank, jobs.catch_up, shard.name, orders)

    def _wait(self, tickets: Iterable[Ticket | None]) -> None:
        give_back_reserved(self._runtime.session)
        for ticket in filter(None, tickets):
            with suppress(MemberLostError):
                self._team.wait([ticket])


def _even_shards(scope: str, run: str, pieces: list[range], members: int) -> list[_HeldShard]:
    """One for each member, or for each piece if those are fewer. `pieces` has each one's rows."""
    count, shards = min(members, len(pieces)), []
    for number in range(count):
        own = range(len(pieces) * number // count, len(pieces) * (number + 1) // count)
        rows = range(pieces[own[0]].start, pieces[own[-1]].stop)
        shards.append(_HeldShard(ShardName(scope, run, number), own, rows))
    return shards
