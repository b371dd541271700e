"""The passes of native/shares/, for an enclave without the C++ core.

Each takes a matrix whose rows are contiguous. With `down`, it sums each column and has a weight for
each row, and otherwise the reverse. What a weight goes with is a term of the product. None raises,
whatever the elements are. Unlike the core's, they do not take constant time.
"""

import math
from collections.abc import Iterator

import numpy as np

from glovebox.core.types import Array
from glovebox.enclave.planner.sharing import TILE

# Rounding adds at most 1/2 to each of TILE elements.
_NORM = math.isqrt(2**31 - 1) - math.sqrt(TILE) / 2 - 1
_BLOCK = 1 << 16
# Together they keep a finite result's error below 0.03 S: see `to_floats`.
_COARSE, _TOLERANCE = 50, 1 / 120
# As a part of the root mean square. The typical size of normal data is 0.53 of that.
_LEVEL = 0.4


def equilibrate(x: Array, down: bool, balance: Array, factors: Array) -> None:
    """Each term's size, and the factor that brings it to 1, or 0 for a term that is 0."""
    balance[...] = _term_sizes(x.T if down else x, np.ones(len(balance)))
    factors[...] = np.where(balance > 0, 1 / balance, 0)


def choose(x: Array, down: bool, balance: Array, count: int, local: Array) -> None:
    """Mark `count` terms of `x * balance` with 1: the largest, and for a quarter the smallest."""
    sizes = np.fmax(_term_sizes(x.T if down else x, balance) * balance, 0)
    order, rest = sizes.argsort(kind="stable"), len(sizes) - count
    # Terms that are 0 lose nothing, so the small ones start after them.
    start, local[...] = np.minimum(np.sum(sizes == 0), rest), 0
    local[order[start : start + count // 4]] = local[order[rest + count // 4 :]] = 1


def take(x: Array, down: bool, local: Array, out: Array) -> None:
    """Copy each marked term to a row of `out`, in order."""
    out[...] = (x if down else x.T)[np.flatnonzero(local)]


def measure(
    x: Array,
    down: bool,
    weights: Array,
    local: Array,
    missing: int,
    other_peak: float | None,
    scales: Array,
    bounds: Array,
) -> float:
    """Set the `local` weights to 0, and scale the rows of `x * weights` so that no sum overflows.

    `other_peak` is what this returned for the other operand, if that came first. See `bound`.
    """
    x, weights[local != 0] = x.T if down else x, 0
    units = (lengths := norms(x, weights)) / _NORM
    if other_peak is not None:
        # A row with a few large entries can have finer steps, as its L1 norm also bounds results.
        units = np.minimum(units, norms(x, weights, 1) / ((2**31 - 1) / other_peak - TILE / 2 - 1))
    scales[...] = 1 / units
    return bound(x, weights, units, lengths, missing, bounds)


def norms(x: Array, weights: Array, order: int = 2, skip_nan: bool = False) -> Array:
    """The L1 or L2 norm of each row of `x * weights`, in float64."""
    sums = np.zeros(len(x))
    for rows in _blocks(x):
        terms = (np.square if order == 2 else np.abs)(x[rows] * weights)
        sums[rows] = (np.fmax(terms, 0) if skip_nan else terms).sum(1)
    return sums ** (1 / order)


def bound(x: Array, weights: Array, units: Array, norms: Array, missing: int, out: Array) -> float:
    """What `to_floats` needs to know of each row of `x * weights`, once rounded to its `units`.

    `norms` are those of the rows. The other operand has `missing` terms that `weights` leaves out.
    Returns a bound on the largest rounded entry. With each entry that is not 0 raised to its
    typical size (see docs/workers.md), `out` gets five rows. All but the first count steps:

    unit:  the step.
    noise: the norm of the rounding errors of the entries below `_COARSE`, over `_TOLERANCE`.
    norm:  a bound on the row's norm, before or after rounding.
    mass:  the row's L1 norm times `level`.
    gap:   the norm of what its entries lack to reach `level`.
    """
    peak, level = 0.0, _LEVEL * math.sqrt(2**31 / len(weights))
    (by_row, by_column), scales, (unit, noise, norm, mass, gap) = _typical_sizes(x), 1 / units, out
    for rows in _blocks(x):
        sizes = np.abs(_in_range(x[rows] * scales[rows, None] * weights))
        floors = np.outer(by_row[rows] * scales[rows], by_column * weights)
        raised = np.where(sizes > 0, np.fmax(floors, sizes), 0)
        errors = (sizes - np.rint(sizes)) * (raised < _COARSE)
        deficits = np.maximum(level * (weights != 0) - raised, 0)
        noise[rows] = np.sqrt(np.square(errors).sum(1)) / _TOLERANCE
        gap[rows] = np.sqrt(np.square(deficits).sum(1) + missing * level**2)
        mass[rows], peak = level * sizes.sum(1), np.maximum(peak, sizes.max())
    unit[...], norm[...] = units, _in_range(norms * scales) + math.sqrt(len(weights)) / 2
    return peak + 0.5


def add_checksums(x: Array, start: int, down: bool, vectors: Array, sums: Array) -> None:
    """Add to `sums` the part of `vectors @ matrix.T`, or `vectors @ matrix` if `down`, from `x`.

    That holds an int32 matrix's rows from `start` on. There are two vectors, and int64 sums wrap.
    """
    rows = slice(start, start + len(x))
    if down:
        sums += np.einsum("ij,vi->vj", x, vectors[:, rows], dtype=np.int64)
    else:
        sums[:, rows] += np.einsum("ij,vj->vi", x, vectors, dtype=np.int64)


def to_integers(x: Array, rows: Array, columns: Array, out: Array) -> None:
    """Scale the rows and the columns, and round. What is not finite then becomes 0."""
    out[...] = np.rint(_in_range(x * rows[:, None] * columns))


def to_floats(x: Array, rows: Array, columns: Array, local: Array, add: bool, out: Array) -> None:
    """Write `x` in its units plus `local` to `out`, or `add` it. What is drowned becomes NaN.

    `rows` and `columns` come from `bound`. Let S be the sum of the magnitudes of a result's terms,
    with raised entries. Those of `_COARSE` steps or more cause an error of at most S / `_COARSE`.
    By Cauchy-Schwarz the others cause at most `noise * _TOLERANCE`, so `noise` must not exceed S.
    For S stands the result itself, or else `terms`: what one operand would give if all the other's
    entries were at the level, less the most that their gaps can take away.
    """
    unit_a, noise_a, norm_a, mass_a, gap_a = rows[:, :, None]
    unit_b, noise_b, norm_b, mass_b, gap_b = columns
    unit, noise = unit_a * unit_b, noise_a * norm_b + noise_b * norm_a
    value, terms = x * unit + local, np.maximum(mass_a - gap_b * norm_a, mass_b - gap_a * norm_b)
    drowned = (noise > terms) & (noise * unit > np.abs(value))
    out[...] = np.where(drowned, np.nan, value) + (out if add else 0)


def _term_sizes(x: Array, weights: Array) -> Array:
    """The norms of the columns, over normalised rows, so that no single row decides them."""
    return norms(x.T, 1 / norms(x, weights), skip_nan=True)


def _typical_sizes(x: Array) -> tuple[Array, Array]:
    """Two vectors, whose outer product holds the typical size of each entry."""
    by_row, by_column = np.zeros((2, len(x))), np.zeros((2, x.shape[1]))
    for rows in _blocks(x):
        logs = np.log2(np.abs(x[rows]))
        counted = np.isfinite(logs)
        terms = np.stack([np.where(counted, logs, 0), counted], dtype=np.float64)
        by_row[:, rows] = terms.sum(2)
        by_column += terms.sum(1)
    row, column, overall = (
        logs / np.maximum(n, 1) for logs, n in (by_row, by_column, by_row.sum(1))
    )
    return np.exp2(row), np.exp2(column - overall)


def _in_range(x: Array) -> Array:
    return np.where(np.abs(x) < 2**30, x, 0)


def _blocks(x: Array) -> Iterator[slice]:
    rows = max(1, _BLOCK // x.shape[1])
    return (slice(start, start + rows) for start in range(0, len(x), rows))
