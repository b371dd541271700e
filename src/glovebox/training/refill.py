"""A filtered table for code that knows nothing of masks: copies of kept rows replace the others.

Every batch is then full, so a plain mean over it is a mean over kept rows. The copies are made by
an oblivious join, which shows nothing of the filter.
"""

from collections.abc import Sequence

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT64, Array
from glovebox.ops.elementwise import maximum
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.primitives.index import gather
from glovebox.rows.matching import Side, match
from glovebox.rows.records import plain
from glovebox.rows.segments import segment_scans


def refill_in_place(runtime: Runtime, columns: Sequence[Secret], keep: Secret) -> list[Secret]:
    """Kept rows stay where they are. Those that replace the others are evenly spaced among them."""
    ranks, kept = _ranks(runtime, keep)
    dropped = maximum(len(keep) - kept, 1)
    dropped_before = constant(np.arange(len(keep))) - ranks - 1
    spaced = (dropped_before * kept + kept // 2) // dropped
    return _rows_of_ranks(runtime, where(keep, ranks, spaced), Side([ranks], keep), columns)


def refill_in_order(
    runtime: Runtime, columns: Sequence[Secret], keep: Secret, order: Array
) -> list[Secret]:
    """The kept rows in the `order` of all rows, repeated until there are as many as before."""
    ranks, kept = _ranks(runtime, gather(keep, constant(order)))
    ranks = gather(ranks, constant(np.argsort(order)))
    wanted = constant(np.arange(len(keep))) % maximum(kept, 1)
    return _rows_of_ranks(runtime, wanted, Side([ranks], keep), columns)


def _ranks(runtime: Runtime, keep: Secret) -> tuple[Secret, Secret]:
    """Each kept row's number among the kept rows, from 0, and how many those are."""
    starts = broadcast_to(False, len(keep))
    (counts,) = segment_scans(runtime, starts, [("sum", keep.astype(INT64))])
    (kept,) = runtime.materialize([keep.astype(INT64).sum()])
    return counts - 1, kept


def _rows_of_ranks(
    runtime: Runtime, wanted: Secret, kept: Side, columns: Sequence[Secret]
) -> list[Secret]:
    """If no row is kept, floats are NaN and all else is zero."""
    everywhere = Side([wanted], broadcast_to(True, len(wanted)))
    matches = match(runtime, everywhere, kept, list(map(plain, columns)))

    def blanked(x: Secret) -> Secret:
        found = matches.found.reshape(len(x), *[1] * (x.ndim - 1))
        return where(found, x, constant(np.nan if x.dtype.kind == "f" else 0, x.dtype))

    return list(map(blanked, matches.columns))
