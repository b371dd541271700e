"""Statistics for preprocessing, from any number of rows. A NaN is a gap, and does not count.

The work is the same for all values, and the results stay in the enclave.
"""

import operator

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT32, FLOAT64, TensorType
from glovebox.ops.elementwise import floor, maximum, minimum
from glovebox.ops.index import take
from glovebox.ops.select import where
from glovebox.ops.shape import stack
from glovebox.rows.aggregate import Aggregate, aggregate
from glovebox.rows.collect import Collector
from glovebox.rows.feed import Feed
from glovebox.rows.rowwise import RowWise

# For each position that is kept: how many values there are, their mean, and their squared
# deviations from it.
_Moments = tuple[Secret, Secret, Secret]

# A float32's bits, without the sign, count up through the floats to infinity.
_MANTISSAS = 2.0**23
_INFINITY = 255 * _MANTISSAS
_SCALES = np.append(0, 2.0 ** np.arange(-149, 106))


def moments(runtime: Runtime, x: Secret, axes: tuple[int, ...]) -> tuple[Secret, Secret]:
    """The mean and the variance over `axes`, in float64. Both are NaN where there are only gaps."""

    def partial(rows: Secret) -> _Moments:
        rows = rows.astype(FLOAT64)
        present = rows == rows
        count = present.astype(FLOAT64).sum(axes, keepdims=True)
        mean = where(present, rows, 0).sum(axes, keepdims=True) / maximum(count, 1)
        deviations = where(present, rows - mean, 0)
        return count, mean, (deviations * deviations).sum(axes, keepdims=True)

    def combine(a: _Moments, b: _Moments) -> _Moments:
        count, shift = a[0] + b[0], b[1] - a[1]
        step = shift * (b[0] / maximum(count, 1))
        return count, a[1] + step, a[2] + b[2] + a[0] * step * shift

    def finish(total: _Moments) -> Secret:
        count, mean, squares = total
        return stack([where(count > 0, mean, np.nan), squares / count])

    if 0 in axes:
        (both,) = aggregate(runtime, [Aggregate([x], partial, combine, finish)])
    else:
        both = finish(partial(x))
    return both[0].squeeze(axes), both[1].squeeze(axes)


def quantiles(runtime: Runtime, x: Secret, bins: int) -> Secret:
    """The float32 boundaries that cut all of `x` into `bins` equal parts.

    They are those of `np.nanquantile(x, method="interpolated_inverted_cdf")`. Each is found by
    bisection over the floats, as a sort would need all the values in the enclave at once.
    """
    values = _computed(runtime, x.astype(FLOAT32).reshape(len(x), -1))[:, :, None]
    (count,) = aggregate(runtime, [_count(values == values)])
    place = maximum(count * np.arange(1, bins) / bins - 1, 0)
    rank = floor(place)

    # The largest float that has at most `rank` values below it is the value of that rank.
    number = constant(np.full(bins - 1, -_INFINITY))
    for bit in reversed(range(32)):
        tried = minimum(number + 2.0**bit, _INFINITY)
        (limit,) = runtime.materialize([_float(tried)])
        (below,) = aggregate(runtime, [_count(values < limit)])
        (number,) = runtime.materialize([where(below <= rank, tried, number)])
    (low,) = runtime.materialize([_float(number)])

    above = where(values > low, values, np.inf)
    least = Aggregate([above], lambda rows: rows.min((0, 1)), minimum, lambda total: total)
    reached, high = aggregate(runtime, [_count(values <= low), least])
    between = (reached < rank + 2) & (place > rank)
    return where(between, (rank + 1 - place) * low + (place - rank) * high, low).astype(FLOAT32)


def _computed(runtime: Runtime, x: Secret) -> Secret:
    """The same rows, in the enclave or in a spool, so that many passes need not compute them."""
    feed = Feed(runtime, RowWise([x]))
    rows = Collector(runtime, TensorType(x.shape, x.dtype), feed.sizes.window)
    for (chunk,) in feed.chunks(feed.in_any_order()):
        rows.add(runtime.stored(chunk))
    return rows.finish()


def _count(flags: Secret) -> Aggregate[Secret]:
    """For each position of the last axis, how many are true."""
    return Aggregate(
        [flags.astype(FLOAT64)], lambda rows: rows.sum((0, 1)), operator.add, lambda total: total
    )


def _float(number: Secret) -> Secret:
    """The float32 that is `number` steps from zero. Denormals are zero, as in the enclave."""
    exponent = floor(abs(number) / _MANTISSAS)
    size = (abs(number) - (exponent - 1) * _MANTISSAS) * take(_SCALES, exponent.astype("int64"))
    return where(number < 0, -size, size).astype(FLOAT32)
