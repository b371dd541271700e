"""Segments of sorted rows: where they start, scans within them, and compaction."""

import functools
import operator
from collections.abc import Iterator, Sequence

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT32, FLOAT64
from glovebox.ops.shape import broadcast_to, concatenate
from glovebox.primitives.reduce import SegmentScan
from glovebox.rows.blocks import job, read_blocks, row_bytes
from glovebox.rows.collect import carried, collect_columns, to_carry
from glovebox.rows.records import key_parts, ordinal
from glovebox.rows.sorting import sort_rows


def starts_of(parts: Sequence[Secret]) -> Secret:
    """Where any of some resident columns of integers differs from the row before."""
    differs = functools.reduce(operator.or_, (part[1:] != part[:-1] for part in parts))
    return concatenate([constant([True]), differs])


def scan(kind: str, column: Secret, starts: Secret) -> Secret:
    """A resident column's "sum", "min", "max" or "first" so far in its segment. NaN spreads."""
    if kind == "min":
        flip = operator.neg if column.dtype.kind == "f" else operator.invert
        least: Secret = flip(scan("max", flip(column), starts))
        return least
    flags = broadcast_to(starts.reshape(-1, *[1] * (column.ndim - 1)), column.shape)
    return SegmentScan(0, kind)(column, flags)


def segment_starts(runtime: Runtime, keys: Sequence[Secret], reverse: bool = False) -> Secret:
    """Whether each row's keys differ from those of the row before, or with `reverse`, after.

    NaN equals NaN, and a missing id another.
    """
    step = -1 if reverse else 1
    parts = [ordinal(part)[::step] for key in keys for part in key_parts(key)]

    def blocks(size: int) -> Iterator[list[Secret]]:
        last: list[Secret] = []
        for block in read_blocks(runtime, parts, size):
            joined = [concatenate(pair) for pair in zip(last, block, strict=False)] or block
            starts = starts_of(joined)[bool(last) :]
            starts, *last = runtime.materialize([starts, *(part[-1:] for part in block)])
            yield [starts]

    rows, each = len(parts[0]), row_bytes(parts)
    with job(runtime, rows * each) as own:
        (starts,) = collect_columns(runtime, [constant([True])], rows, blocks(own.block_rows(each)))
    return starts[::-1] if reverse else starts


def segment_scans(
    runtime: Runtime, starts: Secret, scans: Sequence[tuple[str, Secret]], reverse: bool = False
) -> list[Secret]:
    """`scan` for each kind and column, in one pass over any number of rows.

    With `reverse` they run from the last row, and `starts` marks the ends. All but sums keep their
    meanings.
    """
    step, columns = -1 if reverse else 1, [column for _, column in scans]
    values = to_carry(columns)
    kinds = [kind for kind, _ in scans] + ["first"] * (len(values) - len(scans))
    terms = [
        x.astype(FLOAT64) if kind == "sum" and x.dtype == FLOAT32 else x
        for kind, x in zip(kinds, values, strict=True)
    ]

    def blocks(size: int) -> Iterator[list[Secret]]:
        last: list[Secret] = []
        for block in read_blocks(runtime, [x[::step] for x in (starts, *terms)], size):
            flags, *own = [concatenate(pair) for pair in zip(last, block, strict=False)] or block
            found = [scan(k, x, flags)[bool(last) :] for k, x in zip(kinds, own, strict=True)]
            narrowed = [x.astype(like.dtype) for x, like in zip(found, values, strict=True)]
            both = runtime.materialize([*narrowed, *(x[-1:] for x in (flags, *found))])
            last = both[len(found) :]
            yield both[: len(found)]

    rows, each = len(starts), row_bytes([starts, *terms])
    with job(runtime, rows * each) as own:
        moved = collect_columns(runtime, values, rows, blocks(own.block_rows(each)))
    like = [x if kind == "sum" else old for (kind, old), x in zip(scans, moved, strict=False)]
    return [x[::-1] if reverse else x for x in carried(like, moved)]


def compact(runtime: Runtime, keep: Secret, columns: Sequence[Secret]) -> list[Secret]:
    """`columns`, with the rows to `keep` first. Both parts keep their order."""
    return sort_rows(runtime, [keep], columns, descending=True)
