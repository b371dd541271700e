"""Ops that rearrange a tensor without changing its values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, final

import numpy as np

from glovebox.core.expr import E, Expr, constant
from glovebox.core.op import Batched, InputGrads, Op, RowAxes, View
from glovebox.core.types import Array, Shape, TensorType, broadcast_shapes, require
from glovebox.primitives.families import AlongAxis, broadcast_axes, unbroadcast


@final
class Reshape(View, name="reshape"):
    """The same elements in another shape."""

    shape: tuple[int, ...]
    rearranges = True

    def infer(self, x: TensorType) -> TensorType:
        require(math.prod(self.shape) == x.size, f"cannot reshape {x.shape} to {self.shape}")
        return TensorType(self.shape, x.dtype)

    def view(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def kernel(self, x: Array, out: Array) -> None:
        out.reshape(x.shape)[...] = x

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        return [g.reshape(x.shape)]

    def batch(self, shape: Shape, x: Batched) -> Expr:
        return x.value.reshape(shape)

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        (x,), before = inputs, math.prod(out[:axis])
        for place, size in enumerate(x if all(out) else ()):
            if math.prod(x[:place]) == before and size % count == 0:
                return [place]
        return None

    def on_rows(self, axis: int, shape: Shape, *inputs: E) -> E:
        return Reshape(shape)(*inputs)


@final
class Transpose(View, name="transpose"):
    """The axes in another order."""

    axes: tuple[int, ...]
    rearranges = True

    def infer(self, x: TensorType) -> TensorType:
        rank = len(x.shape)
        require(sorted(self.axes) == list(range(rank)), f"axes must name each of {rank} axes once")
        return TensorType(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def view(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        return [g.transpose([self.axes.index(axis) for axis in range(x.ndim)])]

    def batch(self, shape: Shape, x: Batched) -> Expr:
        return Transpose((0, *[axis + 1 for axis in self.axes]))(x.value)

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        return [self.axes[axis]]


@final
class Broadcast(View, name="broadcast"):
    """The input repeated along new axes and along axes of size 1."""

    shape: tuple[int, ...]
    rearranges = True

    def infer(self, x: TensorType) -> TensorType:
        fits = broadcast_shapes(self.shape, x.shape) == self.shape
        require(fits, f"cannot broadcast {x.shape} to {self.shape}")
        return TensorType(self.shape, x.dtype)

    def view(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        return [unbroadcast(g, x.shape)]

    def batch(self, shape: Shape, x: Batched) -> Expr:
        return broadcast_to(x.aligned(len(shape)), shape)

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        return broadcast_axes(axis, out, inputs)

    def on_rows(self, axis: int, shape: Shape, *inputs: E) -> E:
        return Broadcast(shape)(*inputs)


@final
class Concatenate(AlongAxis, name="concatenate"):
    """The inputs joined along one axis."""

    def infer(self, first: TensorType, *rest: TensorType) -> TensorType:
        self.check_axis(first)
        before, after = first.shape[: self.axis], first.shape[self.axis + 1 :]
        for part in rest:
            require(part.dtype == first.dtype, "the parts must have one dtype")
            require(
                len(part.shape) == len(first.shape)
                and (part.shape[: self.axis], part.shape[self.axis + 1 :]) == (before, after),
                f"shapes {first.shape} and {part.shape} may differ only on axis {self.axis}",
            )
        length = sum(part.shape[self.axis] for part in (first, *rest))
        return TensorType((*before, length, *after), first.dtype)

    def constant_time(self, *guarded: bool) -> Op:
        return self

    def kernel(self, *parts: Array, out: Array) -> None:
        np.concatenate(parts, self.axis, out=out)

    def gradient(self, g: Expr, y: Expr, *parts: Expr) -> InputGrads:
        ends = itertools.accumulate((part.shape[self.axis] for part in parts), initial=0)
        return [g[along(self.axis, slice(*pair))] for pair in itertools.pairwise(ends)]


def broadcast_to(x: E, shape: Shape) -> E:
    return x if shape == x.shape else Broadcast(shape)(x)


def concatenate(parts: Sequence[E], axis: int = 0) -> E:
    return parts[0] if len(parts) == 1 else Concatenate(axis)(*parts)


def zeros(type: TensorType, like: E) -> E:
    """In the class of `like`. They take the memory of one element."""
    return broadcast_to(constant(np.zeros((1,) * len(type.shape)), like, type.dtype), type.shape)


def merge_rows(x: E) -> E:
    """The first two axes as one."""
    return x.reshape(math.prod(x.shape[:2]), *x.shape[2:])


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """An index that applies `index` to a non-negative `axis`."""
    return (*[slice(None)] * axis, index)
