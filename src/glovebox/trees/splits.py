"""From each node's histograms to its best split. Nodes are [outputs, nodes], and sums float64.

A column's bins are put in an order, and each place in that order is a candidate. Some bins stand
outside the order, and are tried together on either side: the gaps of a column of numbers, and the
rare categories of a column that has many.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT32, INT32
from glovebox.ops import elementwise
from glovebox.ops.elementwise import maximum, minimum, sign, square
from glovebox.ops.index import take
from glovebox.ops.order import argmax, argsort
from glovebox.ops.reduce import cumsum
from glovebox.ops.select import where
from glovebox.ops.shape import pad, stack
from glovebox.primitives.order import Sort
from glovebox.trees.bins import GAP
from glovebox.trees.settings import Settings

# A column with more bins than this has so many ways to split that one would fit noise. So its
# categories need the hessian of so many average rows to be ordered, their order is smoothed by this
# much hessian, and its gains have that much more L2. These are LightGBM's defaults.
_FEW_BINS, _RARE_ROWS, _SMOOTHING, _CATEGORY_L2 = 5, 10, 10.0, 10.0
# A gain below this part of its node's score could come from rounding alone.
_LEAST_GAIN = 1e-7
# A side with less than this part of its node's hessian is what float64 leaves of an empty one.
_LEAST_SIDE = 1e-12
_WORD_BITS = 32


class Sums(NamedTuple):
    """Of the gradients and the hessians of some rows."""

    gradient: Secret
    hessian: Secret

    def only(self, chosen: Secret) -> "Sums":
        return Sums(where(chosen, self.gradient, 0), where(chosen, self.hessian, 0))

    def total(self, axis: int, keepdims: bool = False) -> "Sums":
        return Sums(*(x.sum(axis, keepdims=keepdims) for x in self))

    def plus(self, other: "Sums") -> "Sums":
        return Sums(self.gradient + other.gradient, self.hessian + other.hessian)

    def minus(self, other: "Sums") -> "Sums":
        return Sums(self.gradient - other.gradient, self.hessian - other.hessian)


class BestSplit(NamedTuple):
    """Each node's. One that does not split has the gain 0 and the column 0, and sends all left."""

    gain: Secret
    column: Secret
    # int32 [outputs, nodes, words]: the set of bins that go right.
    set: Secret
    left: Sums
    right: Sums


class _Choice(NamedTuple):
    """The best split among some columns. `histogram` and `goes_right` have an axis of bins."""

    gain: Secret
    column: Secret
    goes_right: Secret
    histogram: Sums


@dataclass(frozen=True)
class _Group:
    """Columns that are searched alike, and the most bins that any of them has."""

    columns: tuple[int, ...]
    bins: int
    categorical: bool
    has_many: bool = False


