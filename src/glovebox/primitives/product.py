"""The matrix product."""

import math
from typing import final

import numpy as np

from glovebox.core.expr import E, Expr
from glovebox.core.op import Batched, InputGrads, RowAxes
from glovebox.core.threads import thread_count
from glovebox.core.types import BOOL, Array, Shape, TensorType, broadcast_shapes, require
from glovebox.primitives import compiled
from glovebox.primitives.compiled import Compiled
from glovebox.primitives.families import broadcast_axes, unbroadcast

# BLAS does about this many multiply-adds in the time of one elementwise operation.
_BLAS_SPEEDUP = 32
GRADIENT, LAYER = 1, 2  # Values of `Matmul.role`.


@final
class Matmul(Compiled, name="matmul"):
    """The product of two stacks of matrices, whose leading axes broadcast."""

    # A GRADIENT or a LAYER goes to workers only if `b` is plain, or training would meet NaN.
    role: int = 0

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.dtype == b.dtype != BOOL, "the inputs must be numbers of one dtype")
        require(min(len(a.shape), len(b.shape)) >= 2, "the inputs need at least 2 axes")
        require(
            a.shape[-1] == b.shape[-2],
            f"the left side's {a.shape[-1]} columns must equal the right side's {b.shape[-2]} "
            "rows; transpose or reshape one of them",
        )
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return TensorType((*batch, a.shape[-2], b.shape[-1]), a.dtype)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return super().cost(out, *inputs) + out.size * inputs[0].shape[-1] // _BLAS_SPEEDUP

    def kernel(self, a: Array, b: Array, out: Array) -> None:
        a, b = (np.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))
        compiled.kernels.multiply(a, b, out, thread_count())

    def gradient(self, g: Expr, y: Expr, a: Expr, b: Expr) -> InputGrads:
        times = Matmul(GRADIENT)
        return [unbroadcast(times(g, b.mT), a.shape), unbroadcast(times(a.mT, g), b.shape)]

    def batch(self, shape: Shape, a: Batched, b: Batched) -> Expr:
        return multiply_stacks(a.aligned(len(shape)), b.aligned(len(shape)))

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        a, b = inputs
        if axis == len(out) - 1:
            return [None, len(b) - 1]
        if axis == len(out) - 2:
            return [len(a) - 2, None]
        return broadcast_axes(axis, out, inputs)


def multiply_stacks(a: E, b: E) -> E:
    """a @ b. A stack times one matrix becomes one large product, whose gradient needs no sum."""
    if a.ndim > 2 and b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return Matmul()(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    return Matmul()(a, b)
