"""Sorting, searching, and values with their indices. Of equal values, the first wins."""

import math

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import BOOL, INT32, INT64, Shape, require
from glovebox.errors import UnsupportedError
from glovebox.ops import reduce
from glovebox.ops.shape import along, flip
from glovebox.primitives import elementwise as primitives
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.order import Argmax, Argmin, Argsort, Sort
from glovebox.primitives.reduce import SegmentScan
from glovebox.primitives.shape import broadcast_to, concatenate
from glovebox.torch.rules.indexing import SECRET_SIZE, gather_along, marked
from glovebox.torch.rules.operands import (
    Operand,
    axis_of,
    cast,
    choose,
    full,
    positions,
    promote,
    resized,
    with_axis,
)
from glovebox.torch.rules.reductions import amax, amin, total
from glovebox.torch.rules.registry import aten, rule

Pair = tuple[Secret, Secret]


def _reduced_shape(x: Secret, dim: int, keepdim: bool) -> Shape:
    axis = axis_of(dim, x.ndim)
    return resized(x.shape, axis, 1) if keepdim and x.shape else resized(x.shape, axis)


def _position(op: type[Argmax], x: Secret, dim: int | None, keepdim: bool) -> Secret:
    if dim is None:
        return op(0)(x.reshape(x.size)).reshape((1,) * x.ndim if keepdim else ())
    values, axis = with_axis(x, dim)
    return op(axis)(values).reshape(_reduced_shape(x, dim, keepdim))


@rule(aten.argmax.default)
def _argmax(x: Secret, dim: int | None = None, keepdim: bool = False) -> Secret:
    return _position(Argmax, x, dim, keepdim)


@rule(aten.argmin.default)
def _argmin(x: Secret, dim: int | None = None, keepdim: bool = False) -> Secret:
    return _position(Argmin, x, dim, keepdim)


@rule(aten.max.dim)
def _max(x: Secret, dim: int, keepdim: bool = False) -> Pair:
    return amax(x, dim, keepdim), _argmax(x, dim, keepdim)


@rule(aten.min.dim)
def _min(x: Secret, dim: int, keepdim: bool = False) -> Pair:
    return amin(x, dim, keepdim), _argmin(x, dim, keepdim)


