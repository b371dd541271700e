"""The passes over a matrix that sharing takes: in the C++ core, or else in NumPy.

All arithmetic on secret floats is in them, as NumPy's does not take constant time.
"""

from typing import Any

import numpy as np

from glovebox.core import native
from glovebox.core.types import Array

# An enclave that has the core does not load their NumPy twins, which say what each one computes.
kernels: Any = native.kernels()
if kernels is None:
    from glovebox.enclave.shares import numpy_passes

    kernels = numpy_passes
# The row of the bounds without which no result becomes NaN.
NOISE = 1


def is_transposed(x: Array) -> bool:
    return x.strides[1] != x.itemsize


def as_stored(x: Array) -> tuple[Array, bool]:
    """`x` or its transpose, whichever has contiguous rows, and whether it is the transpose."""
    return (x.T, True) if is_transposed(x) else (x, False)


def measure(
    x: Array, weights: Array, local: Array, missing: int = 0, other_peak: float | None = None
) -> tuple[Array, Array, float]:
    """Each row's scale, its bounds, and the largest entry: see `numpy_passes.measure`."""
    scales, bounds = np.empty(len(x)), np.empty((5, len(x)))
    peak = kernels.measure(*as_stored(x), weights, local, missing, other_peak, scales, bounds)
    return scales, bounds, peak
