"""Joining, repeating and reordering tensors, and writing into a part of one."""

from collections.abc import Sequence

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import Shape, require
from glovebox.ops import shape as shapes
from glovebox.primitives.index import SliceAdd
from glovebox.primitives.select import mask
from glovebox.primitives.shape import along, concatenate
from glovebox.torch.rules.operands import (
    axis_of,
    cast,
    choose,
    full,
    positions,
    promote,
    resized,
    with_axis,
)
from glovebox.torch.rules.registry import aten, rule


@rule(aten.cat.default)
def _cat(tensors: Sequence[Secret], dim: int = 0) -> Secret:
    require(all(x.shape for x in tensors), "a tensor with no axes cannot be joined; use stack")
    promoted = promote(*tensors)
    parts = [x for x in promoted if x.shape != (0,)]  # An empty vector goes with any shape.
    return concatenate(parts, axis_of(dim, parts[0].ndim)) if parts else promoted[0]


@rule(aten.stack.default)
def _stack(tensors: Sequence[Secret], dim: int = 0) -> Secret:
    shape = tensors[0].shape
    require(all(x.shape == shape for x in tensors), "all tensors must have the same shape")
    axis = axis_of(dim, len(shape) + 1)
    return _cat([x.reshape((*shape[:axis], 1, *shape[axis:])) for x in tensors], axis)


@rule(aten.repeat.default)
def _repeat(x: Secret, repeats: Sequence[int]) -> Secret:
    require(len(repeats) >= x.ndim, f"it needs a count for each of {x.ndim} axes")
    return shapes.tile(x, repeats)


@rule(aten.flip.default)
def _flip(x: Secret, dims: Sequence[int]) -> Secret:
    axes = [axis_of(dim, x.ndim) for dim in dims]
    return shapes.flip(x, axes) if x.shape else x


@rule(aten.roll.default)
def _roll(x: Secret, shifts: Sequence[int], dims: Sequence[int] = ()) -> Secret:
    require(len(shifts) == max(len(dims), 1), "it needs one shift for each dimension")
    rolled = x if dims else x.reshape(x.size)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled, axis = with_axis(rolled, dim)
        cut = -shift % max(rolled.shape[axis], 1)
        parts = rolled[along(axis, slice(cut, None))], rolled[along(axis, slice(cut))]
        rolled = concatenate(parts, axis)
    return rolled.reshape(x.shape)


def _diagonal_numbers(x: Secret) -> Secret:
    """For each entry of a matrix, how far it lies above the main diagonal."""
    require(x.ndim >= 2, "it takes a matrix, or a stack of them")
    return positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)


@rule(aten.tril.default)
def tril(x: Secret, diagonal: int = 0) -> Secret:
    return mask(x, _diagonal_numbers(x) <= diagonal)


@rule(aten.triu.default)
def triu(x: Secret, diagonal: int = 0) -> Secret:
    return mask(x, _diagonal_numbers(x) >= diagonal)


def _add_along(total: Secret, part: Secret, axis: int, places: range) -> Secret:
    """`total`, with `part` added at some places along an axis."""
    expected = resized(total.shape, axis, len(places))
    require(part.shape == expected, f"expected shape {expected}, not {part.shape}")
    if not part.size:
        return total
    starts = resized((0,) * total.ndim, axis, places.start)
    steps = resized((1,) * total.ndim, axis, places.step if len(places) > 1 else 1)
    return SliceAdd(starts, steps)(total, part)


@rule(aten.slice_backward.default)
def _slice_backward(
    g: Secret, shape: Sequence[int], dim: int, start: int | None, end: int | None, step: int
) -> Secret:
    axis = axis_of(dim, len(shape))
    places = range(shape[axis])[start:end:step]
    if g.shape == tuple(shape):
        return g
    return _add_along(full(shape, 0, g.dtype), g, axis, places)


def _selected(part: Secret, shape: Shape, dim: int, index: int) -> tuple[Secret, int, int]:
    """One entry along an axis as a slice: the part with that axis, the axis, and the start."""
    axis = axis_of(dim, len(shape))
    kept = part.reshape((*part.shape[:axis], 1, *part.shape[axis:]))
    return kept, axis, range(shape[axis])[index]


@rule(aten.select_backward.default)
def _select_backward(g: Secret, shape: Sequence[int], dim: int, index: int) -> Secret:
    part, axis, start = _selected(g, tuple(shape), dim, index)
    return _slice_backward(part, shape, axis, start, start + 1, 1)


@rule(aten.slice_scatter.default)
def _slice_scatter(
    x: Secret,
    part: Secret,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Secret:
    axis = axis_of(dim, x.ndim)
    inside = np.zeros(resized((1,) * x.ndim, axis, x.shape[axis]), bool)
    inside[along(axis, slice(start, end, step))] = True
    spread = _slice_backward(cast(part, x.dtype), x.shape, axis, start, end, step)
    return choose(constant(inside), spread, x)


@rule(aten.select_scatter.default)
def _select_scatter(x: Secret, part: Secret, dim: int, index: int) -> Secret:
    part, axis, start = _selected(part, x.shape, dim, index)
    return _slice_scatter(x, part, axis, start, start + 1)


@rule(aten.unfold_backward.default)
def _unfold_backward(g: Secret, shape: Sequence[int], dim: int, size: int, step: int) -> Secret:
    if not shape:
        return g.sum()
    axis, total = axis_of(dim, len(shape)), full(shape, 0, g.dtype)
    for offset in range(size):
        places = range(offset, offset + g.shape[axis] * step, step)
        total = _add_along(total, g[..., offset], axis, places)
    return total
