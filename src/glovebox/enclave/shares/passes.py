"""The four passes over a matrix that sharing takes: in the C++ core, or else in NumPy.

Each takes a matrix whose rows are contiguous. None raises, whatever the elements are.
"""

from collections.abc import Iterator

import numpy as np

from glovebox.core import native
from glovebox.core.types import Array

# So many elements stay in the cache from one pass to the next.
_BLOCK = 1 << 16


def blocks(x: Array, size: int = _BLOCK) -> Iterator[slice]:
    """All the rows, about `size` elements at a time."""
    rows = max(1, size // x.shape[1])
    return (slice(start, start + rows) for start in range(0, len(x), rows))


def add_squares(x: Array, down: bool, skip_nan: bool, weights: Array, sums: Array) -> None:
    """Add the float64 squares of `x * weights` along each row, or `down` each column."""
    if kernels := native.kernels():
        kernels.add_squares(x, down, skip_nan, weights, sums)
        return
    for rows in blocks(x):
        terms = np.square(x[rows] * (weights[rows, None] if down else weights))
        if skip_nan:
            np.fmax(terms, 0, out=terms)
        sums[slice(None) if down else rows] += terms.sum(0 if down else 1)


def add_products(x: Array, down: bool, weights: Array, sums: Array) -> None:
    """Add `x @ weights`, or `weights @ x` if `down`. `x` is int32, and the int64 sums wrap."""
    if kernels := native.kernels():
        kernels.add_products(x, down, weights, sums)
    else:
        sums += np.einsum("ij,i->j" if down else "ij,j->i", x, weights, dtype=np.int64)


def to_integers(x: Array, rows: Array, columns: Array, out: Array) -> None:
    """Scale the rows and the columns, and round. What is not finite then becomes 0."""
    if kernels := native.kernels():
        kernels.to_integers(x, rows, columns, out)
    else:
        scaled = x * rows[:, None] * columns
        out[...] = np.rint(np.where(np.abs(scaled) < 2**30, scaled, 0))


def to_floats(x: Array, rows: Array, columns: Array, add: bool, out: Array) -> None:
    """Scale the rows and the columns, and write the result to `out` or `add` it."""
    if kernels := native.kernels():
        kernels.to_floats(x, rows, columns, add, out)
    else:
        out[...] = x * rows[:, None] * columns + (out if add else 0)
