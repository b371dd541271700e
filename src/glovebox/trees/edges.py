"""Where to cut columns into bins, from their sorted samples or from public ranges.

A sample is [columns, slots], with NaN after each column's values. `bins` leaves out that for gaps.
"""

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT32, FLOAT64, INT32, Array
from glovebox.ops.elementwise import clip, floor, isfinite, isnan, maximum, minimum
from glovebox.ops.order import sort
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, concatenate
from glovebox.primitives.order import Sort
from glovebox.primitives.reduce import SegmentScan

_LARGEST = float(np.finfo(FLOAT32).max)
# Values that spread over less than this part of their size take at most 1,024 float32 numbers.
_NARROW = 2.0**-14
# Numbers that differ by less than this part of their size differ only by float64's rounding.
_ROUNDING = 2.0**-44
# A value with the rows of so many bins is cut off from smaller values too.
_DOMINANT = 4
# More than the rounding of 255 bins' shares, and less than one row's share.
_SLACK = 2.0**-15
# Newton's method has nearly always converged by then. If not, bins are only less even.
_STEPS = 4


def as_float32(values: Secret, origins: Secret | None) -> Secret:
    """What edges are compared with. An infinity becomes the largest finite number."""
    shifted = values if origins is None else values.astype(FLOAT64) - origins
    return clip(shifted.astype(FLOAT32), -_LARGEST, _LARGEST)


def find_origins(sample: Secret, bins: int) -> Secret:
    """float64 [columns, 1]: 0, or a column's median if float32 needs that taken off its values.

    It does where one float32 number would stand for a whole bin's worth of distinct values.
    """
    if sample.dtype != FLOAT64:
        return constant(np.zeros((len(sample), 1)))
    middle = (~isnan(sample)).sum(1, keepdims=True) // 2
    median = where(middle == np.arange(sample.shape[1]), sample, 0).sum(1, keepdims=True)
    is_step = _next(sample, np.nan) - sample > _ROUNDING * abs(sample)
    distinct = is_step.sum(1, keepdims=True) + 1

    def most_merged(origins: Secret | None) -> Secret:
        rounded = as_float32(sample, origins)
        is_merged = is_step & (rounded == _next(rounded, np.nan))
        return _run_sums(is_merged, rounded).max(1, keepdims=True)

    merged = most_merged(None)
    helps = isfinite(median) & (most_merged(median) < merged)
    return where(helps & (merged * bins >= distinct), median, 0)


def quantile_edges(sample: Secret, bins: int) -> Secret:
    """float32 [columns, bins - 1], ascending, and infinite where there are too few values.

    Each edge lies midway between two neighbouring values. Bins have about equal numbers of rows,
    but a frequent value takes only one. With at most `bins` distinct values, each has its own.
    """
    following = _next(sample, np.nan)
    counts = _counts(sample)
    rows = counts.sum(1, keepdims=True)
    # Where a value ends: how many rows the next one has.
    next_counts = _next(_counts(sample[:, ::-1])[:, ::-1], 0)
    is_boundary = sample < following
    before_dominant = is_boundary & (next_counts * bins >= _DOMINANT * rows)
    spare = bins - before_dominant.sum(1, keepdims=True).astype(FLOAT32)

    shares = minimum(counts / _rows_per_bin(counts, rows, spare), 1)
    filled = floor(shares.astype(FLOAT64).cumsum(1) + _SLACK)
    ends_bin = filled > concatenate([_filled(filled, 1, 0), filled[:, :-1]], axis=1)
    # Edges that are left over go between the most frequent neighbours.
    scores = (ends_bin | before_dominant).astype(FLOAT32) + (counts + next_counts) / (2 * rows)

    middle = sample / 2 + following / 2
    edges = where(is_boundary, where(middle > sample, middle, following), np.inf)
    return sort(_best(edges, where(is_boundary, scores, 0), bins - 1, np.inf), 1)


def _rows_per_bin(counts: Secret, rows: Secret, bins: Secret) -> Secret:
    """The size at which the bins take all rows, if each value with more has one bin to itself."""
    size = rows / bins
    for _ in range(_STEPS):
        is_frequent = counts > size
        others = where(is_frequent, 0, counts).sum(1, keepdims=True)
        size = others / maximum(bins - is_frequent.astype(FLOAT32).sum(1, keepdims=True), 1)
    return maximum(size, 1)


def most_frequent(sample: Secret, bins: int) -> Secret:
    """int32 [columns, bins]: the most frequent of each column's codes, and -1 if it has fewer."""
    counts = _counts(sample)
    return _best(where(counts > 0, sample, -1).astype(INT32), counts, bins, -1)


def _counts(sample: Secret) -> Secret:
    """float32: at the last of each run of equal values, its length. Elsewhere, and for NaN, 0."""
    return _run_sums(~isnan(sample), sample)


def _run_sums(flags: Secret, values: Secret) -> Secret:
    """float32: at the last of each run of equal values, how many flags it has. Elsewhere 0."""
    is_last = values != _next(values, np.nan)
    is_first = concatenate([broadcast_to(True, (len(values), 1)), is_last[:, :-1]], axis=1)
    return where(is_last, SegmentScan(1, "sum")(flags.astype(FLOAT32), is_first), 0)


def _next(values: Secret, last: float) -> Secret:
    return concatenate([values[:, 1:], _filled(values, 1, last)], axis=1)


def _best(values: Secret, scores: Secret, count: int, filler: float) -> Secret:
    """[columns, count]: the values with the highest scores, and then the filler."""
    best: Secret = Sort(1)(values, -scores)[:, :count]
    return concatenate([best, _filled(best, count - best.shape[1], filler)], axis=1)


def _filled(like: Secret, count: int, value: float) -> Secret:
    return broadcast_to(constant(value, like.dtype), (len(like), count))


def origin_of(low: float, high: float) -> float:
    """For a public range: 0, unless float32 is too coarse for it."""
    return low if 0 < high - low < _NARROW * abs(low) else 0.0


def even_edges(low: float, high: float, bins: int, is_whole: bool) -> tuple[float, Array]:
    """The origin and the edges that cut a public range evenly, as `quantile_edges` gives them."""
    origin = origin_of(low, high)
    edges = np.linspace(low, high, bins + 1)[1:-1]
    edges = (np.ceil(edges) if is_whole else edges) - origin
    distinct = np.unique(edges.clip(-_LARGEST, _LARGEST).astype(FLOAT32))
    return origin, np.pad(distinct, (0, bins - 1 - len(distinct)), constant_values=np.inf)
