"""What a member does in a fit. It keeps a RowStore for each of its shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from glovebox.client.seat import Seat
from glovebox.core import tree
from glovebox.rows.sharding.jobs import PassOrder, RowShard, purpose, shard_inputs, shipped
from glovebox.rows.sharding.shipping import Shipment
from glovebox.trees.sharding.costs import KEPT_PART
from glovebox.trees.store import ChunkStep, Needs, Room, RowStore

# Stands for a Secret in a nest that travels.
SEALED = ...


class ShardName(NamedTuple):
    """`scope` is the fit's name in `seat.state`. `run` names a set of rows, and is never reused."""

    scope: str
    run: str
    number: int


class SweepOrder(NamedTuple):
    """A pass over one set of rows. `sealed` has the values that `shared` marks as SEALED."""

    number: int
    step: ChunkStep
    shared: Any
    sealed: Shipment | None


@dataclass
class _MemberRows:
    # The bytes that further stores may keep in the enclave.
    room: int
    stores: dict[ShardName, RowStore] = field(default_factory=dict)


def shared_purpose(run: str, sweep: int) -> str:
    return purpose(run, "splits of sweep", sweep)


def sums_purpose(shard: ShardName, sweep: int) -> str:
    return purpose(shard.run, f"sums of sweep {sweep}, shard", shard.number)


def open_shard(
    seat: Seat, shard: ShardName, first_row: int, needs: Needs, chunk_rows: int, part: int
) -> None:
    """Margins get the room first, as each round writes them. What has no room is spooled."""
    room = seat.session.sizes.limit // (KEPT_PART * part) - needs.beside
    own: _MemberRows = seat.state.setdefault(shard.scope, _MemberRows(max(0, room)))
    margins = min(needs.margins, own.room)
    columns = min(needs.rows * needs.row, own.room - margins)
    own.room -= margins + columns
    own.stores[shard] = RowStore(
        seat.runtime, needs.rows, needs.outputs, Room(chunk_rows, columns, margins), first_row
    )


def add_rows(seat: Seat, shard: ShardName, piece: RowShard, order: PassOrder) -> None:
    chunks, _ = shard_inputs(seat, piece, order)
    for handles in chunks:
        _store(seat, shard).add(list(map(seat.runtime.stored, handles)))
        del handles


def finish_shard(seat: Seat, shard: ShardName) -> None:
    _store(seat, shard).finish()


def catch_up(seat: Seat, shard: ShardName, orders: Sequence[SweepOrder]) -> None:
    """Move the margins as these earlier sweeps did."""
    for order in orders:
        _store(seat, shard).sweep(order.step, _shared(seat, shard, order), adding=False)


def sweep_shard(seat: Seat, shard: ShardName, order: SweepOrder) -> Shipment:
    sums = _store(seat, shard).sweep(order.step, _shared(seat, shard, order))
    return shipped(seat, sums_purpose(shard, order.number), seat.runtime.handles(tree.leaves(sums)))


def close_shards(seat: Seat, scope: str) -> None:
    for store in seat.state.pop(scope, _MemberRows(0)).stores.values():
        store.close()
    seat.session.forget_programs()
    seat.session.flush(at_once=True)


def _store(seat: Seat, shard: ShardName) -> RowStore:
    own: _MemberRows = seat.state[shard.scope]
    return own.stores[shard]


def _shared(seat: Seat, shard: ShardName, order: SweepOrder) -> Any:
    if order.sealed is None:
        return order.shared
    handles = order.sealed.open(seat.session, shared_purpose(shard.run, order.number))
    values = map(seat.runtime.stored, handles)
    return tree.map_leaves(lambda x: next(values) if x is SEALED else x, order.shared)
