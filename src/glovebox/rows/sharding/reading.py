"""Which blocks of which tables the rows of a plan come from, and how a member gets at them."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from glovebox.client.team import Team
from glovebox.core.graph import Streamed
from glovebox.core.secret import Secret, node_of, placeholder, type_of
from glovebox.core.types import Array, Shape, TensorType
from glovebox.rows.feed import is_plain
from glovebox.rows.member_tables import pooled_leaves
from glovebox.rows.row_rules import Rows, as_array, pick
from glovebox.rows.rowwise import RowWise, Selection
from glovebox.rows.sharding.jobs import ChunkRecipe, ColumnRead
from glovebox.rows.sharding.shipping import BoundProgram, Shipper
from glovebox.rows.source import Source

# Members do not read rows that are so scattered that they would take more passes than this.
_MAX_PASSES = 3


class LeafReads:
    """Sorts a plan's leaves into columns of a pool's tables, plain arrays, and the lead's own."""

    def __init__(self, team: Team, plan: RowWise) -> None:
        self._plan = plan
        self._nodes = [node_of(leaf.value) for leaf in plan.leaves]
        self._groups = pooled_leaves(team, plan)
        self._plain = [index for index, node in enumerate(self._nodes) if is_plain(node)]
        self._leaves = [*(index for own in self._groups.values() for index in own), *self._plain]
        # The positions in the order in which they are taken, unless that is their own.
        self._order: Array | None = None

    @property
    def needs_lead(self) -> bool:
        """Whether some rows are only there: a spool's, or those that it has computed and kept."""
        return len(self._leaves) < len(self._nodes)

    @property
    def sent_bytes(self) -> int:
        """For each row: its row numbers and plain values, which a shard's job holds."""
        numbers = sum(8 * own.span for _, own in self._groups if not _is_range(own))
        leaves = [self._plan.leaves[index] for index in self._plain]
        return numbers + sum(type_of(x).nbytes // len(x) * own.span for x, own in leaves)

    def take_in_stored_order(self) -> None:
        """For a pass that takes its rows in any order. Then even a split's blocks are read once."""
        selections = {selection for _, selection in self._groups}
        if len(selections) == 1 and not isinstance(rows := selections.pop().first_rows, range):
            self._order = rows.argsort(kind="stable")

    @functools.cached_property
    def block_bytes(self) -> tuple[int, int]:
        """Of the blocks that hold the rows, and of those that the lead would have to read too."""
        every = streamed = 0
        for (source, selection), leaves in self._groups.items():
            size = _blocks(source, selection.first_rows) * source.header.record_size(1)
            every += size
            streamed += size * isinstance(self._nodes[leaves[0]].op, Streamed)
        return every, streamed

    def is_scattered(self, chunks: Sequence[range]) -> bool:
        """Whether chunks of these positions would read the same blocks again and again."""
        return any(
            sum(_blocks(source, pick(selection.first_rows, self._positions(own))) for own in chunks)
            > _MAX_PASSES * source.header.blocks + len(chunks)
            for source, selection in self._groups
        )

    def recipe(self, chunk: range, shape: Shape) -> ChunkRecipe:
        positions, leaves = self._positions(chunk), self._plan.leaves
        reads = [
            ColumnRead(
                source.header.digest,
                [self._nodes[index].op.column for index in own],
                _stored_rows(selection, positions),
            )
            for (source, selection), own in self._groups.items()
        ]
        plain = [
            self._nodes[index].op.value[leaves[index].selection.at(as_array(positions))]
            for index in self._plain
        ]
        return ChunkRecipe(shape, reads, plain)

    def program(self, shipper: Shipper, shape: Shape, shared: Sequence[Secret]) -> BoundProgram:
        """It takes what a recipe gives. The rows of its outputs are laid out as `shape`."""
        rows = math.prod(shape)
        leaves = [
            placeholder(TensorType((rows * selection.span, *value.shape[1:]), value.dtype))
            for value, selection in self._plan.leaves
        ]
        outputs = [y.reshape(*shape, *y.shape[1:]) for y in self._plan.record(rows, leaves, shared)]
        return shipper.program(outputs, [leaves[index] for index in self._leaves])

    def _positions(self, chunk: range) -> Rows:
        return chunk if self._order is None else pick(self._order, chunk)


def _is_range(selection: Selection) -> bool:
    return isinstance(selection.rows, range) and not selection.lookups


def _stored_rows(selection: Selection, positions: Rows) -> Rows:
    if selection.lookups:
        return selection.at(as_array(positions))
    return pick(selection.rows, positions)


def _blocks(source: Source, rows: Rows) -> int:
    size = source.header.block_rows
    if isinstance(rows, range):
        return min(len(rows), abs(rows[-1] // size - rows[0] // size) + 1)
    blocks = rows // size
    return int(np.count_nonzero(np.bincount(blocks - blocks.min())))
