"""The driver's side of a sharded pass: the one way in which a pool shares out a pass over rows."""

import itertools
import math
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from glovebox.client.runtime import Runtime
from glovebox.client.seat import LostWithMemberError
from glovebox.client.session import Handle, Sizes
from glovebox.client.team import Team, Ticket, team_of
from glovebox.client.workspace import give_back_reserved, reserve
from glovebox.core.secret import type_of
from glovebox.core.types import Shape
from glovebox.rows.feed import Feed, chunk_rows, working_bytes
from glovebox.rows.member_tables import has_old_grant
from glovebox.rows.row_rules import as_array
from glovebox.rows.rowwise import RowWise
from glovebox.rows.sharding import costs
from glovebox.rows.sharding.costs import PARCEL_TIME, READ_TIME, UNIT_TIME, PassTimes
from glovebox.rows.sharding.jobs import ChunkRecipe, Fold, PassOrder, RowShard, purpose, run_shard
from glovebox.rows.sharding.reading import LeafReads
from glovebox.rows.sharding.shipping import Shipment, Shipper
from glovebox.wire.codec import NoRoomError

T = TypeVar("T")
# The lead holds the shared values twice, so they may take only this part of its memory.
_SHARED_PART = 4


class Workload(NamedTuple):
    """What a pass does with its rows. `what` names it in the log, as in "an export".

    A unit is a row, or with `batch` so many of them. A chunk's rows are then [units, batch].
    """

    what: str
    units: int
    batch: int | None = None
    # For each unit: the Fold's work, in the units of `Op.cost`, and the bytes that it gives.
    cost: float = 0
    output_bytes: int = 0
    # The bytes that the Fold gives for a shard of any size, and those of the values that it needs.
    result_bytes: int = 0
    shared_bytes: int = 0
    # As for a Feed.
    scratch: int = 0
    any_order: bool = False
    # Whether the rows are those of a Feed that the lead has yet to compute from the plan's.
    reordered: bool = False
    # Whether members keep the rows for later work, which the caller has found to be worth it.
    kept: bool = False


def sharding_team(runtime: Runtime) -> Team | None:
    """The members, if this is a pool of several."""
    team = team_of(runtime)
    return team if team is not None and team.size > 1 else None


def sharded_pass(
    runtime: Runtime, plan: RowWise, work: Workload, open_feed: Callable[[], Feed] | None = None
) -> "ShardedPass | None":
    """None if the pass is for one enclave. On a pool, the log then says why.

    `open_feed` gives a Feed of the rows, ready to be read in order. If the lead is lost with that
    Feed's spools, it is called again.
    """
    if (team := sharding_team(runtime)) is None:
        return None
    found = ShardedPass(runtime, team, plan, work, open_feed)
    if found.obstacle is None:
        return found
    team.note_unsharded(f"{work.what} {found.obstacle}")
    return None


