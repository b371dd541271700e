"""Sorting, and the places of extreme values."""

from typing import Any, ClassVar

import numpy as np

from glovebox.core.function import function
from glovebox.core.op import Op
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import INT64, Array, TensorType, as_axis, require
from glovebox.ops.index import take_along_axis
from glovebox.ops.shape import reshape, squeeze
from glovebox.ops.sorting import argsort_scratch, stable_argsort
from glovebox.ops.tiles import tiles

# NumPy copies what it searches, so it gets this many elements at a time.
_SEARCHED = 1 << 17


class Argsort(Op, name="argsort"):
    """The places that sort an axis. Stable; NaN sorts last."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < len(x.shape), f"{x.shape} has no axis {self.axis}")
        return TensorType(x.shape, INT64)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 4 * out.size * out.shape[self.axis].bit_length()

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        return super().scratch(out, *inputs) + argsort_scratch(inputs[0], self.axis)

    def kernel(self, x: Array, out: Array) -> None:
        stable_argsort(x, self.axis, out)


class Argmax(Op, name="argmax"):
    """The first place of the largest value, or of a NaN, along an axis that is kept."""

    axis: int
    search: ClassVar[Any] = np.ndarray.argmax

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < len(x.shape), f"{x.shape} has no axis {self.axis}")
        require(x.shape[self.axis], "an empty axis has no largest or smallest value")
        return TensorType((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]), INT64)

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        (x,) = inputs
        copied = min(x.size, _SEARCHED) * x.dtype.itemsize + 8 * min(out.size, _SEARCHED)
        return super().scratch(out, out) + copied + 16 * (x.shape[self.axis] // _SEARCHED)

    def kernel(self, x: Array, out: Array) -> None:
        search = type(self).search
        if x.size <= _SEARCHED:
            out[...] = search(x, self.axis, keepdims=True)
            return
        x, out = x.swapaxes(self.axis, -1), out.swapaxes(self.axis, -1)
        length = x.shape[-1]
        for lanes in tiles(x.shape, max(length, _SEARCHED)):
            if length <= _SEARCHED:
                out[lanes] = search(x[lanes], -1, keepdims=True)
                continue
            lane, bests = x[lanes].reshape(-1), np.arange(0, length, _SEARCHED)
            for part, start in enumerate(range(0, length, _SEARCHED)):
                bests[part] += search(lane[start : start + _SEARCHED])
            out[lanes] = bests[search(lane[bests])]


class Argmin(Argmax, name="argmin"):
    """The first place of the smallest value, or of a NaN, along an axis that is kept."""

    search = np.ndarray.argmin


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
