"""Reads and writes a strided view of a storage, whose value is one immutable Secret.

A storage's own geometry is dense, and its Secret has that shape. Most views are a reshape, a slice
and a transpose of it, which cost the enclave nothing. Any other looks its elements up.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import Array, Shape
from glovebox.ops.reduce import cumsum
from glovebox.ops.shape import concatenate
from glovebox.primitives.index import Slice, gather, scatter_add
from glovebox.primitives.shape import along, broadcast_to
from glovebox.torch.geometry import Geometry


class _GridWindow(NamedTuple):
    """A slice of the storage, once that has the shape `grid`. `axes` are the view's, in order."""

    grid: Shape
    starts: Shape
    steps: Shape
    counts: Shape
    axes: list[int]

    @property
    def is_rows(self) -> bool:
        """Whether it takes a part of the first axis, and all of the others."""
        return self.counts[1:] == self.grid[1:] and self.counts != self.grid

    @property
    def rows(self) -> Array:
        return self.starts[0] + self.steps[0] * np.arange(self.counts[0])


def read(value: Secret, base: Geometry, view: Geometry, movable: bool = False) -> Secret:
    """The elements of `view`, from the `value` of a storage with the geometry `base`.

    With `movable`, a range of rows is looked up, so that every batch has the same program.
    """
    if view[:3] == base[:3]:
        return value
    if not view.size:
        return constant(np.zeros(view.shape, value.dtype))
    if (window := _window(base, view)) is None:
        return gather(_in_memory_order(value, base).reshape(-1), constant(_positions(view)))
    part = _in_memory_order(value, base).reshape(window.grid)
    if movable and window.is_rows:
        part = gather(part, constant(window.rows))
    elif window.counts != window.grid:
        part = Slice(window.starts, window.steps, window.counts)(part)
    part = part.reshape([view.shape[axis] for axis in window.axes])
    part = part.transpose(np.argsort(window.axes).tolist())
    sizes = [size if axis in window.axes else 1 for axis, size in enumerate(view.shape)]
    return broadcast_to(part.reshape(sizes), view.shape)


def write(
    value: Secret, base: Geometry, view: Geometry, new: Secret, movable: bool = False
) -> Secret:
    """The storage's value once `view` holds `new`. The other arguments are as for `read`."""
    if view[:3] == base[:3]:
        return new
    if not view.size:
        return value
    memory, window = _in_memory_order(value, base), _window(base, view)
    if window is None or max(window.steps, default=1) > 1:
        result = _replaced(memory.reshape(-1), _positions(view).ravel(), new.reshape(-1))
    else:
        part = new.reshape([view.shape[axis] for axis in sorted(window.axes)])
        part = part.transpose([sorted(window.axes).index(axis) for axis in window.axes])
        grid, part = memory.reshape(window.grid), part.reshape(window.counts)
        if movable and window.is_rows:
            result = _with_rows(grid, window.rows, part)
        else:
            result = _inserted(grid, window.starts, part)
    return result.reshape(memory.shape).transpose(np.argsort(_memory_order(base)).tolist())


def _memory_order(base: Geometry) -> list[int]:
    return list(range(len(base.shape))) if base.is_contiguous else base.order


def _in_memory_order(value: Secret, base: Geometry) -> Secret:
    return value.transpose(_memory_order(base))


def _positions(view: Geometry) -> Array:
    indices = np.indices(view.shape, sparse=True)
    steps = [index * stride for index, stride in zip(indices, view.strides, strict=True)]
    return np.broadcast_to(sum(steps, view.offset), view.shape).copy()


def _replaced(old: Secret, rows: Array, new: Secret) -> Secret:
    sources = np.arange(len(old))
    sources[rows] = len(old) + np.arange(len(new))
    return gather(concatenate([old, new]), constant(sources))


def _with_rows(old: Secret, rows: Array, new: Secret) -> Secret:
    """As `_replaced`, for distinct rows. Nothing as long as `old` is sent."""
    sources = cumsum(broadcast_to(constant(1), old.shape[:1])) - 1
    shifts = len(old) + np.arange(len(new)) - rows
    return gather(concatenate([old, new]), scatter_add(sources, constant(rows), constant(shifts)))


def _inserted(old: Secret, starts: Shape, new: Secret, axis: int = 0) -> Secret:
    if old.shape == new.shape:
        return new
    start, stop = starts[axis], starts[axis] + new.shape[axis]
    before, inside, after = (
        old[along(axis, slice(*ends))] for ends in itertools.pairwise((0, start, stop, None))
    )
    parts = [before, _inserted(inside, starts, new, axis + 1), after]
    return concatenate([part for part in parts if part.size], axis)


def _window(base: Geometry, view: Geometry) -> _GridWindow | None:
    axes = [axis for axis in view.order if view.shape[axis] > 1 and view.strides[axis]]
    strides = [view.strides[axis] for axis in axes]
    own = [base.strides[axis] for axis in base.order if base.shape[axis] > 1] or [1]
    # The storage's own axes are tried first, as they keep its rows apart.
    units = [next(unit for unit in own if stride % unit == 0) for stride in strides]
    if found := _fit(base.size, view, axes, units, own):
        return found
    units = list(itertools.accumulate(strides, math.gcd, initial=base.size))[1:]
    return _fit(base.size, view, axes, units, sorted({*units, 1}, reverse=True))


def _fit(
    size: int, view: Geometry, axes: list[int], units: list[int], grid_strides: list[int]
) -> _GridWindow | None:
    """The window in which each of `axes` moves along the grid's axis whose stride is its unit."""
    moving = dict(zip(units, axes, strict=True))
    if len(moving) < len(axes):
        return None
    fields = []
    for outer, unit in itertools.pairwise([size, *grid_strides]):
        length, start, step, count = outer // unit, view.offset % outer // unit, 1, 1
        if unit in moving:
            step, count = view.strides[moving[unit]] // unit, view.shape[moving[unit]]
        if start + step * (count - 1) >= length:
            return None
        fields.append((length, start, step, count))
    if len(fields) > 1 and fields[-1][0] == 1:
        fields.pop()
    grid, starts, steps, counts = zip(*fields, strict=True)
    return _GridWindow(grid, starts, steps, counts, axes)
