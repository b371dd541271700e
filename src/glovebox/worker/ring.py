"""Exact matrix products modulo 2^32, through float64 BLAS. `xp` is NumPy or CuPy.

A float64 holds every integer up to 2^53, so a sum of products whose magnitudes add up to no more
than that is exact in any order. The inner size is at most 2^12.
"""

import importlib
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

# The low 11 bits of one operand times all 32 of the other stay within 2^(10 + 31 + 12). Its other
# 21 bits need only the low 21 of the other operand, which stays within 2^(20 + 20 + 12).
_LOW = 11
# A column with an L1 norm up to this can be multiplied by all 32 bits at once.
_SMALL_NORM = 2**22


class Factor(NamedTuple):
    """A right operand, ready for any number of products."""

    whole: Any
    low: Any | None  # None if all columns are within `_SMALL_NORM`, as an enclave's weights are.

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self if x is not None)


def find_device() -> ModuleType:
    """CuPy if it is installed and can multiply on a GPU, and otherwise NumPy."""
    try:
        cupy = importlib.import_module("cupy")
        one = cupy.ones((2, 2), cupy.int32)
        to_host(multiply(cupy, one, prepare(cupy, one)))
    except Exception:  # Its errors for a missing driver, device or library have no common class.
        return np
    return cupy


def prepare(xp: ModuleType, b: Any, maybe_small: bool = False) -> Factor:
    whole = b.astype(xp.float64)
    if maybe_small and xp.abs(whole).sum(0).max() <= _SMALL_NORM:
        return Factor(whole, None)
    return Factor(whole, _signed(b, 32 - _LOW).astype(xp.float64))


def multiply(xp: ModuleType, a: Any, b: Factor) -> Any:
    """The int32 product of an int32 matrix and a prepared one."""

    def exact(left: Any, right: Any) -> Any:
        return (left.astype(xp.float64) @ right).astype(xp.int64).astype(xp.int32)

    if b.low is None:
        return exact(a, b.whole)
    low = _signed(a, _LOW)
    return exact(low, b.whole) + (exact((a - low) >> _LOW, b.low) << _LOW)


def to_host(x: Any) -> Any:
    return x if isinstance(x, np.ndarray) else x.get()


def _signed(x: Any, bits: int) -> Any:
    """The number nearest to zero that has the same low bits."""
    return (x << 32 - bits) >> 32 - bits
