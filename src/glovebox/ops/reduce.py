"""Reductions and scans along axes."""

import math
from typing import Any

import numpy as np

from glovebox.core.autodiff import full
from glovebox.core.function import function
from glovebox.core.op import InputGrads, Op
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    Axes,
    DType,
    Shape,
    TensorType,
    as_axes,
    as_axis,
    require,
)
from glovebox.ops.elementwise import sqrt, square
from glovebox.ops.operands import floating
from glovebox.ops.select import astype, mask
from glovebox.ops.shape import broadcast_to, concatenate, flip, moveaxis, reshape
from glovebox.ops.tiles import tile_bytes, tiles

# NumPy adds along an outer axis one term after another, so a long float32 sum would drift.
_LONG_SUM = 1024


def _accumulator(dtype: DType, terms: int) -> DType:
    return FLOAT64 if dtype == FLOAT32 and terms > _LONG_SUM else dtype


def _count(shape: Shape, axes: Axes) -> int:
    return math.prod(shape[axis] for axis in as_axes(axes, len(shape)))


class Reduction(Op):
    """Reduces `axes`, and keeps each of them with size 1."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(as_axes(self.axes, len(x.shape)) == self.axes, "axes cannot be negative")
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(shape, x.dtype)


class Sum(Reduction, name="sum"):
    """The sum. Long float32 sums are accumulated in float64."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype != BOOL, "it takes numbers")
        return super().infer(x)

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        (x,) = inputs
        wide = out._replace(dtype=_accumulator(x.dtype, x.size // (out.size or 1)))
        return super().scratch(wide, x) + (0 if wide == out else wide.nbytes)

    def kernel(self, x: Array, out: Array) -> None:
        dtype = _accumulator(x.dtype, x.size // (out.size or 1))
        if dtype == out.dtype:
            np.add.reduce(x, self.axes, dtype, out, keepdims=True)
        else:
            out[...] = np.add.reduce(x, self.axes, dtype, keepdims=True)

    def gradient(self, g: Secret, y: Secret, x: Secret) -> InputGrads:
        return [broadcast_to(g, x.shape)]


class Max(Reduction, name="max"):
    """The largest value, or NaN. Ties share the gradient equally."""

    def infer(self, x: TensorType) -> TensorType:
        require(_count(x.shape, self.axes), "an empty axis has no largest or smallest value")
        return super().infer(x)

    def kernel(self, x: Array, out: Array) -> None:
        np.maximum.reduce(x, self.axes, out=out, keepdims=True)

    def gradient(self, g: Secret, y: Secret, x: Secret) -> InputGrads:
        hits = x == y
        return [mask(g / sum(astype(hits, g.dtype), self.axes, keepdims=True), hits)]


class Min(Max, name="min"):
    """The smallest value, or NaN. Ties share the gradient equally."""

    def kernel(self, x: Array, out: Array) -> None:
        np.minimum.reduce(x, self.axes, out=out, keepdims=True)


class Cumsum(Op, name="cumsum"):
    """Running sums along one axis."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < len(x.shape), f"{x.shape} has no axis {self.axis}")
        require(x.dtype != BOOL, "it takes numbers")
        return x

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        widens = _accumulator(out.dtype, out.shape[self.axis]) != out.dtype
        return super().scratch(out, *inputs) + widens * tile_bytes(out.size, 24)

    def kernel(self, x: Array, out: Array) -> None:
        dtype = _accumulator(x.dtype, x.shape[self.axis])
        if dtype == out.dtype:
            np.cumsum(x, self.axis, dtype, out)
            return
        x, out = x.swapaxes(self.axis, -1), out.swapaxes(self.axis, -1)
        sums = np.empty(0)
        for tile in tiles(x.shape):
            terms = x[tile].astype(dtype, order="C")
            if tile[-2].start:  # This tile goes on along the axis from where the last one ended.
                terms[..., 0] += sums[..., -1]
            out[tile] = sums = np.cumsum(terms, -1)

    def gradient(self, g: Secret, y: Secret, x: Secret) -> InputGrads:
        return [flip(self(flip(g, self.axis)), self.axis)]


def reduce_with(op: type[Reduction], x: Secret, axis: Axes, keepdims: bool) -> Secret:
    """Apply a reduction in the input's own dtype."""
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    trivial = [x.shape[place] for place in axes].count(1) == len(axes)
    return _drop(x if trivial else op(axes)(x), axes, keepdims)


def _drop(reduced: Secret, axes: tuple[int, ...], keepdims: bool) -> Secret:
    rest = [size for place, size in enumerate(reduced.shape) if place not in axes]
    return reduced if keepdims else reshape(reduced, rest)


def _summable(x: Any) -> Secret:
    secret = as_secret(x)
    return secret if secret.dtype.kind == "f" else astype(secret, INT64)


@function
def sum(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The sum. Integers and booleans add up as int64."""
    return reduce_with(Sum, _summable(x), axis, keepdims)


@function
def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The mean; NaN over an empty axis."""
    x = floating(x)
    return sum(x, axis, keepdims=keepdims) / _count(x.shape, axis)


@function
def prod(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The product. Multiplied in pairs, so every derivative is right at zeros too."""
    x = _summable(x)
    axes = as_axes(axis, x.ndim)
    kept = tuple(1 if place in axes else size for place, size in enumerate(x.shape))
    terms = reshape(moveaxis(x, axes, range(len(axes))), (_count(x.shape, axes), *kept))
    if not len(terms):
        terms = concatenate([terms, full(TensorType((1, *kept), x.dtype), 1)])
    while (half := len(terms) // 2) > 0:
        pairs = terms[:half] * terms[half : 2 * half]
        terms = concatenate([pairs, terms[-1:]]) if len(terms) % 2 else pairs
    return _drop(reshape(terms, kept), axes, keepdims)


@function
def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The largest value, or NaN. Ties share the gradient equally."""
    return reduce_with(Max, as_secret(x), axis, keepdims)


@function
def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The smallest value, or NaN. Ties share the gradient equally."""
    return reduce_with(Min, as_secret(x), axis, keepdims)


@function
def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """Whether some value is non-zero."""
    return sum(astype(x, BOOL), axis, keepdims=keepdims) > 0


@function
def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """Whether every value is non-zero."""
    return ~any(~astype(x, BOOL), axis, keepdims=keepdims)


@function
def var(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Secret:
    """The variance, from squared distances to the mean, divided by n - ddof."""
    x = floating(x)
    spread = sum(square(x - mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    return spread / float(np.maximum(_count(x.shape, axis) - ddof, 0))


@function
def std(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Secret:
    """The square root of `var`."""
    return sqrt(var(x, axis, ddof=ddof, keepdims=keepdims))


@function
def cumsum(x: Any, axis: int | None = None) -> Secret:
    """Running sums. With `axis=None`, of the flattened tensor."""
    x = _summable(x)
    if axis is None:
        x, axis = reshape(x, x.size), 0
    return Cumsum(as_axis(axis, x.ndim))(x)
