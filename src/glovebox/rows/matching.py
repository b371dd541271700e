"""For each row of one table, the first row of another that has the same keys.

Both tables' records are sorted together, by their keys and then by a tag that puts the right
table's first. The first record of each key is copied along those that follow it, and the left
table's records are sorted back into their own order.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT32, INT64, require
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, concatenate
from glovebox.primitives.reduce import SegmentScan
from glovebox.rows.blocks import Job, job, numbered_blocks, regrouped
from glovebox.rows.collect import carried, collect_columns, to_carry
from glovebox.rows.column_sort import Records, sort_records
from glovebox.rows.records import LARGEST, MAX_ROWS, count_words, pack, unpack
from glovebox.rows.segments import starts_of
from glovebox.rows.sharding.mapping import note_unsharded_rows

# A right row's tag is its number less this, or LARGEST if it may not match. A left row's tag is
# its number, plus this if it may not match.
_FLAG = MAX_ROWS + 1
# A small right table is sorted with a part of the left at a time, as short sorts are cheaper.
# A part is this many times as long, or else fills a sort of `_SHORT` rows.
_TIMES, _SHORT = 8, 1 << 17


class Side(NamedTuple):
    """Keys, as columns of integers, and the rows that may match."""

    keys: Sequence[Secret]
    usable: Secret


class Matches(NamedTuple):
    """For each left row, whether a right row matches, and if so its columns.

    The counts are of usable rows that have the keys of an earlier one on their side.
    """

    found: Secret
    columns: list[Secret]
    right_duplicates: Secret
    left_duplicates: Secret | None


def match(
    runtime: Runtime, left: Side, right: Side, columns: Sequence[Secret], count_left: bool = False
) -> Matches:
    """`columns` are the right table's. It is computed now."""
    n, m, values = len(left.usable), len(right.usable), to_carry(columns)
    require(max(n, m) < MAX_ROWS, f"a join takes fewer than {MAX_ROWS:,} rows on each side")
    note_unsharded_rows(runtime, "a join", n + m)
    with job(runtime, 4 * (n + m) * (count_words([*left.keys, *values]) + 1)) as own:
        *moved, found, on_right, on_left = _Join(own, left, right, values, count_left).run()
    return Matches(found, carried(columns, moved), on_right, on_left if count_left else None)


class _Progress(NamedTuple):
    """Of the sorted records so far: the first with the last key, the last tag, and the counts."""

    head: Secret | None
    last: Secret
    on_right: Secret
    on_left: Secret


class _Join:
    def __init__(
        self, job: Job, left: Side, right: Side, values: list[Secret], count_left: bool
    ) -> None:
        self._job, self._left, self._right, self._values = job, left, right, values
        self._tag = count_words(left.keys)
        self._words = self._tag + 1 + count_words(values)
        self._size = job.block_rows(4 * self._words)
        self._count_left = count_left
        self._counts: list[Secret] = []

    def run(self) -> list[Secret]:
        """The values and whether they were found, and then the two counts."""
        like, rows = [*self._values, self._left.usable], len(self._left.usable)
        blocks = ([*unpack(b[1:], self._values), b[0] & 1 == 1] for b in self._answers())
        return [*collect_columns(self._job.runtime, like, rows, blocks), *self._counts]

    def _answers(self) -> Iterator[Secret]:
        """For each left row in order: twice its number, plus 1 if it matches; then the values."""
        runtime, n, m = self._job.runtime, len(self._left.usable), len(self._right.usable)
        step = min(self._size, max(_SHORT, 1 << (_TIMES * m).bit_length())) - m
        if n <= step or step < m or self._count_left:
            yield from self._match(
                Records(n, self._left_records()), Records(m, self._right_records())
            )
            return
        right = runtime.materialize(list(self._right_records()))
        for block in regrouped(runtime, self._left_records(), step):
            yield from self._match(Records(block.shape[1], [block]), Records(m, right))

    def _left_records(self) -> Iterator[Secret]:
        keys, usable = self._left
        for numbers, (ok, *own) in numbered_blocks(self._job.runtime, [usable, *keys], self._size):
            yield pack([*own, where(ok, numbers, numbers + _FLAG)])

    def _right_records(self) -> Iterator[Secret]:
        keys, usable = self._right
        columns = [usable, *keys, *self._values]
        for numbers, (ok, *own) in numbered_blocks(self._job.runtime, columns, self._size):
            yield pack([*own[: len(keys)], where(ok, numbers - _FLAG, LARGEST), *own[len(keys) :]])

    def _match(self, left: Records, right: Records) -> Iterator[Secret]:
        job, rows = self._job, left.rows + right.rows
        merged = sort_records(job, [right, left], self._tag + 1, self._words, rows)
        filled = Records(rows, self._filled(merged))
        return sort_records(job, [filled], 1, self._words - self._tag, left.rows)

    def _filled(self, blocks: Iterable[Secret]) -> Iterator[Secret]:
        state = _Progress(None, constant([-1], INT32), constant(0, INT64), constant(0, INT64))
        for block in blocks:
            answers, *rest = self._job.runtime.materialize(self._fill(block, state))
            state, self._counts = _Progress(*rest), rest[2:]
            del block
            yield answers

    def _fill(self, block: Secret, state: _Progress) -> list[Secret]:
        """Answers for a block's left records, which its right ones sort after; then the state."""
        (head, last, on_right, on_left), at = state, self._tag
        records, skip = (block, 0) if head is None else (concatenate([head, block], 1), 1)
        starts, rest = starts_of([records[word] for word in range(at)]), records[at:]
        heads = SegmentScan(1, "first")(rest, broadcast_to(starts, rest.shape))[:, skip:]
        tags, repeats = block[at], ~starts[skip:]
        found = ((tags < _FLAG) & (heads[0] < 0)).astype(INT32)
        places = where((tags >= 0) & (tags < LARGEST), 2 * (tags & MAX_ROWS) + found, LARGEST)
        if self._count_left:
            after_left = concatenate([last, tags[:-1]]) >= 0
            on_left = on_left + (repeats & after_left & (tags < _FLAG)).sum()
        return [
            concatenate([places[None], heads[1:]]),
            concatenate([block[:at, -1:], heads[:, -1:]]),
            tags[-1:],
            on_right + (repeats & (tags < 0)).sum(),
            on_left,
        ]
