"""The kernels of `native/kernels.h` for large matrices, through the LAPACK that NumPy has loaded.

np.linalg will not do: it factors once for each result, widens float32, and raises on a singular
matrix. Calling the library directly also avoids a second BLAS with a thread pool of its own.

A matrix that fails is replaced by the identity and takes every step, so that what is allocated,
here and in the library, does not depend on its values. For that reason no check short-circuits.
"""

import ctypes
import functools
import math
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg

from glovebox.core.threads import thread_count
from glovebox.core.types import Array
from glovebox.primitives.numpy_kernels.bits import bits

# How builds of NumPy spell a routine's name, and the width of its integers.
_SPELLINGS = (
    ("scipy_{}_64_", np.int64),
    ("{}_64_", np.int64),
    ("{}$NEWLAPACK$ILP64", np.int64),
    ("scipy_{}_", np.int32),
    ("{}_", np.int32),
)
_ROUTINES = ("getrf", "getri", "getrs", "laswp", "potrf", "trtrs")
_WORK_COLUMNS = 64
# OpenBLAS uses threads for a factorization at this many times fewer operations than for a product.
_THREADED_EARLIER = 8


def blas_scratch(flops: int) -> int:
    """The table of jobs that OpenBLAS allocates for a call large enough to use several threads.

    This is its size in NumPy's wheels, which are built for at most 64 threads.
    """
    return 520 << 10 if flops >= 1 << 18 and thread_count() > 1 else 0


@functools.cache
def _library() -> tuple[dict[str, Any], Any] | None:
    loaded = ctypes.CDLL(_umath_linalg.__file__)
    names = [kind + routine for kind in "sd" for routine in _ROUTINES]
    for spelling, integer in _SPELLINGS:
        if spelling == "{}_" and getattr(_umath_linalg, "_ilp64", False):
            integer = np.int64
        if all(hasattr(loaded, spelling.format(name)) for name in names):
            return {name: getattr(loaded, spelling.format(name)) for name in names}, integer
    return None


def is_available() -> bool:
    return _library() is not None


def _integers(values: Any) -> Array:
    library = _library()
    assert library is not None
    return np.array(values, library[1])


def _call(routine: str, matrix: Array, *arguments: bytes | int | Array) -> bool:
    """Whether the routine succeeded. `matrix` gives the precision."""
    library = _library()
    assert library is not None
    info = _integers(0)
    held = [_integers(a) if isinstance(a, int) else a for a in (*arguments, info)]
    pointers = [a if isinstance(a, bytes) else ctypes.c_void_p(a.ctypes.data) for a in held]
    # Fortran takes each string's length after all else.
    lengths = [ctypes.c_size_t(1) for a in arguments if isinstance(a, bytes)]
    library[0][("s" if matrix.itemsize == 4 else "d") + routine](*pointers, *lengths)
    return not info


def workspace(itemsize: int, n: int, m: int) -> int:
    """The most bytes that a kernel here allocates, for [n, n] matrices and [n, m] right sides."""
    arrays = n * (n + m + _WORK_COLUMNS) * itemsize
    triangle, lists = n * n, 64 * n
    # A threaded factorization holds its own table of jobs while it calls a threaded product.
    return arrays + triangle + lists + 2 * blas_scratch(_THREADED_EARLIER * n * n * (n + m))


def _is_finite(x: Array) -> bool:
    return math.isfinite(x.min()) & math.isfinite(x.max())


def _is_regular(triangle: Array) -> bool:
    return _is_finite(triangle.diagonal()) & bool((triangle.diagonal() != 0).all())


def _set_identity(x: Array) -> None:
    x.fill(0)
    np.einsum("ii->i", x).fill(1)


def _determinant(diagonal: Array, pivots: Array) -> tuple[float, int]:
    """As fraction * 2**exponent, which cannot overflow."""
    swaps = int(np.count_nonzero(pivots != np.arange(1, len(pivots) + 1)))
    fraction, exponent = -1.0 if swaps % 2 else 1.0, 0
    for pivot in diagonal.tolist():
        own, power = math.frexp(pivot)
        fraction, carry = math.frexp(fraction * own)
        exponent += power + carry
    return fraction, exponent


def _factor(a: Array, lu: Array, pivots: Array) -> tuple[bool, float, int]:
    """Fill `lu` and `pivots`. Whether that succeeded, and det(a) as fraction * 2**exponent."""
    n, lu[...] = len(a), a
    if not (finite := _is_finite(lu)):
        _set_identity(lu)
    singular = not _call("getrf", lu, n, n, lu, n, pivots)
    finite &= singular | _is_finite(lu.diagonal())
    if not (regular := _is_regular(lu) & finite & (not singular)):
        _set_identity(lu)
    fraction, exponent = _determinant(lu.diagonal(), pivots)
    return (True, fraction, exponent) if regular else (False, 0.0 if finite else math.nan, 0)