class ShardedPass:
    """Members read their own blocks. Rows that they cannot read are dealt out by the lead."""

    def __init__(
        self,
        runtime: Runtime,
        team: Team,
        plan: RowWise,
        work: Workload,
        open_feed: Callable[[], Feed] | None,
    ) -> None:
        self._runtime, self._team, self._plan, self._work = runtime, team, plan, work
        self._open_feed = open_feed
        self._feed: Feed | None = None
        self._run, self._size = uuid.uuid4().hex, work.batch or 1
        self._reading = LeafReads(team, plan)
        self._deals = work.reordered or self._reading.needs_lead
        self._shards: list[list[range]] = []
        self.shipper = Shipper(runtime, team)
        # Why the pass is not to be sharded, in words that follow its name.
        self.obstacle = self._lay_out()

    @property
    def shapes(self) -> list[Shape]:
        """Those that the rows of a chunk can have."""
        return sorted({self._shape(chunk) for shard in self._shards for chunk in shard})

    @property
    def units(self) -> list[range]:
        """Those of each shard."""
        return [range(chunks[0].start, chunks[-1].stop) for chunks in self._shards]

    def results(self, fold: Fold) -> Generator[tuple[range, list[Handle]], None, None]:
        """Each shard's units and its result, on the lead, in order. Close it if you stop early."""
        with self.ordered() as order:
            shipments = self._shipments(order, self._team.put(fold))
            for number, (units, shipment) in enumerate(zip(self.units, shipments, strict=True)):
                wanted = purpose(self._run, "result of shard", number)
                yield units, self.shipper.receive(wanted, shipment)

    @contextmanager
    def ordered(self) -> Iterator[Ticket]:
        """The PassOrder that goes with each `shard`. Members keep its values during the block."""
        team, programs = self._team, {}
        if not self._deals:
            whole = self._with_feed(lambda feed: feed.shared)
            programs = {s: self._reading.program(self.shipper, s, whole) for s in self.shapes}
        values = list(self.shipper.shared)
        shared = self.shipper.send(purpose(self._run, "shared values"), values) if values else None
        with team.scope() as scope:
            yield team.put(PassOrder(self._run, scope, shared, programs))

    def shard(self, number: int) -> RowShard:
        """What a member needs to make this shard's rows."""
        chunks = [self._chunk(number, *own) for own in enumerate(self._shards[number])]
        give_back_reserved(self._runtime.session)
        return RowShard(number, chunks)

    def rows_on_lead(self, start: int, shape: Shape) -> list[Handle]:
        """Rows that are in no shard. They come through a parcel, so they need no spool later."""
        wanted = purpose(self._run, "last rows")
        return self.shipper.receive(wanted, self._dealt(wanted, start, shape))

    def _lay_out(self) -> str | None:
        work, reading, session = self._work, self._reading, self._runtime.session
        if has_old_grant(self._team, session, self._plan):
            return "of a table that has since been loaded again"
        if self._shared_bytes() > session.sizes.limit // _SHARED_PART:
            return "that needs over a quarter of a member's memory for weights or other values"
        if not self._deals:
            if not self._is_worthwhile(session.sizes):
                return "that is too small to gain"
            if work.any_order:
                reading.take_in_stored_order()
        sizes = reserve(session, lambda sizes: working_bytes(self._plan, sizes, work.scratch))
        if not self._deals and self._is_worthwhile(sizes):
            chunks = [self._positions(chunk) for shard in self._shards for chunk in shard]
            if not reading.is_scattered(chunks):
                return None
        self._deals = True
        if (work.cost or work.kept) and self._is_worthwhile(sizes):
            return None
        return "that would gain nothing, as the lead has to gather its rows,"

    def _is_worthwhile(self, sizes: Sizes) -> bool:
        """This cuts the rows into shards and chunks, to find out."""
        work, members = self._work, self._team.size
        in_chunk = max(1, chunk_rows(self._plan, sizes, work.scratch) // self._size)
        # A shard's output, and the job that describes it, are each held whole.
        in_shard = sizes.chunk // (2 * work.output_bytes or 1)
        sent = self._dealt_bytes() if self._deals else self._size * self._reading.sent_bytes
        in_shard = max(1, min(in_shard, sizes.chunk // sent if sent else work.units))
        bounds = costs.shard_bounds(work.units, in_shard, self._times(0).members, members)
        self._shards = [costs.cut(range(*ends), in_chunk) for ends in itertools.pairwise(bounds)]
        shards = len(self._shards)
        return shards > 1 and (work.kept or self._times(shards).pay(members, shards))

    def _times(self, shards: int) -> PassTimes:
        work, plan, unit = self._work, self._plan, UNIT_TIME / self._team.threads
        part = work.units * self._size / plan.rows
        making = part * plan.rows * plan.row_cost * unit
        folding = work.units * work.cost * unit
        reading, streaming = (part * size * READ_TIME for size in self._reading.block_bytes)
        on_lead = streaming + making
        results = (work.units * work.output_bytes + shards * work.result_bytes) * PARCEL_TIME
        lead = results + 2 * self._shared_bytes() * PARCEL_TIME
        if self._deals:
            dealing = work.units * self._dealt_bytes() * PARCEL_TIME
            members, lead = dealing + folding + results, lead + on_lead + dealing
        else:
            members = reading + making + folding + results
        return PassTimes(on_lead + folding, members, lead)

    def _shared_bytes(self) -> int:
        return self._work.shared_bytes + sum(type_of(x).nbytes for x in self._plan.shared)

    def _dealt_bytes(self) -> int:
        return self._size * sum(type_of(x).nbytes for x in self._plan.secrets) // self._plan.rows

    def _shipments(self, order: Ticket, fold: Ticket) -> Iterator[Shipment]:
        """The lead's jobs share its memory with the driver, which reserves and caches there."""
        session, done = self._runtime.session, 0
        while done < len(self._shards):
            try:
                shards = map(self.shard, range(done, len(self._shards)))
                for shipment in self._team.map(run_shard, shards, order, fold):
                    yield shipment
                    done += 1
                    give_back_reserved(session)
            except NoRoomError:
                if not session.column_cache:
                    raise
                session.column_cache.clear()
                session.flush(at_once=True)

    def _chunk(self, shard: int, place: int, units: range) -> ChunkRecipe | Shipment:
        positions, shape = self._positions(units), self._shape(units)
        if not self._deals:
            return self._reading.recipe(positions, shape)
        return self._dealt(purpose(self._run, "rows of shard", shard, place), positions[0], shape)

    def _dealt(self, wanted: str, start: int, shape: Shape) -> Shipment:
        positions = as_array(range(start, start + math.prod(shape)))
        return self._with_feed(
            lambda feed: self.shipper.send(wanted, feed.open(positions).take(0, shape))
        )

    def _with_feed(self, use: Callable[[Feed], T]) -> T:
        """A Feed's own spools are lost with the lead, but the next lead can make them again."""
        for _ in range(self._team.size):
            try:
                self._feed = self._feed or self._new_feed()
                return use(self._feed)
            except LostWithMemberError:
                self._feed = None
        return use(self._new_feed())

    def _new_feed(self) -> Feed:
        if self._open_feed is not None:
            return self._open_feed()
        feed = Feed(self._runtime, self._plan, self._work.scratch)
        if self._deals:
            feed.in_order()  # This regroups scattered rows.
        return feed

    def _positions(self, units: range) -> range:
        return range(units.start * self._size, units.stop * self._size)

    def _shape(self, units: range) -> Shape:
        return (len(units),) if self._work.batch is None else (len(units), self._work.batch)
