"""Where a value's elements lie. A view is only another layout of the same block of memory."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from glovebox.core.op import Op
from glovebox.core.types import DType, Shape, TensorType
from glovebox.primitives.index import Slice
from glovebox.primitives.patches import Patches
from glovebox.primitives.shape import Broadcast, Reshape, Transpose

# A strided traversal of memory: (size, stride) pairs, the outermost first, with none of size 1.
Walk: TypeAlias = tuple[tuple[int, int], ...]
# The views that cost nothing. Any other runs its kernel, which copies.
VIEWS = (Broadcast, Patches, Reshape, Slice, Transpose)


def joined(walks: Iterable[Walk]) -> Walk:
    """One walk through all of these, in as few pairs as can be."""
    pairs: list[tuple[int, int]] = []
    for walk in walks:
        for size, stride in walk:
            if pairs and pairs[-1][1] == size * stride:
                size *= pairs.pop()[0]
            pairs.append((size, stride))
    return tuple(pairs)


def _walk(size: int, stride: int) -> Walk:
    return () if size == 1 else ((size, stride),)


def _length(walk: Walk) -> int:
    return walk[0][0] if len(walk) == 1 else math.prod([size for size, _ in walk])


class Layout(NamedTuple):
    """Each axis is a whole walk, so reshaping a transpose needs no copy. Units are elements."""

    block: int
    dtype: DType
    offset: int
    axes: tuple[Walk, ...]

    @classmethod
    def dense(cls, block: int, type: TensorType) -> "Layout":
        axes, stride = [], 1
        for size in reversed(type.shape):
            axes.append(_walk(size, stride))
            stride *= size
        return cls(block, type.dtype, 0, tuple(reversed(axes)))

    @property
    def shape(self) -> Shape:
        return tuple(map(_length, self.axes))

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def is_dense(self) -> bool:
        flat = joined(self.axes)
        return not flat or (len(flat) == 1 and flat[0][1] == 1)

    @property
    def is_simple(self) -> bool:
        """Whether one stride for each axis will do, as it must for NumPy."""
        return all(len(walk) <= 1 for walk in self.axes)

    def fills(self, size: int) -> bool:
        """Whether this is all of a block of `size` bytes, in order."""
        whole = _walk(size // self.dtype.itemsize, 1)
        return not self.offset and joined(self.axes) == whole

    def with_axes(self, axes: Iterable[Walk], shift: int = 0) -> "Layout":
        return Layout(self.block, self.dtype, self.offset + shift, tuple(axes))

    def matrices(self, rows: int, columns: int) -> "Layout":
        """Three axes, of which the last two begin at axes `rows` and `columns`."""
        axes = self.axes
        return self.with_axes(map(joined, (axes[:rows], axes[rows:columns], axes[columns:])))

    def broadcast(self, shape: Shape) -> "Layout":
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return self.with_axes([own or _walk(n, 0) for own, n in zip(axes, shape, strict=True)])

    def reshape(self, shape: Shape) -> "Layout | None":
        """None if the new axes cut across the old ones."""
        flat, axes = list(joined(self.axes)), []
        for wanted in reversed(shape):
            own: Walk = ()
            while wanted > 1:
                size, stride = flat.pop()
                if size > wanted and size % wanted == 0:
                    flat.append((size // wanted, stride * wanted))
                    size = wanted
                elif wanted % size:
                    return None
                own, wanted = ((size, stride), *own), wanted // size
            axes.append(own)
        return self.with_axes(reversed(axes))

    def slice(self, starts: Shape, steps: Shape, shape: Shape) -> "Layout | None":
        axes, shift = [], 0
        for walk, start, step, count in zip(self.axes, starts, steps, shape, strict=True):
            if step == 1 and count == _length(walk):
                axes.append(walk)
            elif len(walk) > 1:
                return None
            else:
                stride = walk[0][1] if walk else 0
                axes.append(_walk(count, stride * step))
                shift += start * stride
        return self.with_axes(axes, shift)

    def pick(self, first: int, places: Shape) -> "Layout":
        """One index on each of some simple axes, from axis `first` on. Those axes are dropped."""
        chosen = zip(self.axes[first:], places, strict=False)
        shift = sum(walk[0][1] * place for walk, place in chosen if place)
        return self.with_axes(self.axes[:first] + self.axes[first + len(places) :], shift)

    def patches(self, op: Patches) -> "Layout | None":
        if not self.is_simple:
            return None
        strides = [walk[0][1] if walk else 0 for walk in self.axes[1:-1]]
        motions = [(op.counts(self.shape), op.strides), (op.window, op.dilations)]
        inner = [
            _walk(size, stride * step)
            for sizes, steps in motions
            for size, step, stride in zip(sizes, steps, strides, strict=True)
        ]
        return self.with_axes([self.axes[0], *inner, self.axes[-1]])

    def view(self, op: Op) -> "Layout | None":
        """What one of `VIEWS` makes of a value that is not empty. If dense, never None."""
        match op:
            case Reshape():
                return self.reshape(op.shape)
            case Transpose():
                return self.with_axes([self.axes[axis] for axis in op.axes])
            case Broadcast():
                return self.broadcast(op.shape)
            case Slice():
                return self.slice(op.starts, op.steps, op.shape)
            case Patches():
                return self.patches(op)
        raise NotImplementedError(f"the planner has no layout for the view {op.name}")
