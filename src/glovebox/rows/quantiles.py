"""Exact quantiles of any number of rows: sort them, and look up the ranks on either side."""

from typing import NamedTuple

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.workspace import working
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import FLOAT32, FLOAT64, INT64, TensorType
from glovebox.ops.elementwise import ceil, floor, maximum, rint
from glovebox.ops.select import where
from glovebox.ops.shape import stack
from glovebox.primitives.index import gather
from glovebox.rows.collect import Collector
from glovebox.rows.feed import Feed
from glovebox.rows.rowwise import RowWise
from glovebox.rows.sorting import sort_rows

INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


class Bracket(NamedTuple):
    """A quantile lies between the values of two ranks, at `weight` of the way up."""

    low: Secret
    high: Secret
    weight: Secret | float

    @classmethod
    def around(cls, place: Secret, interpolation: str = "linear") -> "Bracket":
        """For a rank that need not be whole, by one of NumPy's INTERPOLATIONS."""
        below, above = floor(place), ceil(place)
        one = {"lower": below, "higher": above, "nearest": rint(place)}.get(interpolation)
        low, high = (below, above) if one is None else (one, one)
        weight = place - below if interpolation == "linear" else 0.5
        return cls(low.astype(INT64), high.astype(INT64), weight)

    def between(self, low: Secret, high: Secret) -> Secret:
        """The quantile in float64, given the values of the two ranks. Either may be infinite."""
        low, high = low.astype(FLOAT64), high.astype(FLOAT64)
        return where(low == high, low, (1 - self.weight) * low + self.weight * high)


def rows_at(runtime: Runtime, column: Secret, places: Secret) -> Secret:
    """column[places] for a few secret places, in one pass. One out of range gives zeros."""
    if not node_of(column).streamed:
        return runtime.materialize([gather(column, places)])[0]
    with working(runtime.session):
        (places,) = runtime.materialize([places])
        feed, start, found = Feed(runtime, RowWise([column])), 0, list[Secret]()
        for (chunk,) in feed.chunks(feed.in_order()):
            own = gather(runtime.stored(chunk), places - start)
            reached = (places >= start).reshape(*places.shape, *[1] * (column.ndim - 1))
            found = runtime.materialize([where(reached, own, *found) if found else own])
            start += chunk.type.shape[0]
        return found[0]


def bin_boundaries(runtime: Runtime, x: Secret, bins: int) -> Secret:
    """The float32 boundaries that cut all of `x` into `bins` equal parts. A NaN is a gap.

    They are those of `np.nanquantile(x, method="interpolated_inverted_cdf")`.
    """
    values = _flattened(runtime, x.astype(FLOAT32))
    (count,) = runtime.materialize([(values == values).sum()])
    (ordered,) = sort_rows(runtime, [values], [values])
    bracket = Bracket.around(maximum(count * np.arange(1, bins) / bins - 1, 0))
    ends = rows_at(runtime, ordered, stack([bracket.low, bracket.high]))
    return bracket.between(ends[0], ends[1]).astype(FLOAT32)


def _flattened(runtime: Runtime, x: Secret) -> Secret:
    """All its values as one column, in the enclave or in a spool."""
    with working(runtime.session):
        feed = Feed(runtime, RowWise([x]))
        values = Collector(runtime, TensorType((x.size,), x.dtype), feed.sizes.window)
        for (chunk,) in feed.chunks(feed.in_any_order()):
            values.add(runtime.stored(chunk).reshape(-1))
        return values.finish()
