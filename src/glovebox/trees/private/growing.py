"""Trees in plain arrays, grown on the host from released sums.

A tree starts with a **stem**: some levels that were fixed before its measurement. Below each end
of the stem, it splits on one column, whose histogram was measured there.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from glovebox.core.types import Array
from glovebox.trees.bins import GAP
from glovebox.trees.settings import Settings

_WORD_BITS = 32


class PlainSplit(NamedTuple):
    column: int
    right: Array  # bool [the most bins of any column]


class Stem(NamedTuple):
    """The top `depth` levels of a tree. `splits` is by node, in heap order."""

    depth: int
    splits: Mapping[int, PlainSplit]

    @property
    def columns(self) -> set[int]:
        return {split.column for split in self.splits.values()}

    @property
    def ends(self) -> list[int]:
        """The nodes just below it that rows can reach. A node with no split sends them left."""
        nodes = [0]
        for _ in range(self.depth):
            nodes = [2 * n + side for n in nodes for side in ((1, 2) if n in self.splits else (1,))]
        return nodes


NO_STEM = Stem(0, {})


class BinSteps(NamedTuple):
    """What is known of one column at one end of a stem. The arrays are [its bins, outputs]."""

    column: int
    is_ordered: bool
    steps: Array
    hessians: Array

    @property
    def gain(self) -> float:
        """If each bin took its own step."""
        return float(np.sum(self.hessians * self.steps**2))


class PlainTree(NamedTuple):
    """As in a `Forest`, for one round. All outputs have the same splits."""

    columns: Array  # [nodes]
    sets: Array  # [nodes, words]
    leaves: Array  # [outputs, leaves]
    gains: Array  # [outputs, nodes]
    covers: Array  # [outputs, leaves]


class PlainGrower:
    """Grows trees of this `depth`, on columns that have at most so many `bins`."""

    def __init__(self, settings: Settings, depth: int, bins: int) -> None:
        self._settings, self._depth, self._bins = settings, depth, bins

    def tree(self, stem: Stem, ends: Mapping[int, BinSteps], rate: float) -> PlainTree:
        inner, splits = 2**self._depth - 1, dict(stem.splits)
        outputs = next(iter(ends.values())).steps.shape[1]
        residuals, hessians = np.zeros((2, 2 * inner + 1, outputs))
        waiting = [(node, own, np.ones(len(own.steps), bool)) for node, own in ends.items()]
        while waiting:
            node, own, held = waiting.pop()
            least = self._settings.min_child_weight
            if node < inner and (split := self._best_split(own, held, least)):
                splits[node], right = split, split.right[: len(held)]
                waiting += [(2 * node + 1, own, held & ~right), (2 * node + 2, own, held & right)]
                continue
            while node < inner:
                node = 2 * node + 1
            residuals[node], hessians[node] = held @ (own.hessians * own.steps), held @ own.hessians
        for node in reversed(range(inner)):
            for sums in (residuals, hessians):
                sums[node] = sums[2 * node + 1] + sums[2 * node + 2]
        scores = self._scores(residuals, hessians)
        gains = np.maximum(scores[1::2] + scores[2::2] - scores[:inner], 0)
        leaves = rate * self._steps(residuals[inner:], hessians[inner:])
        return PlainTree(*self.packed(splits, self._depth), leaves.T, gains.T, hessians[inner:].T)

    def longer(self, stem: Stem, ends: Mapping[int, BinSteps], least: float) -> Stem:
        """With a level more, whose nodes have hessians of at least `least`. Or else NO_STEM."""
        least, added = max(least, self._settings.min_child_weight), {}
        for node, own in ends.items():
            if split := self._best_split(own, np.ones(len(own.steps), bool), least):
                added[node] = split
        return Stem(stem.depth + 1, {**stem.splits, **added}) if added else NO_STEM

    def packed(self, splits: Mapping[int, PlainSplit], depth: int) -> tuple[Array, Array]:
        """The `columns` and `sets` of a full tree."""
        columns = np.zeros(2**depth - 1, np.int32)
        right = np.zeros((len(columns), self._bins + -self._bins % _WORD_BITS), bool)
        for node, split in splits.items():
            columns[node], right[node, : self._bins] = split
        return columns, np.packbits(right, axis=1, bitorder="little").view("<i4")

    def _best_split(self, own: BinSteps, held: Array, least: float) -> PlainSplit | None:
        """Of the bins that are `held`. None unless it gains more than `gamma`."""
        if held.sum() < 2:
            return None
        choices = self._thresholds(len(held)) if own.is_ordered else self._subsets(own, held)
        right = choices[:, : len(held)]
        sides = np.stack([held & ~right, held & right])
        residuals, hessians = sides @ (own.hessians * own.steps), sides @ own.hessians
        whole = self._scores(residuals.sum(axis=0), hessians.sum(axis=0))
        gains = (self._scores(residuals, hessians).sum(axis=0) - whole).sum(axis=1)
        is_allowed = (sides.any(axis=2) & (hessians.mean(axis=2) >= least)).all(axis=0)
        gains[~is_allowed] = 0
        best = gains.argmax()
        return PlainSplit(own.column, choices[best]) if gains[best] > self._settings.gamma else None

    def _thresholds(self, bins: int) -> Array:
        """bool [choices, bins]: all bins from one up, first without the gaps and then with them."""
        without = np.arange(self._bins) >= np.arange(GAP + 1, bins)[:, None]
        return np.concatenate([without, without | (np.arange(self._bins) == GAP)])

    def _subsets(self, own: BinSteps, held: Array) -> Array:
        """bool [choices, bins]: those with the largest steps, in the output that gains most."""
        output = (own.hessians * own.steps**2)[held].sum(axis=0).argmax()
        steps = np.full(self._bins, -np.inf)
        steps[np.flatnonzero(held)] = own.steps[held, output]
        return np.asarray(steps >= steps[np.flatnonzero(held), None])

    def _steps(self, residuals: Array, hessians: Array) -> Array:
        shrunk = np.sign(residuals) * np.maximum(abs(residuals) - self._settings.reg_alpha, 0)
        return np.asarray(shrunk / np.where(hessians > 0, hessians + self._settings.reg_lambda, 1))

    def _scores(self, residuals: Array, hessians: Array) -> Array:
        steps = self._steps(residuals, hessians)
        return np.asarray(steps**2 * (hessians + self._settings.reg_lambda))
