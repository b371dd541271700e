"""What a member does with a shard: it reads the rows a chunk at a time, and folds the chunks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from glovebox.client.messages import addressed
from glovebox.client.runtime import Runtime
from glovebox.client.seat import Seat
from glovebox.client.session import Handle
from glovebox.core.secret import constant
from glovebox.core.types import Array, Shape
from glovebox.ops.shape import concatenate
from glovebox.primitives.index import gather
from glovebox.rows.member_tables import source_at
from glovebox.rows.row_rules import Rows, as_array
from glovebox.rows.sharding.shipping import BoundProgram, Shipment


class Fold(Protocol):
    """Plain data that makes a shard's result from its chunks, given the pass's shared values."""

    def __call__(
        self, runtime: Runtime, chunks: Iterator[list[Handle]], shared: list[Handle], /
    ) -> list[Handle]: ...


class ColumnRead(NamedTuple):
    """Stored rows of some columns, in the order in which they are wanted."""

    digest: bytes
    columns: list[int]
    rows: Rows


class ChunkRecipe(NamedTuple):
    """The program for this `shape` makes the chunk from the columns, and then the plain rows."""

    shape: Shape
    reads: list[ColumnRead]
    plain: list[Array]


class RowShard(NamedTuple):
    """A chunk that members cannot read comes ready from the lead."""

    number: int
    chunks: list[ChunkRecipe | Shipment]


class PassOrder(NamedTuple):
    """What all shards of a pass have in common. `run` is never used again."""

    run: str
    scope: str
    shared: Shipment | None
    programs: dict[Shape, BoundProgram]


def purpose(run: str, what: str, *place: int) -> str:
    return " ".join([f"pass {run}, {what}", *map(str, place)])


def run_shard(seat: Seat, shard: RowShard, order: PassOrder, fold: Fold) -> Shipment:
    values = fold(seat.runtime, *shard_inputs(seat, shard, order))
    return shipped(seat, purpose(order.run, "result of shard", shard.number), values)


def shipped(seat: Seat, wanted: str, values: Sequence[Handle]) -> Shipment:
    """A member's values, sealed for that purpose."""
    return Shipment(seat.seal(addressed(wanted, values)), [value.caveats for value in values])


def shard_inputs(
    seat: Seat, shard: RowShard, order: PassOrder
) -> tuple[Iterator[list[Handle]], list[Handle]]:
    """The shard's chunks, each made when it is asked for, and the pass's shared values."""
    session = seat.session
    if order.shared is not None and order.scope not in seat.state:
        seat.state[order.scope] = order.shared.open(session, purpose(order.run, "shared values"))
    shared = seat.state.get(order.scope, [])

    def made(place: int, chunk: ChunkRecipe | Shipment) -> list[Handle]:
        if isinstance(chunk, Shipment):
            return chunk.open(session, purpose(order.run, "rows of shard", shard.number, place))
        columns = [column for read in chunk.reads for column in _read(seat, read)]
        return order.programs[chunk.shape].run(session, [*columns, *chunk.plain], shared)

    return (made(place, chunk) for place, chunk in enumerate(shard.chunks)), shared


def joined(runtime: Runtime, chunks: Iterator[list[Handle]], _: object = None) -> list[Handle]:
    """The Fold that puts the chunks end to end."""
    columns = [list(map(runtime.stored, parts)) for parts in zip(*chunks, strict=True)]
    return runtime.handles([own[0] if len(own) == 1 else concatenate(own) for own in columns])


def _read(seat: Seat, read: ColumnRead) -> list[Handle]:
    source, runtime = source_at(seat, read.digest), seat.runtime
    if isinstance(read.rows, range) and read.rows.step > 0:
        return source.fetch(read.columns, read.rows)
    stored, places = np.unique(as_array(read.rows), return_inverse=True)
    ids = constant(places)
    columns = source.fetch(read.columns, stored)
    return runtime.handles([gather(runtime.stored(column), ids) for column in columns])
