"""Where binned rows wait between passes: in the enclave as far as they fit, and else in a spool."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Sizes
from glovebox.client.workspace import reserve, spare_room, working
from glovebox.core import tree
from glovebox.core.secret import Secret, constant, type_of
from glovebox.core.types import FLOAT32, INT32, TensorType
from glovebox.ops.shape import broadcast_to, concatenate
from glovebox.rows.blocks import row_bytes
from glovebox.rows.feed import Feed, working_bytes
from glovebox.rows.rowwise import RowWise
from glovebox.rows.source import Spool
from glovebox.sealed.table import BLOCK_SIZE
from glovebox.trees.compiling import Compiler

# A longer chunk would save no time: a round trip is then a few per cent of a pass over it.
_MOST_ROWS = 1 << 20
# Rows are one chunk if working on them takes this part of the memory, and else chunks take this.
_WHOLE_PART, _CHUNK_PART = 4, 8
# What a step needs for each row and output: gradients, hessians, nodes and new margins.
_STEP_BYTES = 36
# Bytes that are never spare: for programs, and sealed blocks that are being read or written.
_OVERHEAD = 4 << 20


class Chunk(NamedTuple):
    """Some rows. One whose target is NaN does not count, and may hold anything."""

    # An int32 scalar: the first row's position among all rows.
    first_row: Secret
    # float32 [rows, outputs]: what the trees so far add to the base. They start at 0.
    margins: Secret
    binned: Secret
    targets: Secret
    weights: Secret | None = None


class ChunkStep(Protocol):
    """Plain, hashable data that only records ops. No result may depend on where chunks are cut."""

    def __call__(self, chunk: Chunk, shared: Any, /) -> tuple[Secret | None, Any]:
        """The chunk's new margins if they change, and a nest of sums over its rows."""


class Sweeper(Protocol):
    """The only way in which a fit touches rows."""

    def sweep(self, step: ChunkStep, shared: Any) -> Any:
        """Apply `step` to every chunk, and add up the sums. `shared` is a small nest."""


class Room(NamedTuple):
    """A chunk's rows, and the bytes of the enclave that columns and margins may keep."""

    chunk_rows: int
    columns: int
    margins: int
    # The part of `columns` that is free only once all rows have been read.
    later: int = 0


