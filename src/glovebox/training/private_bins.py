"""How a column is cut up, from public facts and from released counts.

A column has fine **cells**, which are counted once. A model knows only **bins**, which are groups
of cells. Synthetic rows and private trees both start from them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT32, Array
from glovebox.frame.domains import NO_LEVEL
from glovebox.ops.masks import masked
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.training.measurements import KeyedSum, PrivateCall

# A count is told from noise if it is above so many standard deviations.
SIGNIFICANT = 3
_EQUAL_CELLS, _HALVINGS, _NEW_CELLS = 32, 16, 128
# So many cells, around one in the middle, make its neighbourhood.
_NEARBY = 5
# Rounding must not carry the sum of the shares past 1.
USABLE = 1 - 1e-9


class Tally(NamedTuple):
    """How many rows have each of the `keys` in [0, size), for `share` of the call's budget."""

    keys: Secret
    size: int
    share: float


class CellCounts(NamedTuple):
    """Noisy numbers of rows, and the standard deviation of the noise in each."""

    values: Array
    deviation: float


@dataclass(frozen=True)
class CellGrid:
    """Cell i holds the numbers from `edges[i]` up to `edges[i + 1]`, which is left out.

    Values are multiples of `step`, unless that is 0. A cell may hold a single number.
    """

    edges: Array
    step: float

    @classmethod
    def over(cls, low: float, high: float, step: float) -> "CellGrid":
        """Equal cells, and ever smaller ones towards zero or the bound that is nearest to it.

        Skewed numbers are dense there. That point and the two bounds, where numbers often pile up,
        each have a cell of their own.
        """
        anchor = min(max(0.0, low), high)
        shares = np.linspace(0, 1, _EQUAL_CELLS + 1)[1:-1]
        near = (high / 2 - low / 2) / _EQUAL_CELLS / 2.0 ** np.arange(_HALVINGS)
        inner = np.concatenate([low * (1 - shares) + high * shares, anchor - near, anchor + near])
        points = np.array([low, anchor, high], np.float64)
        edges = [inner[(low < inner) & (inner < high)], points, _after(points)]
        return cls(np.unique(np.concatenate(edges)), 0).in_steps(step)

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def _is_point(self) -> Array:
        return np.asarray(self.edges[1:] <= _after(self.edges[:-1]))

    def in_steps(self, step: float) -> "CellGrid":
        """For multiples of `step`. A cell that holds none is left out."""
        if not step:
            return self
        edges = np.ceil(self.edges / step) * step
        edges += step * (edges < self.edges)  # The quotient may have rounded down.
        return CellGrid(np.unique(edges), step)

    def refined(self, found: CellCounts) -> "CellGrid":
        """Full cells are divided. Those before and after them all are joined, in growing runs."""
        counts, deviation = found
        full = np.flatnonzero(counts > SIGNIFICANT * deviation)
        if not len(full):
            return self
        target = max(1.5 * deviation, counts[full].sum() / _NEW_CELLS)
        runs = 2 ** np.arange(len(self).bit_length())
        tails = np.concatenate([full[0] - runs, full[-1] + 1 + runs, [0, len(self) - 1, len(self)]])
        parts = [self.edges.take(tails, mode="clip")]
        for cell in range(full[0], full[-1] + 1):
            pieces = 1 if self._is_point[cell] else max(1, math.ceil(counts[cell] / target))
            parts.append(np.linspace(self.edges[cell], self.edges[cell + 1], pieces + 1))
        return replace(self, edges=np.unique(np.concatenate(parts))).in_steps(self.step)

    def draw_values(self, cells: Array, random: np.random.Generator) -> Array:
        """A uniformly random number in each of these cells."""
        starts, stops = self.edges[cells], self.edges[cells + 1]
        offsets = random.random(len(cells)) * (stops - starts) * ~self._is_point[cells]
        if self.step:
            offsets = np.floor(offsets / self.step) * self.step
        return np.asarray(np.where(starts + offsets < stops, starts + offsets, starts))


@dataclass(frozen=True)
class CellBins:
    """Each cell's bin, and its weight within that bin. No bin has a weight of 0."""

    of_cell: Array
    weights: Array

    def __len__(self) -> int:
        return int(self.of_cell.max()) + 1

    @property
    def shares(self) -> Array:
        return np.asarray(np.bincount(self.of_cell, self.weights) / self.weights.sum())

    def with_gaps(self, count: float) -> "CellBins":
        """With a last cell for gaps. If `count` is 0, any gaps are taken for the commonest bin."""
        bin = len(self) if count else self.shares.argmax()
        return CellBins(np.append(self.of_cell, bin), np.append(self.weights, count))


