"""Reductions and scans along axes."""

from typing import final

from glovebox.core.expr import Expr
from glovebox.core.op import InputGrads
from glovebox.core.threads import thread_count
from glovebox.core.types import BOOL, Array, TensorType, require
from glovebox.primitives import compiled
from glovebox.primitives.compiled import Compiled
from glovebox.primitives.families import AlongAxis, Reduction
from glovebox.primitives.select import mask
from glovebox.primitives.shape import along, broadcast_to


class _Reducing(Reduction, Compiled):
    associative = True

    def kernel(self, x: Array, out: Array) -> None:
        compiled.kernels.reduce(self.name, x, self.axes, out, thread_count())


@final
class Sum(_Reducing, name="sum"):
    """The sum. Long float32 sums are accumulated in float64."""

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype != BOOL, "it takes numbers")
        return super().infer(x)

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        return [broadcast_to(g, x.shape)]


class Max(_Reducing, name="max"):
    """The largest value, or NaN. Ties split the gradient equally."""

    def infer(self, x: TensorType) -> TensorType:
        sizes = [size for axis, size in enumerate(x.shape) if axis in self.axes]
        require(all(sizes), "an empty axis has no largest or smallest value")
        return super().infer(x)

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        hits = x == y
        return [mask(g / hits.astype(g.dtype).sum(self.axes, keepdims=True), hits)]


class Min(Max, name="min"):
    """The smallest value, or NaN. Ties split the gradient equally."""


class Cumsum(AlongAxis, Compiled, name="cumsum"):
    """Running sums along one axis."""

    def infer(self, x: TensorType) -> TensorType:
        self.check_axis(x)
        require(x.dtype != BOOL, "it takes numbers")
        return x

    def kernel(self, x: Array, out: Array) -> None:
        compiled.kernels.cumsum(x, self.axis, out, thread_count())

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        backwards = along(self.axis, slice(None, None, -1))
        return [self(g[backwards])[backwards]]


class SegmentScan(AlongAxis, Compiled, name="segment_scan"):
    """The "first", "sum" or "max" so far along an axis. It begins again at each of the `starts`."""

    combine: str

    def infer(self, x: TensorType, starts: TensorType) -> TensorType:
        self.check_axis(x)
        require(self.combine in ("first", "sum", "max"), "there is no such scan")
        require(starts == (x.shape, BOOL), "each element needs a boolean")
        return x

    def kernel(self, x: Array, starts: Array, out: Array) -> None:
        compiled.kernels.segment_scan(self.combine, x, starts, self.axis, out, thread_count())