class _Pile:
    """Chunks in order. Those that fit in `room` bytes are in the enclave, and the rest spooled."""

    def __init__(self, runtime: Runtime, rows: int, room: int) -> None:
        self._runtime, self._rows_left, self._room = runtime, rows, room
        # A chunk's values, or its rows in the spool.
        self._chunks: list[list[Secret] | range] = []
        self._spool: Spool | None = None

    @property
    def spools(self) -> bool:
        return any(isinstance(chunk, range) for chunk in self._chunks)

    def add(self, values: list[Secret]) -> None:
        """The values must have been computed. Spooled ones can be read once all have come."""
        rows, session = len(values[0]), self._runtime.session
        size = sum(type_of(value).nbytes for value in values)
        if self._spool is None and size <= self._room:
            self._room -= size
            self._chunks.append(values)
        else:
            if self._spool is None:
                types = [TensorType(value.shape[1:], value.dtype) for value in values]
                block_size = min(BLOCK_SIZE, session.sizes.piece // 4)
                self._spool = Spool(session, types, self._rows_left, block_size)
            self._chunks.append(range(self._spool.rows, self._spool.rows + rows))
            self._spool.append(self._runtime.handles(values))
        self._rows_left -= rows

    def read(self, index: int) -> list[Secret]:
        if not isinstance(chunk := self._chunks[index], range):
            return chunk
        assert self._spool is not None
        handles = self._spool.fetch(range(len(self._spool.header.columns)), chunk)
        return list(map(self._runtime.stored, handles))

    def widen(self, room: int) -> None:
        """Keep so many bytes more in the enclave."""
        self._room += room
        for index, chunk in enumerate(self._chunks):
            if isinstance(chunk, range) and self._spool is not None:
                if (size := len(chunk) * self._spool.header.row_size) > self._room:
                    return
                self._room -= size
                self._chunks[index] = self.read(index)

    def drop(self, index: int) -> None:
        self._chunks[index] = []

    def close(self) -> None:
        self._chunks.clear()
        if self._spool is not None:
            self._spool.discard()


class RowStore:
    """The Sweeper of one enclave, once all its rows have been added. An error ends its use."""

    def __init__(
        self, runtime: Runtime, rows: int, outputs: int, room: Room, first_row: int = 0
    ) -> None:
        self._runtime, self._rows, self._outputs, self._room = runtime, rows, outputs, room
        self._call = Compiler(runtime)
        self._starts = range(first_row, first_row + rows, room.chunk_rows)
        self._columns = _Pile(runtime, rows, room.columns - room.later)
        self._margins = _Pile(runtime, rows, room.margins)
        # The rows so far, and the parts of the chunk that is not yet full.
        self._added, self._parts = 0, list[list[Secret]]()

    def add(self, piece: Sequence[Secret]) -> None:
        """The next rows, as binned rows, targets and maybe weights."""
        rows, size = len(piece[0]), self._room.chunk_rows
        cuts = range(size - self._added % size, rows, size)
        for start, stop in itertools.pairwise([0, *cuts, rows]):
            self._parts.append([column[start:stop] for column in piece])
            self._added += stop - start
            if self._added % size == 0 or self._added == self._rows:
                joined = [concatenate(own) for own in zip(*self._parts, strict=True)]
                joined, self._parts = self._runtime.materialize(joined), []
                self._columns.add(joined)
                del joined

    def finish(self) -> None:
        """Make the margins. This may use the memory that reading the rows took."""
        self._columns.widen(self._room.later)
        for start in self._starts:
            shape = min(self._room.chunk_rows, self._starts.stop - start), self._outputs
            zeros = broadcast_to(constant(0, FLOAT32), shape)
            self._margins.add(self._runtime.materialize([zeros]))

    def whole(self) -> Chunk | None:
        """All the rows, if they are one chunk in the enclave."""
        if len(self._starts) > 1 or self._columns.spools or self._margins.spools:
            return None
        first_row = constant(self._starts[0], INT32)
        return Chunk(first_row, *self._margins.read(0), *self._columns.read(0))

    def sweep(self, step: ChunkStep, shared: Any, adding: bool = True) -> Any:
        """Without `adding`, it only changes the margins."""
        old, new = self._margins, _Pile(self._runtime, self._rows, self._room.margins)
        totals = None
        try:
            for index, start in enumerate(self._starts):
                first_row: Any = np.array(start, INT32)
                chunk = Chunk(first_row, *old.read(index), *self._columns.read(index))
                margins, totals = self._call(_Adding(step, adding), chunk, shared, totals)
                del chunk
                if margins is not None:
                    self._margins = new
                    old.drop(index)
                    new.add([margins])
                del margins
        finally:
            if self._margins is new:
                old.close()
        return totals

    def close(self) -> None:
        self._parts.clear()
        self._columns.close()
        self._margins.close()


@dataclass(frozen=True)
class _Adding:
    """A step that adds its sums to those of the chunks before, in the same program."""

    step: ChunkStep
    adding: bool

    def __call__(self, chunk: Chunk, shared: Any, totals: Any) -> tuple[Secret | None, Any]:
        margins, sums = self.step(chunk, shared)
        if totals is not None:
            pairs = zip(tree.leaves(totals), tree.leaves(sums), strict=True)
            sums = tree.rebuild(sums, (total + part for total, part in pairs))
        return margins, sums if self.adding else None


class WholeRows:
    """The Sweeper that only records, so that many rounds can be one program."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk

    def sweep(self, step: ChunkStep, shared: Any) -> Any:
        margins, sums = step(self.chunk, shared)
        if margins is not None:
            self.chunk = self.chunk._replace(margins=margins)
        return sums


@contextmanager
def open_store(
    runtime: Runtime, columns: Sequence[Secret], outputs: int, beside: int, part: int = 1
) -> Iterator[Sweeper]:
    """Compute the binned rows, targets and maybe weights in one pass, and keep them for the block.

    They take at most 1 / `part` of the memory, and leave `beside` bytes for the caller's work.
    """
    session, plan = runtime.session, RowWise(columns)
    needs = Needs(plan.rows, row_bytes(columns), outputs, beside)
    with session.lock, working(session):
        sizes = reserve(session, lambda sizes: needs.least(sizes, working_bytes(plan, sizes)))
        feed = Feed(runtime, plan)
        with (
            reserved_room(runtime, needs, sizes, working_bytes(plan, sizes), part) as room,
            closing(RowStore(runtime, plan.rows, outputs, room)) as store,
        ):
            for handles in feed.chunks(feed.in_order()):
                store.add(list(map(runtime.stored, handles)))
                del handles
            del feed
            store.finish()
            yield store


class Needs(NamedTuple):
    """What a store asks of the enclave's memory, in bytes. `row` is for the columns of one row."""

    rows: int
    row: int
    outputs: int
    beside: int

    @property
    def margins(self) -> int:
        return self.rows * self.outputs * FLOAT32.itemsize

    def chunk_rows(self, sizes: Sizes) -> int:
        """Chunks are of one length, but for a last that is a few rows shorter."""
        limit = sizes.limit * sizes.chunk // Sizes.within(sizes.limit).chunk
        is_whole = self.rows * self._working_row <= limit // _WHOLE_PART
        most = limit // (_WHOLE_PART if is_whole else _CHUNK_PART) // self._working_row
        chunks = math.ceil(self.rows / max(1, min(most, _MOST_ROWS)))
        return math.ceil(self.rows / chunks)

    def filling(self, sizes: Sizes, reading: int) -> int:
        """Beside what is kept: what reading takes, and a chunk's pieces as they are joined."""
        return reading + 2 * self.chunk_rows(sizes) * self.row + self._overhead(sizes)

    def sweeping(self, sizes: Sizes) -> int:
        return self.chunk_rows(sizes) * self._working_row + self.beside + self._overhead(sizes)

    def least(self, sizes: Sizes, reading: int) -> int:
        return max(self.filling(sizes, reading), self.sweeping(sizes))

    @property
    def _working_row(self) -> int:
        """A spooled chunk's columns come in, or are sealed, beside the step's own values."""
        return self.row + max(self.outputs * _STEP_BYTES, self.row)

    def _overhead(self, sizes: Sizes) -> int:
        return min(_OVERHEAD, sizes.limit // _CHUNK_PART)


@contextmanager
def reserved_room(
    runtime: Runtime, needs: Needs, sizes: Sizes, reading: int, part: int = 1
) -> Iterator[Room]:
    """`needs.least` must be reserved already. Margins come first, as each round writes them."""
    chunk_rows, least = needs.chunk_rows(sizes), needs.least(sizes, reading)
    columns = needs.rows * needs.row
    if chunk_rows == needs.rows:  # Its place is part of what was reserved.
        yield Room(chunk_rows, columns, needs.margins)
        return
    wanted = min(columns + needs.margins, sizes.limit // part)
    with spare_room(runtime.session, least, wanted) as spare:
        while_sweeping = spare + least - needs.sweeping(sizes)
        while_filling = spare + least - needs.filling(sizes, reading)
        margins = min(needs.margins, while_sweeping)
        columns = while_sweeping - margins
        yield Room(chunk_rows, columns, margins, max(0, columns - while_filling))
