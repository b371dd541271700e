"""Computes Secrets a chunk of rows at a time, so that none of them ever exists whole.

Streamed columns come in a window at a time. A chunk is gathered from the window, and from the
values that are resident, and the row-wise expression is applied to it.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from glovebox.client.runtime import Runtime, is_streamed
from glovebox.client.session import Handle, Sizes
from glovebox.client.workspace import reserve
from glovebox.core.graph import Constant, Node
from glovebox.core.lower import Lowered, lower
from glovebox.core.secret import constant, node_of, placeholder, type_of
from glovebox.core.types import INT64, Array, Shape, TensorType
from glovebox.primitives.index import gather
from glovebox.rows.overlap import Overlap, Places, overlap_of, rows_to_read
from glovebox.rows.row_rules import Rows, as_array, pick
from glovebox.rows.rowwise import RowWise, Selection
from glovebox.rows.shuffle import MAX_STRETCHES, Shuffle, window_bounds
from glovebox.rows.source import Source, Spool
from glovebox.sealed.table import BLOCK_SIZE

# The bytes that a window's row numbers take, for each row.
_INDEX_BYTES = 32
# A plain operand up to this size goes with each chunk.
_INLINE_BYTES = 1 << 12
_MIN_BLOCK_SIZE = 1 << 12
# Rows are regrouped if reading them in order would take more passes over their file than this.
_MAX_PASSES = 3


@dataclass
class _Reader:
    """The streamed leaves that take the same rows of one source.

    With `sliding` each position takes several rows, and `rows` has only the first of each.
    """

    source: Source
    rows: Rows
    leaves: list[int]
    columns: list[int]
    sliding: Selection | None = None
    overlap: Overlap | None = None
    regrouped: bool = False

    def fetch(self, positions: Array) -> tuple[list[Handle], Places]:
        """The columns in stored order, and where the rows of each position are in them."""
        if self.sliding:
            stored, within = rows_to_read(self.sliding, self.overlap, positions)
            return self.source.fetch(self.columns, stored), within
        stored, places = as_array(pick(self.rows, positions)), np.arange(len(positions))
        if (stored[1:] < stored[:-1]).any():
            order = stored.argsort()
            stored, places[order] = stored[order], places.copy()
        return self.source.fetch(self.columns, stored), places.__getitem__

    @property
    def row_bytes(self) -> int:
        return sum(self.source.type(column, 1).nbytes for column in self.columns)


class Feed:
    """The rows of `plan`'s Secrets. Making one evaluates whatever they need whole.

    Chunks leave room for `scratch` bytes for each of their rows, for the caller's work on them.
    """

    def __init__(self, runtime: Runtime, plan: RowWise, scratch: int = 0) -> None:
        self.runtime, self.plan, self.rows = runtime, plan, plan.rows
        self._session = runtime.session
        self.sizes = sizes = reserve(self._session, lambda s: working_bytes(plan, s, scratch))
        nodes = [node_of(leaf.value) for leaf in plan.leaves]
        readers: dict[tuple[Source, Selection], _Reader] = {}
        for index, (node, (_, selection)) in enumerate(zip(nodes, plan.leaves, strict=True)):
            if is_streamed(node):
                sliding = selection if selection.lookups else None
                new = _Reader(node.op.source, selection.first_rows, [], [], sliding)
                reader = readers.setdefault((node.op.source, selection), new)
                reader.leaves.append(index)
                reader.columns.append(node.op.column)
        self._readers = list(readers.values())

        plain = {index: node.op.value for index, node in enumerate(nodes) if is_plain(node)}
        room = sizes.window if self._readers else sizes.resident
        # Arrays too large to keep in the enclave stay here, and their rows go with each chunk.
        self._plain = plain if sum(array.nbytes for array in plain.values()) > room else {}
        held = [i for i, node in enumerate(nodes) if not is_streamed(node) and i not in self._plain]
        shared = [
            value
            for value in plan.shared
            if not is_plain(node_of(value)) or type_of(value).nbytes > _INLINE_BYTES
        ]
        handles = runtime.handles([*(plan.leaves[index].value for index in held), *shared])
        self._held = dict(zip(held, handles, strict=False))
        stored = dict(zip(map(id, shared), map(runtime.stored, handles[len(held) :]), strict=True))
        # The plan's shared values, which are now in the enclave unless they are small and plain.
        self.shared = [stored.get(id(value), value) for value in plan.shared]
        # The union of their labels is the label of the Secrets.
        self.handles: list[Handle] = [*handles, *(r.source.handle for r in self._readers)]

        self._window_rows = self._size_windows()
        self.chunk_rows = chunk_rows(plan, sizes, scratch)
        self._programs: dict[object, tuple[Lowered, list[TensorType]]] = {}
        self._shuffles: dict[int, Shuffle] = {}

    @property
    def streams(self) -> bool:
        return bool(self._readers)

    def in_order(self, batch: int = 1) -> Iterator[Array]:
        """The positions of each window, in order. All but the last hold whole batches."""
        for reader in filter(self._is_scattered, self._readers):
            self._regroup(reader)
        return self._ranges(batch) if self.streams else iter([np.arange(self.rows)])

    def shuffled(self, batch: int, random: Any = np.random) -> Iterator[Array]:
        """As `in_order`, in a new random order. Resident rows are one window."""
        if not self.streams or self.rows <= self._window_rows:
            return iter([random.permutation(self.rows)])
        if batch not in self._shuffles:
            # One order of blocks must suit all readers. Sliding windows cannot be stored in
            # another order without a copy of each, so theirs is the one.
            first = next((r for r in self._readers if r.sliding), self._readers[0])
            if len(self._readers) > 1 and not first.sliding:
                for reader in self._readers:
                    self._store_in_order(reader)
            bounds = window_bounds(self.rows, self._window_rows, batch)
            self._shuffles[batch] = Shuffle(first.rows, first.source.header.block_rows, bounds)
        return self._shuffles[batch].epoch(random)

    def in_any_order(self) -> Iterator[Array]:
        return (
            self._in_stored_order(self._readers[0]) if len(self._readers) == 1 else self.in_order()
        )

    def open(self, positions: Array) -> "Window":
        return Window(self, positions)

    def chunks(self, windows: Iterable[Array]) -> Iterator[list[Handle]]:
        """The Secrets, a chunk of rows at a time."""
        for positions in windows:
            window = self.open(positions)
            for start in range(0, len(positions), self.chunk_rows):
                yield window.take(start, (min(self.chunk_rows, len(positions) - start),))
            del window  # Two are never in the enclave at once.

    def _size_windows(self) -> int:
        """How many positions a window has room for. Marks the readers whose overlap it counts on.

        Overlapping sliding windows take only their step, and their reach once for each stretch.
        """
        room, sliding = self.sizes.window, [r for r in self._readers if r.sliding]
        each: float = _INDEX_BYTES + sum(r.row_bytes for r in self._readers if not r.sliding)
        # The first sets a shuffle's order, and a stretch ends where one of its blocks does.
        leading = overlap_of(sliding[0].sliding) if sliding and sliding[0].sliding else None
        for reader in sliding:
            assert reader.sliding is not None
            size, rows = reader.row_bytes + _INDEX_BYTES, float(reader.sliding.span)
            if leading and (overlap := overlap_of(reader.sliding)):
                stretch = sliding[0].source.header.block_rows / leading.step
                shared = overlap.step + overlap.reach / stretch
                ends = MAX_STRETCHES * overlap.reach * size
                if 2 * ends < room and shared < rows:
                    reader.overlap, room, rows = overlap, room - ends, shared
            each += size * rows
        return max(1, int(room // each))

    def _ranges(self, batch: int) -> Iterator[Array]:
        bounds = window_bounds(self.rows, self._window_rows, batch)
        return itertools.starmap(np.arange, itertools.pairwise(bounds))

    def _in_stored_order(self, reader: _Reader) -> Iterator[Array]:
        if isinstance(reader.rows, range):
            return self._ranges(1)
        order = reader.rows.argsort()
        return (np.sort(order[window]) for window in self._ranges(1))

    def _is_scattered(self, reader: _Reader) -> bool:
        """Whether windows of neighbouring positions would read the same blocks again and again."""
        if isinstance(reader.rows, range) or reader.regrouped or reader.sliding:
            return False
        block_rows, blocks = reader.source.header.block_rows, reader.source.header.blocks
        windows = (reader.rows[positions] // block_rows for positions in self._ranges(1))
        reads = itertools.accumulate(len(np.unique(window)) for window in windows)
        return any(count > _MAX_PASSES * blocks for count in reads)

    def _regroup(self, reader: _Reader) -> None:
        """The first half of an external sort: a window then reads one stretch of each run."""
        run = self.sizes.window * self._window_rows // self.rows
        block_size = min(max(run // 4, _MIN_BLOCK_SIZE), BLOCK_SIZE)
        self._respool(reader, self._in_stored_order(reader), block_size)
        reader.regrouped = True

    def _store_in_order(self, reader: _Reader) -> None:
        """Store a reader's rows in the order of their positions."""
        if not isinstance(reader.rows, range):
            if self._is_scattered(reader):
                self._regroup(reader)
            self._respool(reader, self._ranges(1), BLOCK_SIZE)
            reader.rows = range(self.rows)

    def _respool(self, reader: _Reader, windows: Iterable[Array], block_size: int) -> None:
        types = [reader.source.type(column) for column in reader.columns]
        each = [TensorType(type.shape[1:], type.dtype) for type in types]
        spool, rows = Spool(self._session, each, self.rows, block_size), np.empty(self.rows, INT64)
        for positions in windows:
            rows[positions] = np.arange(spool.rows, spool.rows + len(positions))
            handles, places = reader.fetch(positions)
            for start in range(0, len(positions), self.chunk_rows):
                ids = constant(places(slice(start, start + self.chunk_rows)))
                spool.append(
                    self.runtime.handles([gather(self.runtime.stored(h), ids) for h in handles])
                )
            del handles
        spool.finish()
        reader.source, reader.rows, reader.columns = spool, rows, list(range(len(types)))

    def _program(
        self, types: tuple[TensorType, ...], groups: tuple[int | None, ...], shape: Shape
    ) -> tuple[Lowered, list[TensorType]]:
        """The program for a chunk. Its inputs are the leaves, then each group's row numbers.

        A leaf whose group is None is sent with its rows already chosen.
        """
        if (key := (types, groups, shape)) not in self._programs:
            rows, values = math.prod(shape), list(map(placeholder, types))
            spans = [leaf.selection.span for leaf in self.plan.leaves]
            layouts = {at: _layout(shape, n) for at, n in zip(groups, spans, strict=True)}
            ids = [
                placeholder(TensorType(layouts[at], INT64))
                for at in range(len(set(groups) - {None}))
            ]
            pairs = zip(values, groups, strict=True)
            chosen = [value if at is None else gather(value, ids[at]) for value, at in pairs]
            leaves = [
                x.reshape(rows * span, *t.shape[1:])
                for x, t, span in zip(chosen, types, spans, strict=True)
            ]
            # A leaf that is wanted as it is needs no reshaping there and back, which would copy.
            direct = {id(leaf): x for leaf, x in zip(leaves, chosen, strict=True)}
            outputs = [
                direct.get(id(secret), secret).reshape(*shape, *secret.shape[1:])
                for secret in self.plan.record(rows, leaves, self.shared)
            ]
            self._programs[key] = lower(outputs, [*values, *ids]), [type_of(y) for y in outputs]
        return self._programs[key]


