"""Joins chunks of rows into one Secret: in the enclave, or sealed on the host if it is large."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from glovebox.client.runtime import Runtime
from glovebox.core.graph import Node, Streamed
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import TensorType
from glovebox.ops.codes import categories
from glovebox.ops.meaning import meaning_of
from glovebox.ops.shape import concatenate
from glovebox.rows.feed import Feed
from glovebox.rows.parcel_spool import ParcelSpool
from glovebox.rows.records import plain
from glovebox.rows.sharding.jobs import joined
from glovebox.rows.sharding.mapping import sharded_chunks
from glovebox.rows.sharding.passes import sharding_team
from glovebox.rows.source import Spool
from glovebox.sealed.table import BLOCK_SIZE

# Columns that take more than this part of the enclave's memory are spooled.
_PART = 16


class Collector:
    """Takes up to the rows of `most`, and spools them if those would take over `room` bytes."""

    def __init__(self, runtime: Runtime, most: TensorType, room: int) -> None:
        self._runtime, self._parts = runtime, list[Secret]()
        self._spool: Spool | ParcelSpool | None = None
        if most.nbytes > room:
            row = TensorType(most.shape[1:], most.dtype)
            if team := sharding_team(runtime):
                self._spool = ParcelSpool(runtime, team, row, most.shape[0])
            else:
                self._spool = Spool(runtime.session, [row], most.shape[0])

    def add(self, rows: Secret) -> None:
        if self._spool is None:
            self._parts.append(rows)
        else:
            self._spool.append(self._runtime.handles([rows]))

    def finish(self) -> Secret:
        """A Secret without history."""
        if self._spool is None:
            (whole,) = self._runtime.materialize([concatenate(self._parts)])
            self._parts.clear()
            return whole
        self._spool.finish()
        return Secret(Node(Streamed(self._spool, 0), (), self._spool.type(0), self._runtime))


def collect(feed: Feed) -> list[Secret]:
    """A feed's Secrets, whole in the enclave. What they are made from is never whole there."""
    chunks = sharded_chunks(feed.runtime, feed.plan, "a pass over rows", feed)
    return list(
        map(feed.runtime.stored, joined(feed.runtime, chunks or feed.chunks(feed.in_order())))
    )


def collect_columns(
    runtime: Runtime, like: Sequence[Secret], rows: int, blocks: Iterable[Sequence[Secret]]
) -> list[Secret]:
    """Columns of so many rows, from their blocks. Large ones share one spool."""
    types = [TensorType(column.shape[1:], column.dtype) for column in like]
    session = runtime.session
    if rows * sum(type.nbytes for type in types) <= session.sizes.limit // _PART:
        parts = zip(*map(runtime.materialize, blocks), strict=True)
        return runtime.materialize([own[0] if len(own) == 1 else concatenate(own) for own in parts])
    spool = Spool(session, types, rows, min(BLOCK_SIZE, session.sizes.piece // 4))
    try:
        for handles in map(runtime.handles, blocks):
            spool.append(handles)
            del handles
    except BaseException:
        spool.discard()
        raise
    spool.finish()
    return [Secret(Node(Streamed(spool, i), (), spool.type(i), runtime)) for i in range(len(like))]


def to_carry(columns: Sequence[Secret]) -> list[Secret]:
    """What moves when the columns' rows do: their numbers, and the masks in their meanings."""
    masks = [Secret(own.found) for own in map(meaning_of, columns) if own and own.found]
    return [*map(plain, columns), *masks]


def carried(columns: Sequence[Secret], moved: Sequence[Secret]) -> list[Secret]:
    """The columns with their meanings, from what `collect_columns` made of `to_carry`."""
    masks = map(node_of, moved[len(columns) :])
    for old, node in zip(columns, map(node_of, moved), strict=False):
        meaning = meaning_of(old)
        node.meaning = replace(meaning, found=next(masks)) if meaning and meaning.found else meaning
        node.op.categories = categories(old)
    return list(moved[: len(columns)])
