"""The kernels of `native/kernels.h` for large matrices, through the LAPACK that NumPy has loaded.

np.linalg will not do: it factors once for each result, widens float32, and raises on a singular
matrix. Calling the library directly also avoids a second BLAS with a thread pool of its own.
"""

import ctypes
import functools
import math
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg

from glovebox.core.types import Array

# How builds of NumPy spell a routine's name, and the width of its integers.
_SPELLINGS = (
    ("scipy_{}_64_", np.int64),
    ("{}_64_", np.int64),
    ("{}$NEWLAPACK$ILP64", np.int64),
    ("scipy_{}_", np.int32),
    ("{}_", np.int32),
)
_ROUTINES = ("getrf", "getri", "getrs", "potrf", "trtrs")
_WORK_COLUMNS = 64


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


def _factor(a: Array) -> tuple[tuple[Array, Array] | None, float, int]:
    """LU and its pivots, or None if it failed; then the determinant as fraction * 2**exponent."""
    n, lu, pivots = len(a), np.array(a, order="F"), _integers(np.zeros(len(a)))
    if not np.isfinite(lu).all():
        return None, math.nan, 0
    if not _call("getrf", lu, n, n, lu, n, pivots):
        return None, 0.0, 0
    if not np.isfinite(lu.diagonal()).all():
        return None, math.nan, 0
    fraction, exponent = 1.0, 0
    for row, (pivot, swap) in enumerate(zip(lu.diagonal().tolist(), pivots.tolist(), strict=True)):
        own, power = math.frexp(pivot if swap == row + 1 else -pivot)
        fraction, carry = math.frexp(fraction * own)
        exponent += power + carry
    return (lu, pivots), fraction, exponent


def _logarithm(fraction: float, exponent: int) -> float:
    return math.log(abs(fraction)) + exponent * math.log(2) if fraction else -math.inf


# An empty `sign`, `log` or `value` is not wanted, and assigning to a slice of it does nothing.


def invert(a: Array, inverse: Array, log: Array) -> None:
    n = a.shape[-1]
    work = np.empty(n * _WORK_COLUMNS, a.dtype)
    for index, matrix in enumerate(a):
        factors, fraction, exponent = _factor(matrix)
        log[index : index + 1] = _logarithm(fraction, exponent)
        if factors:
            _call("getri", matrix, n, factors[0], n, factors[1], work, len(work))
        inverse[index] = factors[0] if factors else np.nan


def solve(a: Array, b: Array, x: Array, sign: Array, log: Array, value: Array) -> None:
    _, n, m = b.shape
    for index, matrix in enumerate(a):
        factors, fraction, exponent = _factor(matrix)
        own, right = slice(index, index + 1), np.array(b[index], order="F")
        with np.errstate(over="ignore", under="ignore"):
            sign[own], value[own] = np.sign(fraction), np.ldexp(fraction, exponent)
        log[own] = _logarithm(fraction, exponent)
        if factors and m:
            _call("getrs", matrix, b"N", n, m, factors[0], n, factors[1], right, n)
        x[index] = right if factors else np.nan


def cholesky(a: Array, lower: Array) -> None:
    n = a.shape[-1]
    for matrix, factor in zip(a, lower, strict=True):
        factor[...] = np.tril(matrix)
        # To Fortran, our lower triangle is an upper one.
        if not (_call("potrf", factor, b"U", n, factor, n) and np.isfinite(factor).all()):
            factor[...] = np.nan


def solve_triangular(a: Array, b: Array, x: Array, lower: bool) -> None:
    _, n, m = b.shape
    for index, matrix in enumerate(a):
        triangle, right = (np.tril if lower else np.triu)(matrix), np.array(b[index], order="F")
        solved = np.isfinite(triangle).all() and _call(
            "trtrs", matrix, b"U" if lower else b"L", b"T", b"N", n, m, triangle, n, right, n
        )
        x[index] = right if solved else np.nan