class Window:
    """The rows at `positions`, ready in the enclave for as long as this object lives."""

    def __init__(self, feed: Feed, positions: Array) -> None:
        self._feed = feed
        self._values: dict[int, Handle] = dict(feed._held)
        self._positions = positions
        # Leaves that take the same rows form a group. Each group has its places.
        self._places: list[Places] = []
        self._groups: dict[int, int] = {}
        for reader in feed._readers:
            handles, places = reader.fetch(positions)
            self._values.update(zip(reader.leaves, handles, strict=True))
            self._groups.update(dict.fromkeys(reader.leaves, len(self._places)))
            self._places.append(places)
        known: dict[Selection, int] = {}
        for index in feed._held:
            if (selection := feed.plan.leaves[index].selection) not in known:
                known[selection] = len(self._places)
                self._places.append(functools.partial(_rows_at, selection, positions))
            self._groups[index] = known[selection]

    def take(self, start: int, shape: Shape) -> list[Handle]:
        """The Secrets for the positions from `start` on, with their rows laid out as `shape`."""
        feed, part = self._feed, slice(start, start + math.prod(shape))
        leaves = range(len(feed.plan.leaves))
        values = [self._values.get(i) or self._plain_rows(i, part) for i in leaves]
        types = [v.type if isinstance(v, Handle) else TensorType(v.shape, v.dtype) for v in values]
        groups = tuple(map(self._groups.get, leaves))
        (program, sources), outputs = feed._program(tuple(types), groups, shape)
        ids = zip(self._places, program.inputs[len(values) :], strict=False)
        given = [*values, *(places(part).reshape(type.shape) for places, type in ids)]
        return feed._session.run(program, [*given, *sources[len(given) :]], outputs)

    def _plain_rows(self, leaf: int, part: slice) -> Array:
        rows = _rows_at(self._feed.plan.leaves[leaf].selection, self._positions, part)
        chosen: Array = self._feed._plain[leaf][rows]
        return chosen


