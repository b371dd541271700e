"""Work that takes rows in order, a block at a time, and whose results are whole columns."""

import traceback
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from glovebox.client.runtime import Runtime, is_streamed
from glovebox.client.session import Sizes
from glovebox.client.workspace import reserve, spare_room, working
from glovebox.core.secret import Secret, node_of, type_of
from glovebox.ops.shape import concatenate
from glovebox.rows.feed import Feed
from glovebox.rows.records import row_numbers
from glovebox.rows.rowwise import RowWise

# A block takes this part of the enclave's memory, and so many blocks are there at once: the input,
# its copy, the kernel's scratch and output, results that count twice, and the block before.
_PART, _AT_ONCE = 20, 8
_MIN_ROWS = 128
# Bytes that are never spare: for programs, and sealed blocks that are being read or written.
_OVERHEAD = 2 << 20


@dataclass
class Job:
    """The memory of one sort, scan or join, in bytes."""

    runtime: Runtime
    block: int
    # What is left for rows that wait between two passes. The others wait in a spool.
    spare: int
    # What holds those rows. Each has a method `discard`.
    shelves: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)

    def block_rows(self, row_bytes: int) -> int:
        return max(_MIN_ROWS, self.block // row_bytes)


@contextmanager
def job(runtime: Runtime, size: int) -> Iterator[Job]:
    """Memory for work on `size` bytes in all. After an error, what it held is freed at once."""
    session = runtime.session

    def block(sizes: Sizes) -> int:
        return sizes.limit // _PART * sizes.chunk // session.sizes.chunk

    def need(sizes: Sizes) -> int:
        return _AT_ONCE * min(size, block(sizes)) + min(4 * size, sizes.window + 3 * sizes.chunk)

    # Work that fits in memory takes few runs, whose programs are worth keeping for the next call.
    is_long = size > session.sizes.limit // 4
    with session.without_caching() if is_long else session.lock, working(session):
        sizes = reserve(session, need)
        with spare_room(session, need(sizes) + _OVERHEAD, size * (size > block(sizes))) as spare:
            own = Job(runtime, block(sizes), spare)
            try:
                yield own
            except BaseException as error:
                # A notebook keeps the last traceback, whose frames would keep blocks and files.
                for shelf in own.shelves:
                    shelf.discard()
                traceback.clear_frames(error.__traceback__)
                raise


def read_blocks(runtime: Runtime, columns: Sequence[Secret], size: int) -> Iterator[list[Secret]]:
    """The columns in order, at most `size` rows at a time."""
    nodes, rows = list(map(node_of, columns)), len(columns[0])
    if rows <= size and not any(node.streamed for node in nodes):
        yield list(columns)
        return
    if _is_stored_in_order(plan := RowWise(columns)):
        step = max(1, min(size, runtime.session.sizes.window // plan.row_bytes))
        # Until a block is computed it keeps its stored rows, and a caller may hold many blocks.
        narrows = step < size and row_bytes(leaf.value for leaf in plan.leaves) > row_bytes(columns)
        finish = runtime.materialize if narrows else list
        for start in range(0, rows, step):
            yield finish(_stretch(runtime, plan, slice(start, start + step)))
        return
    feed = Feed(runtime, plan)
    feed.chunk_rows = min(feed.chunk_rows, size)
    for handles in feed.chunks(feed.in_order()):
        yield list(map(runtime.stored, handles))


def row_bytes(columns: Iterable[Secret]) -> int:
    return sum(type_of(column).nbytes // len(column) for column in columns)


def _is_stored_in_order(plan: RowWise) -> bool:
    """Whether it is made of plain values and stretches of stored rows, so needs no gather."""
    stored = (node_of(leaf.value) for leaf in plan.leaves)
    return (
        all(node.handle() is not None or is_streamed(node) for node in stored)
        and all(node_of(value).runtime is None for value in plan.shared)
        and all(
            isinstance(own.rows, range) and own.rows.step == 1 and not own.lookups
            for _, own in plan.leaves
        )
    )


def _stretch(runtime: Runtime, plan: RowWise, part: slice) -> list[Secret]:
    """Some rows of such a plan. A file's columns are fetched together."""
    leaves, wanted = dict[int, Secret](), dict[tuple[Any, Any], dict[int, int]]()
    for place, (value, selection) in enumerate(plan.leaves):
        rows = selection.rows[part]
        if is_streamed(node := node_of(value)):
            wanted.setdefault((node.op.source, rows), {})[place] = node.op.column
        else:
            leaves[place] = value[rows[0] : rows[-1] + 1]
    for (source, own), columns in wanted.items():
        handles = source.fetch(list(columns.values()), own)
        leaves.update(zip(columns, map(runtime.stored, handles), strict=True))
    return plan.record(len(rows), [leaves[place] for place in sorted(leaves)])


def numbered_blocks(
    runtime: Runtime, columns: Sequence[Secret], size: int
) -> Iterator[tuple[Secret, list[Secret]]]:
    """As `read_blocks`, with the numbers of each block's rows."""
    done = 0
    for block in read_blocks(runtime, columns, size):
        yield row_numbers(done, len(block[0])), block
        done += len(block[0])


def regrouped(runtime: Runtime, blocks: Iterable[Secret], size: int) -> Iterator[Secret]:
    """The same records, in blocks of `size`. The last may be shorter."""
    parts, room = list[Secret](), size
    for block in blocks:
        # A block that is cut is computed first, or each of its parts would compute all of it.
        rest = runtime.materialize([block])[0] if block.shape[1] > room else block
        while rest.shape[1] >= room:
            parts.append(rest[:, :room])
            rest, room = rest[:, room:], size
            yield _joined(parts)
        if rest.shape[1]:
            parts.append(rest)
            room -= rest.shape[1]
        del block, rest
    if parts:
        yield _joined(parts)


def _joined(parts: list[Secret]) -> Secret:
    """This empties the list, so that a generator holds none of what it has yielded."""
    joined = concatenate(parts, 1)
    parts.clear()
    return joined