def _logarithm(fraction: float, exponent: int) -> float:
    return math.log(abs(fraction)) + exponent * math.log(2) if fraction else -math.inf


# An empty `sign`, `log` or `value` is not wanted, and assigning to a slice of it does nothing.
# The last argument is the C++ core's number of threads. LAPACK has its own.


def invert(a: Array, inverse: Array, log: Array, _: int = 1) -> None:
    n = a.shape[-1]
    lu, pivots = np.empty((n, n), a.dtype, "F"), _integers(np.zeros(n))
    work = np.empty(n * _WORK_COLUMNS, a.dtype)
    for index, matrix in enumerate(a):
        regular, fraction, exponent = _factor(matrix, lu, pivots)
        log[index : index + 1] = _logarithm(fraction, exponent)
        _call("getri", matrix, n, lu, n, pivots, work, len(work))
        inverse[index] = lu if regular else np.nan


def adjugate(a: Array, result: Array, _: int = 1) -> None:
    """By the method of native/adjugate.h."""
    n = a.shape[-1]
    lu, x = np.empty((n, n), a.dtype, "F"), np.empty((n, n), a.dtype, "F")
    pivots = _integers(np.zeros(n))
    for index, matrix in enumerate(a):
        lu[...] = matrix
        if not (finite := _is_finite(lu)):
            _set_identity(lu)
        _call("getrf", lu, n, n, lu, n, pivots)
        finite &= _is_finite(lu.diagonal())
        zeros_through = (zero := lu.diagonal() == 0).cumsum()
        zeros_before = zeros_through - zero
        np.einsum("ii->i", lu)[...] += zero
        _set_identity(x)
        _call("laswp", x, n, x, n, 1, n, pivots, 1)
        _call("trtrs", x, b"L", b"N", b"U", n, n, lu, n, x, n)
        np.copyto(lu, 0, where=zeros_before > zeros_through[:, None])
        np.copyto(x, 0, where=zeros_through[:, None] < zeros_through[-1])
        _call("trtrs", x, b"U", b"N", b"N", n, n, lu, n, x, n)
        np.copyto(x, 0, where=zeros_before[:, None] > 0)
        fraction, exponent = _determinant(lu.diagonal(), pivots)
        with np.errstate(all="ignore"):
            x *= fraction if finite else np.nan
            np.ldexp(x, exponent, out=result[index])


def solve(a: Array, b: Array, x: Array, sign: Array, log: Array, value: Array, _: int = 1) -> None:
    _, n, m = b.shape
    lu, pivots = np.empty((n, n), a.dtype, "F"), _integers(np.zeros(n))
    right = np.empty((n, m), a.dtype, "F")
    for index, matrix in enumerate(a):
        regular, fraction, exponent = _factor(matrix, lu, pivots)
        own, right[...] = slice(index, index + 1), b[index]
        with np.errstate(over="ignore", under="ignore"):
            sign[own], value[own] = np.sign(fraction), np.ldexp(fraction, exponent)
        log[own] = _logarithm(fraction, exponent)
        if m:
            _call("getrs", matrix, b"N", n, m, lu, n, pivots, right, n)
        x[index] = right if regular else np.nan


def cholesky(a: Array, lower: Array, _: int = 1) -> None:
    n = a.shape[-1]
    kept = np.tri(n, dtype=bool)
    for matrix, factor in zip(a, lower, strict=True):
        np.multiply(bits(matrix), kept, out=bits(factor))
        # To Fortran, our lower triangle is an upper one.
        if not (_call("potrf", factor, b"U", n, factor, n) & _is_finite(factor)):
            _set_identity(factor)  # The library stopped early, and so allocated less.
            _call("potrf", factor, b"U", n, factor, n)
            factor[...] = np.nan


def solve_triangular(a: Array, b: Array, x: Array, lower: bool, _: int = 1) -> None:
    _, n, m = b.shape
    kept, side = (np.tri(n, dtype=bool), b"U") if lower else (~np.tri(n, k=-1, dtype=bool), b"L")
    triangle, right = np.empty((n, n), a.dtype), np.empty((n, m), a.dtype, "F")
    for index, matrix in enumerate(a):
        np.multiply(bits(matrix), kept, out=bits(triangle))
        right[...] = b[index]
        if not (regular := _is_finite(triangle) & _is_regular(triangle)):
            _set_identity(triangle)
        _call("trtrs", matrix, side, b"T", b"N", n, m, triangle, n, right, n)
        x[index] = right if regular else np.nan
