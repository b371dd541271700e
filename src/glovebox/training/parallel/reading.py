"""Members read their own rows of a pool's tables, and keep them if they fit."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glovebox.client.programs import packed, unpacked
from glovebox.client.seat import Seat
from glovebox.client.session import Handle
from glovebox.client.team import Team
from glovebox.core.graph import Constant
from glovebox.core.lower import lower
from glovebox.core.secret import constant, node_of, placeholder, type_of
from glovebox.core.types import Array, TensorType
from glovebox.primitives.index import gather
from glovebox.rows.member_tables import pooled_leaves, source_at
from glovebox.rows.rowwise import RowWise, Selection
from glovebox.training.batches import Dataset


class TableRead(NamedTuple):
    """Stored `rows` of some columns, ascending, and each step's `places` among them."""

    digest: bytes
    columns: list[int]
    leaves: list[int]
    rows: Array
    places: Array


class BatchProgram(NamedTuple):
    """It takes each leaf's rows, the shared values and its `constants`, and gives a batch."""

    program: bytes
    constants: list[Array]
    types: list[TensorType]


class ShardRows(NamedTuple):
    """How a member makes one shard's batches for a round trip.

    `plain` has the rows of the leaves that are arrays, for each step.
    """

    batch: BatchProgram
    reads: list[TableRead]
    plain: dict[int, Array]


def is_readable(team: Team, plan: RowWise) -> bool:
    """Whether the rows come from the pool's tables and plain arrays, and not from the lead."""
    columns = sum(map(len, pooled_leaves(team, plan).values()))
    arrays = sum(isinstance(node_of(leaf.value).op, Constant) for leaf in plan.leaves)
    return columns + arrays == len(plan.leaves)


class RowPlanner:
    """On the driver: works out which rows each shard reads. The data must be readable."""

    def __init__(self, team: Team, data: Dataset) -> None:
        self._plan = plan = data.plan
        self.shared = data.runtime.handles(plan.shared)
        self._leaf_ops = [node_of(leaf.value).op for leaf in plan.leaves]
        self._groups, size = pooled_leaves(team, plan), 0
        for value, selection in (plan.leaves[at] for own in self._groups.values() for at in own):
            rows = selection.count if selection.lookups else plan.rows
            size += type_of(value).nbytes // len(value) * rows
        self._fits = size <= data.runtime.session.sizes.resident
        self._all_rows: dict[Selection, Array] = {}
        self._programs: dict[int, BatchProgram] = {}

    def rows(self, positions: Array) -> ShardRows:
        """`positions` is [steps, rows of the shard].

        A shuffled shard meets every row in time, so its member takes them all at once if they fit.
        """
        (steps, size), flat, reads = positions.shape, positions.ravel(), []
        takes_all = self._fits and bool((np.diff(flat) < 0).any())
        for (source, selection), leaves in self._groups.items():
            wanted = selection.at(flat)
            rows = self._every_row(selection) if takes_all else np.unique(wanted)
            places = rows.searchsorted(wanted).reshape(steps, -1)
            columns = [self._leaf_ops[leaf].column for leaf in leaves]
            reads.append(TableRead(source.header.digest, columns, leaves, rows, places))
        plain = {
            index: op.value[self._plan.leaves[index].selection.at(flat).reshape(steps, -1)]
            for index, op in enumerate(self._leaf_ops)
            if isinstance(op, Constant)
        }
        return ShardRows(self._program(size), reads, plain)

    def _every_row(self, selection: Selection) -> Array:
        if selection not in self._all_rows:
            rows = np.arange(selection.count) if selection.lookups else np.unique(selection.rows)
            self._all_rows[selection] = rows
        return self._all_rows[selection]

    def _program(self, size: int) -> BatchProgram:
        if size not in self._programs:
            leaves = [
                placeholder(TensorType((size * selection.span, *value.shape[1:]), value.dtype))
                for value, selection in self._plan.leaves
            ]
            shared = [placeholder(handle.type) for handle in self.shared]
            batch = self._plan.record(size, leaves, shared)
            program, sources = lower(batch, [*leaves, *shared])
            constants = sources[len(leaves) + len(shared) :]
            self._programs[size] = BatchProgram(packed(program), constants, [*map(type_of, batch)])
        return self._programs[size]


class RowCache:
    """On a member: the rows that it has read, up to the size of a resident table."""

    def __init__(self, seat: Seat) -> None:
        self._seat, self._room = seat, seat.session.sizes.resident
        self._kept: dict[object, list[Handle]] = {}

    def columns(self, read: TableRead) -> list[Handle]:
        key = read.digest, *read.columns, hashlib.sha256(read.rows.tobytes()).digest()
        if key in self._kept:
            return self._kept[key]
        columns = source_at(self._seat, read.digest).fetch(read.columns, read.rows)
        if (size := sum(column.type.nbytes for column in columns)) <= self._room:
            self._kept[key], self._room = columns, self._room - size
        return columns


class ShardReader:
    """On a member: holds one shard's rows for a round trip, and makes each step's batch."""

    def __init__(
        self, seat: Seat, cache: RowCache, rows: ShardRows, shared: Sequence[Handle]
    ) -> None:
        self._runtime, self._rows, self._shared = seat.runtime, rows, shared
        self._program = unpacked(rows.batch.program)
        self._columns = list(map(cache.columns, rows.reads))

    def batch(self, step: int) -> list[Handle]:
        runtime, rows = self._runtime, self._rows
        chosen = {
            leaf: gather(runtime.stored(column), constant(read.places[step]))
            for read, columns in zip(rows.reads, self._columns, strict=True)
            for leaf, column in zip(read.leaves, columns, strict=True)
        }
        leaves: dict[int, Handle | Array] = {leaf: own[step] for leaf, own in rows.plain.items()}
        leaves.update(zip(chosen, runtime.handles(list(chosen.values())), strict=True))
        inputs = [*(leaves[leaf] for leaf in sorted(leaves)), *self._shared, *rows.batch.constants]
        return runtime.session.run(self._program, inputs, rows.batch.types)