def count_rows(
    call: PrivateCall, mask: Secret | None, tallies: Sequence[Tally]
) -> list[CellCounts]:
    """In one pass. A row adds a weight to each tally, and their squares add up to 1."""
    share = sum(tally.share for tally in tallies)
    weights = [math.sqrt(tally.share / share) for tally in tallies]
    sums = [
        KeyedSum(broadcast_to(np.float64(weight), keys.shape), masked(keys, mask), size)
        for weight, (keys, size, _) in zip(weights, tallies, strict=True)
    ]
    found = zip(call.measure(sums, share * USABLE), weights, strict=True)
    return [CellCounts(noisy.values / weight, noisy.deviation / weight) for noisy, weight in found]


def divided(share: float, sizes: Sequence[int]) -> list[float]:
    """Among tables with so many cells, in the way that adds the least L1 error to them all."""
    claims = [size ** (2 / 3) for size in sizes]
    total = sum(claims)
    return [share * claim / total for claim in claims]


def places(values: Secret, starts: Array) -> Secret:
    """The last of the `starts` that each value has reached, or NO_LEVEL for a gap."""
    reached = values[:, None] >= np.append(-np.inf, starts[1:]).astype(values.dtype)
    return reached.astype(INT32).sum(axis=1).astype(INT32) - 1


def with_gaps_last(codes: Secret, last: int) -> Secret:
    return where(codes == NO_LEVEL, constant(last, INT32), codes)


def number_bins(grid: CellGrid, counts: CellCounts, most: int, smallest: float) -> CellBins:
    """About `most` runs of cells with equal counts, or fewer, of about `smallest` rows each.

    A spike has a bin of its own.
    """
    weights = _denoised(counts, np.diff(grid.edges))
    target = max(smallest, weights.sum() / most)
    for _ in range(most):  # A spike takes one bin whatever its count, and leaves more for the rest.
        rest = weights[weights <= target]
        target = max(smallest, rest.sum() / max(1, most - len(weights) + len(rest)))
    remaining = np.cumsum(weights[::-1])[::-1]
    of_cell, bin, held = np.zeros(len(weights), np.int64), 0, 0.0
    for cell, weight in enumerate(weights):
        if held + weight / 2 > target and min(held, remaining[cell]) > smallest / 2:
            bin, held = bin + 1, 0.0
        of_cell[cell], held = bin, held + weight
    return CellBins(of_cell, weights)


def category_bins(counts: CellCounts, most: int, smallest: float) -> CellBins:
    """Names with over `smallest` rows have a bin each, up to `most`, and the others share one."""
    values, deviation = counts
    common = min(max(1, int(np.sum(values > smallest))), most - 1)
    ranks = np.argsort(np.argsort(-values))
    weights, rare = values.copy(), ranks >= common
    if rare.any():
        weights[rare] = _shrunk(values[rare], values[rare].mean(), deviation)
    return CellBins(np.minimum(ranks, common), _positive(weights, deviation))


def _after(numbers: Array) -> Array:
    """The next ones up. The enclave would take a denormal for 0."""
    return np.asarray(np.maximum(np.nextafter(numbers, np.inf), numbers + np.finfo(float).tiny))


def _denoised(found: CellCounts, widths: Array) -> Array:
    """Weights for the cells of a number. Noise alone must not put values far out in its range."""
    counts, deviation = found
    capped = np.minimum(counts, SIGNIFICANT * deviation)  # A spike says nothing of its neighbours.
    pooled = _neighbourhoods(capped, "constant").sum(axis=1) / math.sqrt(_NEARBY)
    is_real = np.maximum(counts, pooled) > SIGNIFICANT * deviation
    # A cell for one number has next to no width.
    widths = np.maximum(widths / widths.max(), np.finfo(np.float32).tiny)
    smooth = np.median(_neighbourhoods(counts / widths, "edge"), axis=1) * widths
    weights = _positive(_shrunk(counts, smooth, deviation), deviation)
    return np.asarray(weights * (is_real if is_real.any() else widths))


def _neighbourhoods(values: Array, beyond: Literal["constant", "edge"]) -> Array:
    padded = np.pad(values, _NEARBY // 2, beyond)
    return np.lib.stride_tricks.sliding_window_view(padded, _NEARBY)


def _shrunk(counts: Array, expected: Array, deviation: float) -> Array:
    """`expected` where noise explains the difference, and nearly `counts` where it cannot."""
    excess, explained = counts - expected, 2 * deviation**2
    return np.asarray(counts - excess * explained / np.maximum(excess**2, explained))


def _positive(counts: Array, deviation: float) -> Array:
    return np.asarray(np.maximum(counts, deviation / 100))
