"""Rules for ops that make, reshape and index tensors."""

import itertools
import math
from typing import Any

import numpy as np

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret, as_secret, with_gradient
from glovebox.core.types import TensorType
from glovebox.ops import shape as s
from glovebox.ops.codes import check_lookup
from glovebox.ops.index import gather_along, gather_nd, one_hot
from glovebox.ops.mask_rules import row_mask, without_mask
from glovebox.ops.order import argsort, sort
from glovebox.ops.select import where
from glovebox.primitives.index import gather as take_rows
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


def gather(x: Any, ids: Any, axis: int, batch_dims: int) -> Secret:
    x, ids = as_secret(x), as_secret(ids)
    axis, batch_dims = axis % x.ndim, batch_dims + ids.ndim * (batch_dims < 0)
    check_lookup(ids, x.shape[axis])
    if not batch_dims:
        return gather_along(x, ids, axis)
    grid = _batch_grid(ids.shape, batch_dims)
    if (mask := row_mask(x)) and mask.axis < batch_dims:  # Each row is looked up in itself.
        x, grid[mask.axis] = without_mask(x), mask.put_on(grid[mask.axis])
    found = gather_nd(s.moveaxis(x, axis, batch_dims), [*grid, ids])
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


def _as_rows(base: Any, ids: Any) -> tuple[Secret, Secret]:
    """`base` with its indexed axes as one, and the indices into that. One out of range is -1."""
    base, depth = as_secret(base), ids.shape[-1]
    # A lookup in row numbers from 1, where one out of range reads 0.
    numbers = np.arange(1, math.prod(base.shape[:depth]) + 1).reshape(base.shape[:depth])
    rows = gather_nd(as_secret(numbers), list(s.moveaxis(ids, -1, 0))) - 1
    return s.reshape(base, (numbers.size, *base.shape[depth:])), rows


def _scatter_nd(base: Any, ids: Any, updates: Any) -> Secret:
    return s.reshape(scatter_add(*_as_rows(base, ids), as_secret(updates)), base.shape)


def _scatter_update(base: Any, ids: Any, updates: Any) -> Secret:
    """As on TensorFlow's CPU, the last update of a repeated index wins, and all get a gradient."""
    (table, rows), updates = _as_rows(base, ids), as_secret(updates)
    if not rows.size:
        return as_secret(base)
    ordered = sort(rows.ravel())
    is_last = s.concatenate([ordered[1:] != ordered[:-1], [True]])
    # For each row of the table, the number of its update from 1, or 0 if it has none.
    numbers = where(is_last, argsort(rows.ravel()) + 1, 0)
    winners = scatter_add(_zeros([len(table)], numbers), ordered, numbers)
    kept = (winners == 0).reshape(len(table), *[1] * (table.ndim - 1))
    new = take_rows(updates.reshape(rows.size, *table.shape[1:]), winners - 1)

    def gradient(g: Secret, *_: Secret) -> list[Secret]:
        return [where(kept, g, 0), take_rows(g, rows)]

    return with_gradient(where(kept, table, new), gradient, (table, updates)).reshape(base.shape)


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
