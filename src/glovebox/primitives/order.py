"""Sorting, and the indices of extreme values."""

from typing import Any, ClassVar

import numpy as np

from glovebox.core.types import INT64, Array, TensorType, require
from glovebox.primitives.families import AlongAxis
from glovebox.primitives.sorting import argsort_scratch, stable_argsort
from glovebox.primitives.tiles import tiles

# NumPy copies what it searches, so it gets this many elements at a time.
_SEARCHED = 1 << 17


class Argsort(AlongAxis, name="argsort"):
    """The indices that sort an axis. Stable; NaN sorts last."""

    def infer(self, x: TensorType) -> TensorType:
        self.check_axis(x)
        return TensorType(x.shape, INT64)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 4 * out.size * out.shape[self.axis].bit_length()

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        return super().scratch(out, *inputs) + argsort_scratch(inputs[0], self.axis)

    def kernel(self, x: Array, out: Array) -> None:
        stable_argsort(x, self.axis, out)


class Argmax(AlongAxis, name="argmax"):
    """The first index of the largest value, or of a NaN, along an axis that is kept."""

    search: ClassVar[Any] = np.ndarray.argmax

    def infer(self, x: TensorType) -> TensorType:
        self.check_axis(x)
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
    """The first index of the smallest value, or of a NaN, along an axis that is kept."""

    search = np.ndarray.argmin
