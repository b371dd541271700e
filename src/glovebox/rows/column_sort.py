"""Sorts any number of records in a pattern that depends only on sizes, by a column sort.

Records that fit in one block take one sorting network. Others take three passes:

1. Runs of records are sorted, and each is dealt to the columns in turn, like cards.
2. Each column is sorted, which only merges its pieces.
3. The columns are merged a piece of each at a time, and the last piece of the result is held back.

Of the records below any bound, each run deals all columns the same number, or some one more. So
the columns keep step to within one record for each run, and a piece of `runs * columns` records
covers the difference. A run or a column that exceeds a block is sorted in the same way.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from glovebox.core.secret import Secret
from glovebox.ops.shape import concatenate
from glovebox.primitives.order import Lexsort
from glovebox.rows.blocks import Job, regrouped
from glovebox.rows.records import lengthened, widened
from glovebox.rows.shelf import Piece, Shelf

# With many columns, each piece touches most cache lines of its block. So the block is first dealt
# within tiles that stay in the cache, and that have `_TILE` records for each column.
_MANY_COLUMNS, _TILE = 12, 128


class Records(NamedTuple):
    """So many records, in blocks. Words that they lack count as zeros, and are not moved."""

    rows: int
    blocks: Iterable[Secret]


def sort_records(
    job: Job, parts: Sequence[Records], keys: int, words: int, first: int, run: int = 1
) -> Iterator[Secret]:
    """The `first` records of all parts, in the order of their first `keys` words, in blocks.

    One record may be copied over another that has equal keys. Each `run` of them is in order.
    """
    size = job.block_rows(4 * words)
    if sum(part.rows for part in parts) <= size:
        yield _merged((b for part in parts for b in part.blocks), keys, words, run)[:, :first]
        return
    count, length = _layout([part.rows for part in parts], size)
    blocks = sum(_divided(part.rows, count * length) for part in parts)
    if blocks > count:
        job.spare = 0  # Each sort within this one holds blocks of its own.

    shelf, dealt = Shelf(job, words * blocks * count, length), []
    for block in _sorted_runs(job, parts, keys, words, count, length):
        block = _dealt(job, block, count, length)
        dealt.append(shelf.put(block))
        del block

    # No column has more of the first records than its share, and one more from each run.
    wanted = min(blocks, _divided(first // count + count + 1, length))
    later, columns = Shelf(job, words * wanted * count, length), []
    for column in zip(*dealt, strict=True):
        whole = Records(blocks * length, _taken(shelf, column, count))
        merged = sort_records(job, [whole], keys, words, wanted * length, length)
        columns.append(list[Piece]())
        for block in regrouped(job.runtime, merged, count * length):
            columns[-1] += later.put(block.reshape(words, -1, length).transpose(1, 0, 2))
            del block
    shelf.discard()

    held: list[Secret] = []
    for left, row in zip(reversed(range(wanted)), zip(*columns, strict=True), strict=True):
        pieces = itertools.chain(held, _taken(later, row, count))
        (block,) = job.runtime.materialize([_merged(pieces, keys, words, length)])
        ready = min(first, block.shape[1] - (length if left else 0))
        held, first = [block[:, -length:]], first - ready
        if ready:
            yield block[:, :ready]


def _dealt(job: Job, block: Secret, count: int, length: int) -> Secret:
    """A piece for each column: [count, words, ...]."""
    if count < _MANY_COLUMNS or length <= _TILE:
        return block.reshape(len(block), length, count).transpose(2, 0, 1)
    tiles = block.reshape(len(block), -1, _TILE, count).transpose(0, 1, 3, 2)
    return job.runtime.materialize([tiles])[0].transpose(2, 0, 1, 3)


def _taken(shelf: Shelf, pieces: Sequence[Piece], most: int) -> Iterator[Secret]:
    for start in range(0, len(pieces), most):
        yield from shelf.take(pieces[start : start + most])


def _merged(blocks: Iterable[Secret], keys: int, words: int, run: int) -> Secret:
    return Lexsort(1, keys, run)(concatenate([widened(block, words) for block in blocks], 1))


def _layout(rows: Sequence[int], size: int) -> tuple[int, int]:
    """The number of columns, and the length of a piece. A block has a piece of each column."""
    length = 1 << (size // 3).bit_length() - 1

    def blocks(count: int) -> int:
        return sum(_divided(own, count * length) for own in rows)

    # Shorter pieces allow more columns, while a piece still covers their difference.
    while blocks(most := size // length - 1) > most:
        if (size // (length // 2) - 1) ** 2 > length // 2:
            return most, length
        length //= 2
    return next(n for n in range(2, most + 1) if blocks(n) == blocks(most) <= n), length


def _sorted_runs(
    job: Job, parts: Sequence[Records], keys: int, words: int, count: int, length: int
) -> Iterator[Secret]:
    """At most `count` sorted runs, end to end, in blocks of `count` pieces."""
    size = count * length
    total = sum(_divided(part.rows, size) for part in parts)
    blocks = (
        lengthened(b, size) for part in parts for b in regrouped(job.runtime, part.blocks, size)
    )
    if total <= count:
        yield from map(Lexsort(1, keys, 1), blocks)
        return
    each = _divided(total, count)
    for start in range(0, total, each):
        own = min(each, total - start)
        run = Records(own * size, itertools.islice(blocks, own))
        yield from regrouped(job.runtime, sort_records(job, [run], keys, words, run.rows), size)


def _divided(count: int, size: int) -> int:
    return -(-count // size)
