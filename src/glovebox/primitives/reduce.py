"""Reductions and scans along axes."""

from typing import final

import numpy as np

from glovebox.core.expr import Expr
from glovebox.core.op import InputGrads
from glovebox.core.types import BOOL, FLOAT32, FLOAT64, Array, DType, TensorType, require
from glovebox.primitives.families import AlongAxis, Reduction
from glovebox.primitives.select import mask
from glovebox.primitives.shape import along, broadcast_to
from glovebox.primitives.tiles import tile_bytes, tiles

# NumPy adds along an outer axis one term after another, so a long float32 sum would drift.
_LONG_SUM = 1024


def _accumulator(dtype: DType, terms: int) -> DType:
    return FLOAT64 if dtype == FLOAT32 and terms > _LONG_SUM else dtype


@final
class Sum(Reduction, name="sum"):
    """The sum. Long float32 sums are accumulated in float64."""

    associative = True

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

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        return [broadcast_to(g, x.shape)]


class Max(Reduction, name="max"):
    """The largest value, or NaN. Ties split the gradient equally."""

    associative = True

    def infer(self, x: TensorType) -> TensorType:
        sizes = [size for axis, size in enumerate(x.shape) if axis in self.axes]
        require(all(sizes), "an empty axis has no largest or smallest value")
        return super().infer(x)

    def kernel(self, x: Array, out: Array) -> None:
        np.maximum.reduce(x, self.axes, out=out, keepdims=True)

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        hits = x == y
        return [mask(g / hits.astype(g.dtype).sum(self.axes, keepdims=True), hits)]


class Min(Max, name="min"):
    """The smallest value, or NaN. Ties split the gradient equally."""

    def kernel(self, x: Array, out: Array) -> None:
        np.minimum.reduce(x, self.axes, out=out, keepdims=True)


class Cumsum(AlongAxis, name="cumsum"):
    """Running sums along one axis."""

    def infer(self, x: TensorType) -> TensorType:
        self.check_axis(x)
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

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        backwards = along(self.axis, slice(None, None, -1))
        return [self(g[backwards])[backwards]]
