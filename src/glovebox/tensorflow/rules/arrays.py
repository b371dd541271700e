"""Rules for ops that make, reshape, slice and index tensors."""

import itertools
import math
from typing import Any

import numpy as np

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret, as_secret, type_of
from glovebox.core.types import TensorType
from glovebox.ops import shape as s
from glovebox.ops.codes import check_lookup
from glovebox.ops.index import gather_along, gather_nd, one_hot
from glovebox.ops.select import where
from glovebox.primitives.index import scatter_add
from glovebox.tensorflow.rules.registry import RuleContext, rule, simple_rules, static


def _broadcast(x: Any, shape: Any) -> Any:
    return (s.broadcast_to if isinstance(x, Secret) else np.broadcast_to)(x, static(shape))


simple_rules(
    {
        "BroadcastTo": _broadcast,
        "CheckNumerics": lambda x: x,
        "ConcatV2": lambda *inputs: s.concatenate(inputs[:-1], static(inputs[-1])),
        "EnsureShape": lambda x: x,
        "ExpandDims": lambda x, axis: s.expand_dims(x, static(axis)),
        "Fill": lambda shape, x: _broadcast(x, shape),
        "Identity": lambda x: x,
        "OnesLike": lambda x: np.broadcast_to(np.ones((), x.dtype), x.shape),
        "Pad": lambda x, widths: s.pad(x, static(widths)),
        "PadV2": lambda x, widths, fill: s.pad(x, static(widths), constant_values=fill),
        "Rank": lambda x: np.array(x.ndim),
        "Reshape": lambda x, shape: s.reshape(x, static(shape)),
        "ReverseV2": lambda x, axes: s.flip(x, static(axes)),
        "Shape": lambda x: np.array(x.shape),
        "ShapeN": lambda *inputs: [np.array(x.shape) for x in inputs],
        "Size": lambda x: np.array(x.size),
        "Snapshot": lambda x: x,
        "StopGradient": s.stop_gradient,
        "Tile": lambda x, counts: s.tile(x, static(counts)),
        "Transpose": lambda x, axes: s.transpose(x, static(axes)),
        "ZerosLike": lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape),
    }
)


@rule("Squeeze")
def _squeeze(context: RuleContext, x: Secret) -> Secret:
    return s.squeeze(x, context.attr("squeeze_dims") or None)


@rule("Pack")
def _pack(context: RuleContext, *parts: Any) -> Secret:
    return s.stack(parts, context.attr("axis"))


@rule("Unpack")
def _unpack(context: RuleContext, x: Secret) -> list[Secret]:
    return list(s.moveaxis(x, context.attr("axis"), 0))


@rule("Split")
def _split(context: RuleContext, axis: Any, x: Secret) -> list[Secret]:
    return s.split(x, context.attr("num_split"), static(axis))


@rule("SplitV")
def _split_sizes(context: RuleContext, x: Secret, sizes: Any, axis: Any) -> list[Secret]:
    rest = x.shape[static(axis)] - sum(static(sizes)) - 1
    ends = itertools.accumulate(rest if size == -1 else size for size in static(sizes))
    return s.split(x, list(ends)[:-1], static(axis))


@rule("MirrorPad")
def _mirror_pad(context: RuleContext, x: Secret, widths: Any) -> Secret:
    return s.pad(x, static(widths), context.attr("mode").lower())


@rule("Roll")
def _roll(context: RuleContext, x: Secret, shifts: Any, axes: Any) -> Secret:
    for shift, axis in zip(np.ravel(static(shifts)), np.ravel(static(axes)), strict=True):
        x = gather_along(x, as_secret(np.roll(np.arange(x.shape[axis]), shift)), axis % x.ndim)
    return x


@rule("Slice")
def _slice(context: RuleContext, x: Any, begin: Any, sizes: Any) -> Secret:
    pairs = zip(static(begin), static(sizes), strict=True)
    return as_secret(x)[tuple(slice(at, None if size < 0 else at + size) for at, size in pairs)]