@rule(aten.sort.default, aten.sort.stable)
def _sort(x: Secret, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Pair:
    """It is always stable, and NaN counts as the largest value."""
    keys, axis = with_axis(x, dim)
    if descending:
        keys = flip(keys, axis)
    values, order = Sort(axis)(keys, keys), Argsort(axis)(keys)
    if descending:
        values, order = flip(values, axis), keys.shape[axis] - 1 - flip(order, axis)
    return values.reshape(x.shape), order.reshape(x.shape)


@rule(aten.topk.default)
def _topk(x: Secret, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    keys, axis = with_axis(x, dim)
    require(0 <= k <= keys.shape[axis], f"k must be from 0 to {keys.shape[axis]}, not {k}")
    if not x.shape:
        return _sort(x)
    values, order = _sort(keys, axis, largest)
    return values[along(axis, slice(k))], order[along(axis, slice(k))]


@rule(aten.kthvalue.default)
def _kthvalue(x: Secret, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    keys, axis = with_axis(x, dim)
    require(1 <= k <= keys.shape[axis], f"k must be from 1 to {keys.shape[axis]}, not {k}")
    shape = _reduced_shape(x, dim, keepdim)
    values, order = (part[along(axis, k - 1)].reshape(shape) for part in _sort(keys, axis))
    return values, order


def _picked(x: Secret, dim: int, keepdim: bool, rank: Secret) -> Pair:
    """The value of a secret rank in each lane, and its index."""
    keys, axis = with_axis(x, dim)
    require(keys.shape[axis], "an empty dimension has no such value")
    shape = _reduced_shape(x, dim, keepdim)
    values, order = (gather_along(part, axis, rank).reshape(shape) for part in _sort(keys, axis))
    return values, order


@rule(aten.nanmedian.dim)
def _nanmedian(x: Secret, dim: int, keepdim: bool = False) -> Pair:
    """Of two middle values, the lower."""
    keys, axis = with_axis(x, dim)
    count = total(keys == keys, axis, True)
    return _picked(x, dim, keepdim, choose(count > 0, (count - 1) // 2, 0))


@rule(aten.median.dim)
def _median(x: Secret, dim: int, keepdim: bool = False) -> Pair:
    keys, axis = with_axis(x, dim)
    count, size = total(keys == keys, axis, True), keys.shape[axis]
    return _picked(x, dim, keepdim, choose(count < size, count, (size - 1) // 2))


@rule(aten.median.default)
def _median_of_all(x: Secret) -> Secret:
    return _median(x.reshape(x.size), 0)[0] if x.size else full((), math.nan, x.dtype)


@rule(aten.nanmedian.default)
def _nanmedian_of_all(x: Secret) -> Secret:
    return _nanmedian(x.reshape(x.size), 0)[0] if x.size else full((), math.nan, x.dtype)


@rule(aten.mode.default)
def _mode(x: Secret, dim: int = -1, keepdim: bool = False) -> Pair:
    """The smallest of the most frequent values, and the last place that holds it."""
    keys, axis = with_axis(x, dim)
    require(keys.shape[axis], "an empty dimension has no such value")
    values = Sort(axis)(keys, keys)
    changes = values[along(axis, slice(1, None))] != values[along(axis, slice(-1))]
    starts = concatenate([full(resized(keys.shape, axis, 1), True, BOOL), changes], axis)
    run_lengths = SegmentScan(axis, "sum")(full(keys.shape, 1, INT64), starts)
    return _picked(x, dim, keepdim, Argmax(axis)(run_lengths))


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    sequence: Secret,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Secret | None = None,
) -> Secret:
    """It counts the smaller entries, so it needs no order, and looks nothing up."""
    require(sequence.ndim, "the sorted sequence needs an axis")
    require(side in (None, "right") or (side == "left" and not right), "side and right disagree")
    sequence, values = promote(sequence, values)
    if sequence.ndim > 1:
        require(sequence.shape[:-1] == values.shape[:-1], "only the last dimensions may differ")
        sequence = sequence[..., None, :]
    beyond = primitives.greater if right or side == "right" else primitives.greater_equal
    counts = total(~beyond(sequence, values[..., None]), -1)
    return broadcast_to(cast(counts, INT32 if out_int32 else INT64), values.shape)


@rule(aten.bucketize.Tensor)
def _bucketize(
    values: Secret, boundaries: Secret, *, out_int32: bool = False, right: bool = False
) -> Secret:
    require(boundaries.ndim == 1, "the boundaries must be a vector")
    return _searchsorted(boundaries, values, out_int32=out_int32, right=right)


@rule(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Secret, *, output_size: int | None) -> Secret:
    """Each position as often as `repeats` says. If they do not add up, the result is marked."""
    if output_size is None:
        raise UnsupportedError(f"{SECRET_SIZE}. Give output_size, or keep the repeats on the CPU")
    require(
        repeats.ndim == 1 and repeats.dtype.kind == "i", "the repeats must be an integer vector"
    )
    found = _searchsorted(reduce.cumsum(repeats), positions((output_size,), 0), right=True)
    fits = (repeats.sum() == output_size) & reduce.all(repeats >= 0)
    return marked(cast(found, repeats.dtype), fits)


@rule(aten.nonzero_static.default)
def _nonzero_static(x: Secret, *, size: int, fill_value: int) -> Secret:
    is_zero = ~cast(x, BOOL).reshape(x.size)
    ranks = positions((size,), 0)
    places = gather(Argsort(0)(is_zero), ranks)[:, None]
    strides = np.array([math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)], INT64)
    is_found = ranks < x.size - is_zero.sum()
    return choose(is_found[:, None], places // strides % np.array(x.shape, INT64), fill_value)


@rule(aten.histc.default)
def _histc(x: Secret, bins: int, min: float, max: float) -> Secret:
    """If `min` equals `max`, the range is that of the values."""
    require(x.dtype.kind == "f" and bins > 0 and min <= max, "it takes floats, bins and a range")
    low, high = (amin(x), amax(x)) if min == max and x.size else promote(x, min, max)[1:]
    low, high = choose(low == high, low - 1, low), choose(low == high, high + 1, high)
    places = primitives.minimum(cast((x - low) * bins / (high - low), INT64), cast(bins - 1, INT64))
    places = choose((x >= low) & (x <= high), places, -1)
    counts = scatter_add(full((bins,), 0, INT64), places, full(x.shape, 1, INT64))
    return marked(cast(counts, x.dtype), primitives.isfinite(low) & primitives.isfinite(high))
