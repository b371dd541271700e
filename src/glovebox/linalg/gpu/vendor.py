"""The batched routines of cuBLAS and cuSOLVER, with NaN for the matrices that they cannot handle.

Both libraries are column-major: they see a C-ordered matrix as its transpose. Their status arrays
stay on the device, since reading one would make the host wait.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from glovebox.core.types import FLOAT32, Shape
from glovebox.linalg.gpu.kernels import Inversion

# Matrices per call: under the 65,535 blocks of a grid's second and third axes, whichever axis a
# routine uses for the batch.
MAX_BATCH = 32_768


def invert(cupy: Any, a: Any, with_inverse: bool) -> Inversion:
    """`a` is [count, n, n] and not empty."""
    count, n, _ = a.shape
    finite = _is_finite(cupy, a)
    lu, pivots = _factor(cupy, a, finite)
    diagonal = lu.diagonal(0, 1, 2).astype(np.float64)
    singular = (diagonal == 0).any(axis=1)
    swapped = pivots != cupy.arange(1, n + 1, dtype=np.int32)
    flips = (swapped ^ (diagonal < 0)).sum(axis=1)
    sign = cupy.where(singular, 0.0, 1.0 - 2.0 * (flips % 2))
    logdet = cupy.where(singular, -np.inf, cupy.log(cupy.abs(diagonal)).sum(axis=1))
    scalars = (sign, logdet, sign * cupy.exp(logdet))
    sign, logdet, det = (cupy.where(finite, x, np.nan).astype(a.dtype) for x in scalars)
    if not with_inverse:
        return Inversion(sign, logdet, det, None)

    inverse, status = cupy.empty(a.shape, a.dtype), cupy.empty(count, np.int32)
    getri = _routine(cupy.cuda.cublas, a, "getriBatched")
    handle = cupy.cuda.device.get_cublas_handle()
    arrays = (_pointers(cupy, lu), pivots, _pointers(cupy, inverse), status)
    for size, (lu_at, pivots_at, inverse_at, status_at) in _batches(*arrays):
        getri(handle, n, lu_at, n, pivots_at, inverse_at, n, status_at, size)
    inverse = _keep(cupy, finite & ~singular, inverse.swapaxes(1, 2), np.nan)
    return Inversion(sign, logdet, det, inverse)


def solve(cupy: Any, a: Any, b: Any, regular: Any) -> Any:
    """`b` has the full batch shape. `regular` is False where `a` is known to be singular."""
    n, k = b.shape[-2:]
    stack = a.reshape(-1, n, n)
    usable = _is_finite(cupy, stack) & regular
    lu, pivots = _factor(cupy, stack, usable)
    usable &= (lu.diagonal(0, 1, 2) != 0).all(axis=1)

    x = _columns(b)
    cublas, handle = cupy.cuda.cublas, cupy.cuda.device.get_cublas_handle()
    getrs = _routine(cublas, a, "getrsBatched")
    status = np.zeros(1, np.int32)  # On the host: it reports only invalid arguments.
    lus, pivots, usable = (
        _spread(cupy, each, a.shape[:-2], b.shape[:-2])
        for each in (_pointers(cupy, lu), pivots, usable)
    )
    plain = cublas.CUBLAS_OP_N
    for size, (lu_at, pivots_at, x_at) in _batches(lus, pivots, _pointers(cupy, x)):
        getrs(handle, plain, n, k, lu_at, n, pivots_at, x_at, n, status.ctypes.data, size)
    return _keep(cupy, usable, x.swapaxes(1, 2), np.nan).reshape(b.shape)


def solve_triangular(cupy: Any, a: Any, b: Any, lower: bool) -> Any:
    """`b` has the full batch shape."""
    n, k = b.shape[-2:]
    triangle = cupy.ascontiguousarray((cupy.tril if lower else cupy.triu)(a.reshape(-1, n, n)))
    usable = _is_finite(cupy, triangle) & (triangle.diagonal(0, 1, 2) != 0).all(axis=1)

    x = _columns(b)
    cublas, handle = cupy.cuda.cublas, cupy.cuda.device.get_cublas_handle()
    trsm = _routine(cublas, a, "trsmBatched")
    fill = cublas.CUBLAS_FILL_MODE_UPPER if lower else cublas.CUBLAS_FILL_MODE_LOWER
    modes = (cublas.CUBLAS_SIDE_LEFT, fill, cublas.CUBLAS_OP_T, cublas.CUBLAS_DIAG_NON_UNIT)
    one = np.ones(1, a.dtype)
    triangles, usable = (
        _spread(cupy, each, a.shape[:-2], b.shape[:-2])
        for each in (_pointers(cupy, triangle), usable)
    )
    for size, (triangle_at, x_at) in _batches(triangles, _pointers(cupy, x)):
        trsm(handle, *modes, n, k, one.ctypes.data, triangle_at, n, x_at, n, size)
    return _keep(cupy, usable, x.swapaxes(1, 2), np.nan).reshape(b.shape)


def cholesky(cupy: Any, a: Any) -> Any:
    """`a` is [count, n, n] and not empty."""
    count, n, _ = a.shape
    factor = cupy.ascontiguousarray(cupy.tril(a))
    finite = _is_finite(cupy, factor)
    status = cupy.zeros(count, np.int32)
    potrf = _routine(cupy.cuda.cusolver, a, "potrfBatched")
    handle = cupy.cuda.device.get_cusolver_handle()
    upper = cupy.cuda.cublas.CUBLAS_FILL_MODE_UPPER
    for size, (factor_at, status_at) in _batches(_pointers(cupy, factor), status):
        potrf(handle, upper, n, factor_at, n, status_at, size)
    definite = finite & (status == 0) & (factor.diagonal(0, 1, 2) > 0).all(axis=1)
    # cuSOLVER may use the other triangle as workspace.
    return _keep(cupy, definite, cupy.tril(factor), np.nan)


def _factor(cupy: Any, a: Any, usable: Any) -> tuple[Any, Any]:
    """Column-major LU factors, and row swaps counted from 1. Unusable matrices count as zero."""
    count, n, _ = a.shape
    lu = _keep(cupy, usable, a.swapaxes(1, 2), 0)
    pivots, status = cupy.empty((count, n), np.int32), cupy.empty(count, np.int32)
    getrf = _routine(cupy.cuda.cublas, a, "getrfBatched")
    handle = cupy.cuda.device.get_cublas_handle()
    for size, (lu_at, pivots_at, status_at) in _batches(_pointers(cupy, lu), pivots, status):
        getrf(handle, n, lu_at, n, pivots_at, status_at, size)
    return lu, pivots


def _routine(library: Any, a: Any, name: str) -> Any:
    return getattr(library, ("s" if a.dtype == FLOAT32 else "d") + name)


def _is_finite(cupy: Any, stack: Any) -> Any:
    return cupy.isfinite(stack).all(axis=(1, 2))


def _keep(cupy: Any, wanted: Any, stack: Any, filler: float) -> Any:
    """A C-ordered copy of `stack`, with `filler` all over the matrices that are not wanted."""
    return cupy.ascontiguousarray(
        cupy.where(wanted[:, None, None], stack, stack.dtype.type(filler))
    )


def _columns(b: Any) -> Any:
    """A column-major copy of [..., n, k], for a routine to overwrite: [count, k, n]."""
    n, k = b.shape[-2:]
    return b.swapaxes(-1, -2).copy(order="C").reshape(-1, k, n)


def _pointers(cupy: Any, stack: Any) -> Any:
    """The address of each matrix of a C-ordered stack. They do not keep it alive."""
    start, step = stack.data.ptr, stack.nbytes // len(stack)
    return cupy.arange(start, start + stack.nbytes, step, dtype=np.uintp)


def _spread(cupy: Any, each: Any, batch: Shape, full_batch: Shape) -> Any:
    """Broadcast an array with one entry per matrix, so that the matrices need not be copied."""
    tail = each.shape[1:]
    spread = cupy.broadcast_to(each.reshape(batch + tail), full_batch + tail)
    return cupy.ascontiguousarray(spread).reshape(-1, *tail)


def _batches(*arrays: Any) -> Iterator[tuple[int, list[int]]]:
    """The size of each run of matrices, and its address in each array. Keeps the arrays alive."""
    count = len(arrays[0])
    for start in range(0, count, MAX_BATCH):
        yield min(MAX_BATCH, count - start), [array[start:].data.ptr for array in arrays]
