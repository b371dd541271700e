"""The rounds of a private fit. Each is one measurement, and gives one tree for each output.

Nothing about a row is kept between measurements, so each computes the row's bins and margins anew.
"""

import math
from collections.abc import Sequence

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT32, FLOAT64, INT32, INT64, Array
from glovebox.ops.index import take
from glovebox.primitives.trees import tree_leaves
from glovebox.training.measurements import Noisy, PrivateCall
from glovebox.trees.bins import Bins
from glovebox.trees.forest import Forest
from glovebox.trees.inputs import Features
from glovebox.trees.private.growing import NO_STEM, BinSteps, PlainGrower, PlainTree, Stem
from glovebox.trees.private.objectives import CountedRows, Objective, SquaredObjective
from glovebox.trees.private.schedule import ColumnSchedule
from glovebox.trees.private.smoothing import NoisyHistogram, smoothed_steps
from glovebox.trees.settings import Settings

# Deeper trees would only follow the noise.
MAX_DEPTH = 8
_MAX_STEM = 3
# The least hessian at an end of a stem, in deviations of the noise.
_SMALLEST_END = 10
# A private tree sees few columns, so it goes as far on them as so many ordinary trees would.
_STRIDE = 10
# The trees so far are padded to one of a few lengths, so that most rounds repeat a program.
_LENGTHS, _SHORTEST = 5, 20
# The enclave keeps about so many bytes for each value of a call's programs, until the call ends.
_VALUE_BYTES = 4096


def enclave_bytes(settings: Settings, features: Features, outputs: int) -> int:
    """About what a fit keeps in the enclave beside its rows: its programs, and the trees so far."""
    rounds, bins = settings.n_estimators, settings.max_bins
    # The survey and a regressor's last measurement have programs of their own.
    programs = math.ceil(rounds / _padding(rounds)) + 2
    values = 48 * features.width + programs * (150 + 4 * bins + 16 * len(features.parts))
    nodes = rounds * outputs * 2 ** min(settings.max_depth, MAX_DEPTH)
    # The trees are held twice: as they arrive, and as the kernel reads them.
    return int(_VALUE_BYTES * values + 2 * nodes * 4 * (2 + math.ceil(bins / 32)))


def _padding(rounds: int) -> int:
    return max(_SHORTEST, math.ceil(rounds / _LENGTHS))


