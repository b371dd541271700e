"""The passes over a matrix that sharing takes: in the C++ core, or else in NumPy."""

from typing import Any

import numpy as np

from glovebox.core import native
from glovebox.core.types import Array

# An enclave that has the core does not load their NumPy twins, which say what each one computes.
kernels: Any = native.kernels()
if kernels is None:
    from glovebox.enclave.shares import numpy_passes

    kernels = numpy_passes
# The row of `bounds` without which no result becomes NaN.
NOISE = 1


def is_transposed(x: Array) -> bool:
    return x.strides[1] != x.itemsize


def as_stored(x: Array) -> tuple[Array, bool]:
    """`x` or its transpose, whichever has contiguous rows, and whether it is the transpose."""
    return (x.T, True) if is_transposed(x) else (x, False)


def norms(x: Array, weights: Array, order: int = 2, skip_nan: bool = False) -> Array:
    """The L1 or L2 norm of each row of `x * weights`."""
    kernels.add_powers(*as_stored(x), order == 2, skip_nan, weights, sums := np.zeros(len(x)))
    return sums ** (1 / order)


def bounds(x: Array, weights: Array, units: Array, norms: Array, lost: int) -> tuple[Array, float]:
    """What decides which results are NaN, and the largest entry: see `numpy_passes.bound`."""
    found = np.empty((5, len(x)))
    return found, kernels.bound(*as_stored(x), weights, units, norms, lost, found)
