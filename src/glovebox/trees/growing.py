"""Grows a round's trees, one for each output, with one pass over the rows for each level."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT32, FLOAT64
from glovebox.ops.shape import concatenate, stack
from glovebox.trees.losses import Loss
from glovebox.trees.settings import Settings
from glovebox.trees.splits import SplitSearch, Sums
from glovebox.trees.steps import LeftHistograms, RootHistograms, Splits, Trees
from glovebox.trees.store import Sweeper

# Rows are summed in float32 at first. So a bin that subtraction leaves with less than this part of
# the hessian that was measured for it may be nothing but rounding, and counts as empty.
_RESIDUE = 5e-6
# For each bin of the deepest level, the search keeps at least and at most so many float64 values.
_LEAST_VALUES, _MOST_VALUES = 4, 16
# About what the enclave keeps of a level's programs: for its search, and for each output.
_SEARCH_PROGRAM, _OUTPUT_PROGRAM = 300 << 10, 50 << 10


class FirstPass(NamedTuple):
    """What the first pass finds: the base, and the weight of all the rows."""

    base: Secret
    weight: Secret


class Draw(NamedTuple):
    """A round's random choices, which are public."""

    # int32 [SEED_WORDS], which picks the rows.
    seed: Secret
    # bool [outputs, columns]: those that each tree may split on.
    allowed: Secret


class Grown(NamedTuple):
    """A round's part of a Forest."""

    columns: Secret
    sets: Secret
    leaves: Secret
    gains: Secret
    covers: Secret

    @property
    def trees(self) -> Trees:
        return Trees(self.columns, self.sets, self.leaves)


class _SplitLevel(NamedTuple):
    """Trees that are split down to some level, and what its children's histograms follow from."""

    splits: Splits
    gains: Secret
    # [outputs, nodes, columns, bins].
    histograms: Sums
    # For each of those bins, the hessian in the nearest node above that was summed from rows.
    measured: Secret
    row_hessian: Secret


class Grower:
    def __init__(
        self,
        settings: Settings,
        loss: Loss,
        bins: Sequence[int],
        categorical: Sequence[bool],
        set_bins: int,
    ) -> None:
        self._settings = settings
        self._search = SplitSearch(settings, bins, categorical, set_bins)
        self._roots = RootHistograms(loss, tuple(bins), settings.subsample)
        self._lefts = LeftHistograms(loss, tuple(bins), settings.subsample)
        self.words = self._search.words
        deepest = loss.outputs * 2 ** (settings.max_depth - 1) * len(bins) * max(bins)
        programs = settings.max_depth * (_SEARCH_PROGRAM + loss.outputs * _OUTPUT_PROGRAM)
        # What growing takes in the enclave, beside the rows.
        self.least_bytes: int = _LEAST_VALUES * FLOAT64.itemsize * deepest
        self.most_bytes: int = _MOST_VALUES * FLOAT64.itemsize * deepest + programs
        # A round's columns, sets, leaves, gains and covers.
        self.grown_bytes: int = loss.outputs * 2**settings.max_depth * 4 * (4 + self.words)

    def grow(
        self, rows: Sweeper, call: Callable[..., Any], start: FirstPass, last: Trees, draw: Draw
    ) -> Grown:
        """Add the `last` round's trees to the rows' margins, and grow the next.

        `call(function, *args)` does the work between passes.
        """
        roots = rows.sweep(self._roots, (start.base, last, draw.seed))
        found = call(self._split_roots, roots, draw.allowed, start.weight)
        while isinstance(found, _SplitLevel):
            lefts = rows.sweep(self._lefts, (start.base, found.splits, draw.seed))
            found = call(self._split_children, found, lefts, draw.allowed)
        grown: Grown = found
        return grown

    def _split_roots(self, roots: Secret, allowed: Secret, weight: Secret) -> _SplitLevel | Grown:
        histograms = Sums(roots[..., 0], roots[..., 1])
        row_hessian = histograms.hessian[:, 0, 0].sum(-1) / (weight * self._settings.subsample)
        return self._split(None, histograms, histograms.hessian, row_hessian, allowed)

    def _split_children(
        self, above: _SplitLevel, lefts: Secret, allowed: Secret
    ) -> _SplitLevel | Grown:
        left = Sums(lefts[..., 0], lefts[..., 1])
        right = above.histograms.minus(left)
        has_split = above.gains[:, -lefts.shape[1] :, None, None] > 0
        right = right.only(has_split & (right.hessian > _RESIDUE * above.measured))
        histograms = Sums(*map(_siblings, left, right))
        measured = _siblings(left.hessian, above.measured)
        return self._split(above, histograms, measured, above.row_hessian, allowed)

    def _split(
        self,
        above: _SplitLevel | None,
        histograms: Sums,
        measured: Secret,
        row_hessian: Secret,
        allowed: Secret,
    ) -> _SplitLevel | Grown:
        best = self._search.best(histograms, allowed, row_hessian)
        columns, sets, gains = best.column, best.set, best.gain
        if above is not None:
            columns = concatenate([above.splits.columns, columns], axis=1)
            sets = concatenate([above.splits.sets, sets], axis=1)
            gains = concatenate([above.gains, gains], axis=1)
        if columns.shape[1] + 1 < 2**self._settings.max_depth:
            return _SplitLevel(Splits(columns, sets), gains, histograms, measured, row_hessian)
        sums = Sums(*map(_siblings, best.left, best.right))
        floats = self._search.leaves(sums), gains, sums.hessian
        return Grown(columns, sets, *(x.astype(FLOAT32) for x in floats))


def _siblings(left: Secret, right: Secret) -> Secret:
    """The children of [outputs, nodes, ...], in heap order."""
    return stack([left, right], axis=2).reshape(len(left), -1, *left.shape[2:])