class PlainForest:
    """A Forest in plain arrays, with room for all rounds. Trees that are yet to come add 0."""

    def __init__(self, settings: Settings, bins: int, base: Array) -> None:
        self.depth, self.base, self.rounds = min(settings.max_depth, MAX_DEPTH), base, 0
        nodes, first = 2**self.depth - 1, (settings.n_estimators, len(base))
        self._arrays = PlainTree(
            columns=np.zeros((*first, nodes), INT32),
            sets=np.zeros((*first, nodes, math.ceil(bins / 32)), INT32),
            leaves=np.zeros((*first, nodes + 1), FLOAT32),
            gains=np.zeros((*first, nodes), FLOAT32),
            covers=np.zeros((*first, nodes + 1), FLOAT32),
        )

    def add(self, tree: PlainTree) -> None:
        for array, own in zip(self._arrays, tree, strict=True):
            array[self.rounds] = own
        self.rounds += 1

    def as_forest(self, rounds: int | None = None) -> Forest:
        flat = [x[:rounds].reshape(-1, *x.shape[2:]) for x in self._arrays]
        return Forest(*map(constant, [*flat, self.base.astype(FLOAT32)]))

    def margins(self, binned: Secret) -> Secret:
        step = _padding(len(self._arrays.leaves))
        return self.as_forest((self.rounds // step + 1) * step).margins(binned)


class PrivateRounds:
    """Adds trees to `forest`. `sizes` are the bins that each column uses.

    Sums are in units of the `heaviest` weight, and trees in those of the weights as given.
    """

    def __init__(
        self,
        settings: Settings,
        rows: CountedRows,
        objective: Objective,
        forest: PlainForest,
        schedule: ColumnSchedule,
        binned: Secret,
        bins: Bins,
        sizes: Sequence[int],
        heaviest: float,
    ) -> None:
        self._rows, self._objective, self._forest = rows, objective, forest
        self._schedule, self._binned, self._sizes = schedule, binned, sizes
        self._bins, self._is_ordered, self._heaviest = bins.count, ~bins.categorical, heaviest
        self._grower = PlainGrower(settings, forest.depth, bins.count)
        self._rate = objective.damping * (1 - (1 - settings.learning_rate) ** _STRIDE)
        self._stem, self._stem_depth = NO_STEM, min(_MAX_STEM, forest.depth - 1)

    def advance(self, call: PrivateCall, share: float) -> None:
        stem, is_survey = self._stem, self._schedule.is_surveying
        columns = self._schedule.next_columns(stem.columns)
        # The objective's unit moves once it has seen the sums.
        unit = self._objective.unit
        histograms = self._measure(call, share, columns)
        found = [self._steps(*pair, unit) for pair in zip(columns, histograms, strict=True)]
        for column, own in zip(columns, found, strict=True):
            self._schedule.record(column, sum(steps.gain for steps in own))
        best = [max(choices, key=lambda steps: steps.gain) for choices in zip(*found, strict=True)]
        ends = dict(zip(stem.ends, best, strict=True))
        self._forest.add(self._grower.tree(stem, ends, self._rate))

        self._stem = NO_STEM
        if not is_survey and stem.depth < self._stem_depth:
            least = _SMALLEST_END * histograms[0].residual_deviation * self._heaviest
            longer = self._grower.longer(stem, ends, least)
            self._stem = longer if len(longer.columns) < len(self._sizes) else NO_STEM

    def _measure(
        self, call: PrivateCall, share: float, columns: Sequence[int]
    ) -> list[NoisyHistogram]:
        """For each column, by the ends of the stem."""
        objective, weight = self._objective, self._objective.hessian_weight
        terms = objective.terms(self._forest.margins(self._binned))
        keys = self._end_numbers(self._stem) * self._bins + self._bins_in(columns)
        size = 2**self._stem_depth * self._bins
        sums = [
            self._rows.sum(values, keys[:, place], size)
            for place in range(len(columns))
            for values in (terms.residuals, terms.hessians * weight)
        ]
        if terms.extra is not None:
            sums.append(self._rows.sum(terms.extra))
        norm = math.hypot(math.sqrt(len(columns)) * objective.norm, objective.extra_norm)
        found = call.measure(sums, share, norm)
        if isinstance(objective, SquaredObjective):
            objective.record(found.pop())

        def cells(noisy: Noisy, column: int) -> Array:
            by_end = noisy.values.reshape(-1, self._bins, objective.outputs)
            return by_end[: len(self._stem.ends), : self._sizes[column]]

        return [
            NoisyHistogram(cells(r, c), cells(h, c) / weight, r.deviation, h.deviation / weight)
            for c, r, h in zip(columns, found[::2], found[1::2], strict=True)
        ]

    def _end_numbers(self, stem: Stem) -> Secret:
        """int32 [rows, 1]: each row's place among the stem's ends."""
        columns, sets = self._grower.packed(stem.splits, self._stem_depth)
        numbers = np.zeros(2**self._stem_depth, INT32)
        ends = Stem(self._stem_depth, stem.splits).ends
        numbers[np.array(ends) - len(columns)] = range(len(ends))
        return tree_leaves(self._binned, *(constant(x[None]) for x in (columns, sets, numbers)))

    def _bins_in(self, columns: Sequence[int]) -> Secret:
        """int32 [rows, columns]. The columns are constants, and no part of the program."""
        words, bytes = np.divmod(columns, 4)
        held = take(self._binned, constant(words), axis=1).astype(INT64) & constant(
            255 << 8 * bytes
        )
        return (held.astype(FLOAT64) * constant(256.0**-bytes)).astype(INT32)

    def _steps(self, column: int, found: NoisyHistogram, unit: float) -> list[BinSteps]:
        """At each end of the stem."""
        objective, is_ordered = self._objective, bool(self._is_ordered[column])
        steps = smoothed_steps(found, is_ordered, objective.dispersion)
        steps = unit * np.clip(steps, -objective.longest, objective.longest)
        # No bin is left without weight, so that every leaf that a row can reach has a cover.
        hessians = self._heaviest * np.maximum(found.hessians, found.hessian_deviation / 4)
        return [BinSteps(column, is_ordered, *pair) for pair in zip(steps, hessians, strict=True)]