@rule("StridedSlice")
def _strided_slice(context: RuleContext, x: Any, begin: Any, end: Any, strides: Any) -> Secret:
    masks = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    flags = {name: context.attr(f"{name}_mask") for name in masks}
    index: list[Any] = []
    for position, step in enumerate(static(strides)):
        has = {name for name, bits in flags.items() if bits >> position & 1}
        if "ellipsis" in has:
            index.append(...)
        elif "new_axis" in has:
            index.append(None)
        elif "shrink_axis" in has:
            index.append(begin[position])
        else:
            start = None if "begin" in has else static(begin)[position]
            index.append(slice(start, None if "end" in has else static(end)[position], step))
    return as_secret(x)[tuple(index)]


def gather(x: Any, ids: Any, axis: int, batch_dims: int) -> Secret:
    x, ids = as_secret(x), as_secret(ids)
    axis, batch_dims = axis % x.ndim, batch_dims + ids.ndim * (batch_dims < 0)
    check_lookup(ids, x.shape[axis])
    if not batch_dims:
        return gather_along(x, ids, axis)
    found = gather_nd(s.moveaxis(x, axis, batch_dims), [*_batch_grid(ids.shape, batch_dims), ids])
    return s.moveaxis(found, range(batch_dims, ids.ndim), range(axis, axis + ids.ndim - batch_dims))


def _batch_grid(shape: tuple[int, ...], count: int) -> list[Secret]:
    grid = np.indices(shape[:count] + (1,) * (len(shape) - count), sparse=True)
    return list(map(as_secret, grid[:count]))


@rule("GatherV2")
def _gather(context: RuleContext, x: Any, ids: Any, axis: Any) -> Secret:
    return gather(x, ids, static(axis), context.attr("batch_dims"))


@rule("GatherNd")
def _gather_nd(context: RuleContext, x: Any, ids: Any) -> Secret:
    return gather_nd(as_secret(x), list(s.moveaxis(ids, -1, 0)))


@rule("OneHot")
def _one_hot(context: RuleContext, ids: Any, depth: Any, on: Any, off: Any) -> Secret:
    return where(one_hot(ids, static(depth), context.attr("axis"), bool), on, off)


def _scatter_nd(base: Any, ids: Any, updates: Any) -> Secret:
    base, depth = as_secret(base), ids.shape[-1]
    # Flatten the indices by a lookup in row numbers from 1. One out of range reads 0, and gives -1.
    numbers = np.arange(1, math.prod(base.shape[:depth]) + 1).reshape(base.shape[:depth])
    rows = gather_nd(as_secret(numbers), list(s.moveaxis(ids, -1, 0))) - 1
    flat = s.reshape(base, (numbers.size, *base.shape[depth:]))
    return s.reshape(scatter_add(flat, rows, as_secret(updates)), base.shape)


def _scatter_update(base: Any, ids: Any, updates: Any) -> Secret:
    """TensorFlow does not specify which update of a repeated index wins. Here their mean does."""
    zeros, ones = (full(type_of(as_secret(x)), fill) for x, fill in ((base, 0), (updates, 1)))
    hits, total = _scatter_nd(zeros, ids, ones), _scatter_nd(zeros, ids, updates)
    if total.dtype.kind == "b":
        return where(hits, total, base)
    count = where(hits > 0, hits, 1)
    return where(hits > 0, total / count if total.dtype.kind == "f" else total // count, base)


def _zeros(shape: Any, like: Any) -> Secret:
    return full(TensorType(tuple(shape), like.dtype), 0)


def _segment_sum(x: Any, ids: Any, count: Any) -> Secret:
    totals = _zeros([static(count), *x.shape[ids.ndim :]], x)
    return scatter_add(totals, as_secret(ids), as_secret(x))


simple_rules(
    {
        "ScatterNd": lambda ids, x, shape: _scatter_nd(_zeros(static(shape), x), ids, x),
        "TensorScatterAdd": _scatter_nd,
        "TensorScatterUpdate": _scatter_update,
        "UnsortedSegmentSum": _segment_sum,
    }
)
