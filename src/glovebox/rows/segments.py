"""Segments of sorted rows: where they start, scans within them, and compaction."""

from collections.abc import Sequence

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, constant
from glovebox.ops.elementwise import add, maximum, minimum
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.rows.sorting import key_parts, sort_rows

_COMBINE = {"sum": add, "min": minimum, "max": maximum, "first": lambda a, b: a}


def segment_starts(runtime: Runtime, keys: Sequence[Secret], reverse: bool = False) -> Secret:
    """Whether each row's keys differ from the row's before it, or with `reverse`, after it."""
    differs = constant([False] * (len(keys[0]) - 1), bool)
    for key in keys:
        for part in key_parts(key):
            a, b = part[1:], part[:-1]
            differs |= (a != b) & ((a == a) | (b == b))
    return concatenate([constant([True]), differs][:: -1 if reverse else 1])


def segment_scans(
    runtime: Runtime, starts: Secret, scans: Sequence[tuple[str, Secret]], reverse: bool = False
) -> list[Secret]:
    """For each ("sum", "min", "max" or "first", column): its running value in each segment."""
    found, step = [], -1 if reverse else 1
    for kind, column in scans:
        x, begun = column[::step], starts[::step].reshape(-1, *[1] * (column.ndim - 1))
        for gap in (1 << level for level in range((len(x) - 1).bit_length())):
            joined = where(begun[gap:], x[gap:], _COMBINE[kind](x[:-gap], x[gap:]))
            x = concatenate([x[:gap], joined])
            begun = concatenate([begun[:gap], begun[gap:] | begun[:-gap]])
        found.append(x[::step])
    return found


def compact(runtime: Runtime, keep: Secret, columns: Sequence[Secret]) -> list[Secret]:
    """`columns`, with the rows to `keep` first. Both parts keep their order."""
    return sort_rows(runtime, [keep], columns, descending=True)
