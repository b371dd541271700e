"""Sorting, and the places of extreme values."""

from typing import Any

import numpy as np

from glovebox.core.function import function
from glovebox.core.op import Op
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import INT64, Array, TensorType, as_axis, require
from glovebox.ops.index import take_along_axis
from glovebox.ops.shape import reshape, squeeze


class Argsort(Op, name="argsort"):
    """The places that sort an axis. Stable; NaN sorts last."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < len(x.shape), f"{x.shape} has no axis {self.axis}")
        return TensorType(x.shape, INT64)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 4 * out.size * out.shape[self.axis].bit_length()

    def kernel(self, x: Array, out: Array) -> None:
        out[...] = np.argsort(x, self.axis, kind="stable")


class Argmax(Op, name="argmax"):
    """The first place of the largest value, or of a NaN, along an axis that is kept."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < len(x.shape), f"{x.shape} has no axis {self.axis}")
        require(x.shape[self.axis], "an empty axis has no largest or smallest value")
        return TensorType((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]), INT64)

    def kernel(self, x: Array, out: Array) -> None:
        out[...] = np.argmax(x, self.axis, keepdims=True)


class Argmin(Argmax, name="argmin"):
    """The first place of the smallest value, or of a NaN, along an axis that is kept."""

    def kernel(self, x: Array, out: Array) -> None:
        out[...] = np.argmin(x, self.axis, keepdims=True)


def _on_axis(x: Any, axis: int | None) -> tuple[Secret, int]:
    x = as_secret(x)
    return (reshape(x, x.size), 0) if axis is None else (x, as_axis(axis, x.ndim))


def _place(op: type[Argmax], x: Any, axis: int | None, keepdims: bool) -> Secret:
    x = as_secret(x)
    values, along = _on_axis(x, axis)
    found = op(along)(values)
    if not keepdims:
        return squeeze(found, along)
    return reshape(found, (1,) * x.ndim) if axis is None else found


@function
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Secret:
    """The first place of the largest value, or of a NaN, as int64."""
    return _place(Argmax, x, axis, keepdims)


@function
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Secret:
    """The first place of the smallest value, or of a NaN, as int64."""
    return _place(Argmin, x, axis, keepdims)


@function
def argsort(x: Any, axis: int | None = -1) -> Secret:
    """The places that sort an axis, as int64. Stable; NaN sorts last."""
    values, along = _on_axis(x, axis)
    return Argsort(along)(values)


@function
def sort(x: Any, axis: int | None = -1) -> Secret:
    """Ascending order along an axis. NaN sorts last."""
    values, along = _on_axis(x, axis)
    return take_along_axis(values, Argsort(along)(values), along)