def _rows_at(selection: Selection, positions: Array, part: slice) -> Array:
    return selection.at(positions[part])


def _layout(shape: Shape, span: int) -> Shape:
    """The shape of a chunk's row numbers, if each of its rows takes `span`."""
    return shape if span == 1 else (math.prod(shape) * span,)


def chunk_rows(plan: RowWise, sizes: Sizes, scratch: int = 0) -> int:
    return max(1, sizes.chunk // (plan.row_bytes + _index_bytes(plan) + scratch))


def working_bytes(plan: RowWise, sizes: Sizes, scratch: int = 0) -> int:
    """About the most that a Feed of `plan` takes in the enclave, beside what is resident."""
    streamed = sum(
        size * (selection.count if selection.lookups else plan.rows)
        for size, selection in _streamed_leaves(plan)
    )
    plain = sum(type_of(x).nbytes for x, _ in plan.leaves if is_plain(node_of(x)))
    uploaded = plain if plain <= (sizes.window if streamed else sizes.resident) else 0
    # The last chunk may still be held, and a run counts its outputs twice.
    chunks = 3 * min(sizes.chunk, plan.rows * (plan.row_bytes + _index_bytes(plan) + scratch))
    return min(sizes.window, streamed) + min(2 * sizes.piece, streamed) + chunks + 3 * uploaded


def _streamed_leaves(plan: RowWise) -> Iterator[tuple[int, Selection]]:
    """The bytes of each one's row, and its selection."""
    for value, selection in plan.leaves:
        if is_streamed(node_of(value)):
            yield type_of(value).nbytes // len(value), selection


def _index_bytes(plan: RowWise) -> int:
    return _INDEX_BYTES * max((leaf.selection.span for leaf in plan.leaves), default=1)


def is_plain(node: Node) -> bool:
    return isinstance(node.op, Constant) and node.handle() is None