class SplitSearch:
    """`bins` has each column's count of bins. A set has room for `set_bins`."""

    def __init__(
        self, settings: Settings, bins: Sequence[int], categorical: Sequence[bool], set_bins: int
    ) -> None:
        self._settings = settings
        self.words = math.ceil(set_bins / _WORD_BITS)
        kinds: dict[tuple[bool, bool], list[int]] = {}
        for column, (count, is_category) in enumerate(zip(bins, categorical, strict=True)):
            kinds.setdefault((is_category, is_category and count > _FEW_BINS), []).append(column)
        self._groups = [
            _Group(tuple(columns), max(bins[column] for column in columns), *kind)
            for kind, columns in sorted(kinds.items())
        ]

    def best(self, histograms: Sums, allowed: Secret, row_hessian: Secret) -> BestSplit:
        """From [outputs, nodes, columns, bins], and for each output the columns that it may use.

        `row_hessian` is the hessian of each output's average row.
        """
        rare = _RARE_ROWS * row_hessian[:, None, None, None]
        choices = [self._best_of(group, histograms, allowed, rare) for group in self._groups]
        gain, column, goes_right, histogram = functools.reduce(_better, choices)
        splits = gain > 0
        goes_right &= splits[..., None]
        return BestSplit(
            where(splits, gain, 0),
            where(splits, column, 0).astype(INT32),
            _packed(goes_right),
            histogram.only(~goes_right).total(-1),
            histogram.only(goes_right).total(-1),
        )

    def leaves(self, sums: Sums) -> Secret:
        """Newton's step, times the learning rate. It is 0 for a leaf with no rows."""
        step = sign(sums.gradient) * self._shrunk(sums.gradient)
        step /= sums.hessian + self._settings.reg_lambda
        return where(sums.hessian == 0, 0, -self._settings.learning_rate * step)

    def _best_of(self, group: _Group, histograms: Sums, allowed: Secret, rare: Secret) -> _Choice:
        own = Sums(*(_columns(x, group.columns, 2)[..., : group.bins] for x in histograms))
        gains = self._gains(group, own, rare)
        gains = where(_columns(allowed, group.columns, 1)[:, None, :, None, None], gains, 0)
        flat = gains.reshape(*gains.shape[:2], -1)
        best = argmax(flat, -1, keepdims=True)
        place, loose_right, cut = (
            best // (2 * group.bins),
            best // group.bins % 2,
            best % group.bins,
        )

        is_chosen = place == np.arange(len(group.columns))
        chosen = own.only(is_chosen[..., None]).total(2)
        goes_right = _goes_right(group, chosen, rare[:, 0], cut, loose_right == 1)
        widths = (0, 0), (0, 0), (0, self.words * _WORD_BITS - group.bins)
        return _Choice(
            flat.max(-1),
            where(is_chosen, np.array(group.columns), 0).sum(-1),
            pad(goes_right, widths),
            Sums(*(pad(x, widths) for x in chosen)),
        )

    def _gains(self, group: _Group, histograms: Sums, rare: Secret) -> Secret:
        """[outputs, nodes, columns, 2, bins], with the loose bins on the left and then the right.

        A candidate sends the ordered bins up to its own to the left. One that may not be taken has
        the gain 0.
        """
        settings, is_loose = self._settings, _is_loose(group, histograms, rare)
        loose = histograms.only(is_loose).total(-1, keepdims=True)
        ordered = histograms.only(~is_loose)
        if group.categorical:
            keys = _keys(group, histograms, is_loose)
            both = Sort(3)(stack(ordered, axis=-1), keys)
            ordered = Sums(both[..., 0], both[..., 1])
        before = Sums(*(cumsum(x, -1) for x in ordered))
        in_order = Sums(*(x[..., -1:] for x in before))
        after, node = in_order.minus(before), in_order.plus(loose)

        score = self._score(node, settings.reg_lambda)
        least_gain = maximum(_LEAST_GAIN * score, settings.gamma)
        empty = _LEAST_SIDE * node.hessian
        l2 = settings.reg_lambda + (_CATEGORY_L2 if group.has_many else 0)

        def gains(left: Sums, right: Sums) -> Secret:
            gain = self._score(left, l2) + self._score(right, l2) - score
            # With no ordered bin on the right, it would mirror the first candidate.
            has_rows = (left.hessian > empty) & (after.hessian > empty)
            is_heavy = minimum(left.hessian, right.hessian) >= settings.min_child_weight
            return where(has_rows & is_heavy & (gain > least_gain), gain, 0)

        return stack([gains(before.plus(loose), after), gains(before, after.plus(loose))], axis=3)

    def _score(self, sums: Sums, l2: float) -> Secret:
        """Twice what the best leaf for these rows takes off the loss, to second order."""
        return square(self._shrunk(sums.gradient)) / (sums.hessian + l2)

    def _shrunk(self, gradient: Secret) -> Secret:
        """The gradient's size, less the L1 penalty."""
        size, l1 = elementwise.abs(gradient), self._settings.reg_alpha
        return maximum(size - l1, 0) if l1 else size


def _is_loose(group: _Group, histograms: Sums, rare: Secret) -> Secret:
    """Whether each bin stands outside the order."""
    if not group.categorical:
        return constant(np.arange(group.bins) == GAP)
    return histograms.hessian <= (rare if group.has_many else 0)


def _keys(group: _Group, histograms: Sums, is_loose: Secret) -> Secret:
    """What orders categories. The loose ones come first, as the gaps of numbers do."""
    smoothing = _SMOOTHING if group.has_many else 0.0
    keys = histograms.gradient / (histograms.hessian + smoothing)
    return where(is_loose, -math.inf, keys).astype(FLOAT32)


def _goes_right(
    group: _Group, histogram: Sums, rare: Secret, cut: Secret, loose_right: Secret
) -> Secret:
    """Each bin's side, given the chosen column's histogram and candidate."""
    is_loose = _is_loose(group, histogram, rare)
    ranks = constant(np.arange(group.bins))
    if group.categorical:
        ranks = argsort(argsort(_keys(group, histogram, is_loose)))
    is_after = ranks > cut

    def hessian(bins: Secret) -> Secret:
        return where(bins, histogram.hessian, 0).sum(-1, keepdims=True)

    # If the fit saw no such row here, a later one goes where most rows went.
    is_heavier = hessian(is_after) > hessian(~is_after)
    return where(is_loose, where(hessian(is_loose) > 0, loose_right, is_heavier), is_after)


def _better(first: _Choice, second: _Choice) -> _Choice:
    wins = second.gain > first.gain
    return _Choice(
        where(wins, second.gain, first.gain),
        where(wins, second.column, first.column),
        where(wins[..., None], second.goes_right, first.goes_right),
        second.histogram.only(wins[..., None]).plus(first.histogram.only(~wins[..., None])),
    )


def _columns(x: Secret, columns: tuple[int, ...], axis: int) -> Secret:
    return x if len(columns) == x.shape[axis] else take(x, np.array(columns), axis)


def _packed(bits: Secret) -> Secret:
    values = (np.uint32(1) << np.arange(_WORD_BITS, dtype=np.uint32)).view(INT32)
    words = bits.reshape(*bits.shape[:-1], -1, _WORD_BITS)
    return where(words, values, 0).sum(-1).astype(INT32)
