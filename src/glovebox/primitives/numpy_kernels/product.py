"""The matrix product without the C++ core, through NumPy's BLAS."""

import math
from collections.abc import Iterator

import numpy as np

from glovebox.core.types import Array, TensorType
from glovebox.primitives.numpy_kernels.lapack import blas_scratch
from glovebox.primitives.tiles import tiles

# NumPy copies a matrix whose strides BLAS cannot take. A large one goes in blocks of this side.
_BLOCK = 256


def multiply(a: Array, b: Array, out: Array, threads: int) -> None:
    """The operands have the result's stack."""
    if a.shape[-1] == 1:  # NumPy does not hand outer products to BLAS.
        np.multiply(a, b, out=out)
    elif out.dtype.kind == "f" and (_needs_blocks(a) or _needs_blocks(b)):
        _multiply_in_blocks(a, b, out)
    else:
        np.matmul(a, b, out=out)


def product_scratch(out: TensorType, a: TensorType, b: TensorType) -> int:
    if out.dtype.kind != "f" or a.shape[-1] == 1:
        return 0
    blocks = sum(min(math.prod(x.shape[-2:]), _BLOCK**2) for x in (out, a, b))
    flops = 2 * math.prod(out.shape[-2:]) * a.shape[-1]
    return blocks * out.dtype.itemsize + blas_scratch(flops)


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
    out.fill(0)
    for matrix in tiles(out.shape[:-2], 1):
        left, right, total = a[matrix], b[matrix], out[matrix]
        for rows in _blocks(a.shape[-2]):
            for terms in _blocks(a.shape[-1]):
                for columns in _blocks(b.shape[-1]):
                    total[..., rows, columns] += left[..., rows, terms] @ right[..., terms, columns]
