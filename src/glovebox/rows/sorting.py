"""A stable, oblivious sort of columns by several keys, in bounded memory."""

from collections.abc import Sequence

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.rows.blocks import Job, job, numbered_blocks
from glovebox.rows.collect import carried, collect_columns, to_carry
from glovebox.rows.column_sort import Records, sort_records
from glovebox.rows.records import MAX_ROWS, count_words, key_parts, ordinal, pack, unpack
from glovebox.rows.sharding.mapping import note_unsharded_rows


def sort_rows(
    runtime: Runtime,
    keys: Sequence[Secret],
    columns: Sequence[Secret],
    descending: bool | Sequence[bool] = False,
) -> list[Secret]:
    """`columns`, in the order of `keys`, of which the first counts most. It is computed now.

    A key is a column of numbers or ids, or a matrix of several. NaN is last in either direction.
    """
    rows = len(keys[0])
    require(rows <= MAX_ROWS, f"at most {MAX_ROWS:,} rows can be sorted")
    pairs = zip(keys, np.broadcast_to(descending, len(keys)), strict=True)
    ranks = [ordinal(part, down) for key, down in pairs for part in key_parts(key)]
    values = to_carry(columns)
    note_unsharded_rows(runtime, "a sort", rows)
    with job(runtime, 4 * rows * (count_words([*ranks, *values]) + 1)) as own:
        return carried(columns, _sort(own, ranks, values))


def _sort(job: Job, ranks: list[Secret], values: list[Secret]) -> list[Secret]:
    # Each row's number follows its keys, which leaves no ties.
    rows, keys, count = len(ranks[0]), count_words(ranks) + 1, len(ranks)
    words = keys + count_words(values)
    read = numbered_blocks(job.runtime, [*ranks, *values], job.block_rows(4 * words))
    records = Records(
        rows, (pack([*block[:count], numbers, *block[count:]]) for numbers, block in read)
    )
    blocks = sort_records(job, [records], keys, words, rows)
    return collect_columns(job.runtime, values, rows, (unpack(b[keys:], values) for b in blocks))
