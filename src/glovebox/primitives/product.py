"""The matrix product."""

import math
from collections.abc import Iterator
from typing import final

import numpy as np

from glovebox.core.expr import E, Expr
from glovebox.core.op import Batched, InputGrads, Op, RowAxes
from glovebox.core.threads import thread_count
from glovebox.core.types import BOOL, Array, Shape, TensorType, broadcast_shapes, require
from glovebox.primitives import compiled
from glovebox.primitives.compiled import Compiled
from glovebox.primitives.families import broadcast_axes, unbroadcast
from glovebox.primitives.tiles import tiles

# BLAS does about this many multiply-adds in the time of one elementwise operation.
_BLAS_SPEEDUP = 32
# NumPy copies a matrix whose strides BLAS cannot take. A large one goes in blocks of this side.
_BLOCK = 256
GRADIENT, LAYER = 1, 2  # Values of `Matmul.role`.


def blas_scratch(flops: int) -> int:
    """The table of jobs that OpenBLAS allocates for a call large enough to use several threads.

    This is its size in NumPy's wheels, which are built for at most 64 threads.
    """
    return 520 << 10 if flops >= 1 << 18 and thread_count() > 1 else 0


def _needs_blocks(x: Array) -> bool:
    if x.size <= _BLOCK**2:
        return False
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    by_rows = across == x.itemsize and down >= columns * x.itemsize
    by_columns = down == x.itemsize and across >= rows * x.itemsize
    return rows * columns > _BLOCK**2 and not (by_rows or by_columns)


def _blocks(size: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))


def _multiply_in_blocks(a: Array, b: Array, out: Array) -> None:
    stack = out.shape[:-2]
    a, b = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    out.fill(0)
    for matrix in tiles(stack, 1):
        left, right, total = a[matrix], b[matrix], out[matrix]
        for rows in _blocks(a.shape[-2]):
            for terms in _blocks(a.shape[-1]):
                for columns in _blocks(b.shape[-1]):
                    total[..., rows, columns] += left[..., rows, terms] @ right[..., terms, columns]


@final
class Matmul(Op, name="matmul"):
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

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        if out.dtype.kind != "f" or inputs[0].shape[-1] == 1:
            return super().scratch(out, *inputs)
        blocks = sum(min(math.prod(x.shape[-2:]), _BLOCK**2) for x in (out, *inputs))
        flops = 2 * math.prod(out.shape[-2:]) * inputs[0].shape[-1]
        return super().scratch(out, *inputs) + blocks * out.dtype.itemsize + blas_scratch(flops)

    def constant_time(self, *guarded: bool) -> Op:
        return ObliviousMatmul()

    def kernel(self, a: Array, b: Array, out: Array) -> None:
        if a.shape[-1] == 1:  # NumPy does not hand outer products to BLAS.
            np.multiply(a, b, out=out)
        elif out.dtype.kind == "f" and (_needs_blocks(a) or _needs_blocks(b)):
            _multiply_in_blocks(a, b, out)
        else:
            np.matmul(a, b, out=out)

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


class ObliviousMatmul(Compiled):
    """A twin for guarded operands: BLAS may skip zeros, and NumPy's own loop promises nothing."""

    name = "oblivious_matmul"

    def kernel(self, a: Array, b: Array, out: Array) -> None:
        a, b = (np.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))
        compiled.kernels.multiply(a, b, out, thread_count())


def multiply_stacks(a: E, b: E) -> E:
    """a @ b. A stack times one matrix becomes one large product, whose gradient needs no sum."""
    if a.ndim > 2 and b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return Matmul()(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    return Matmul()(a, b)
