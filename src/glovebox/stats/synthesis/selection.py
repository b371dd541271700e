"""Chooses the marginals to measure, in rounds, in the manner of AIM.

AIM asks the exponential mechanism which marginal the model gets most wrong. The enclave has only
the Gaussian mechanism. So a **survey** first measures every candidate, with much noise, and each
round compares the model with that. The survey's tables also count in the fit.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from glovebox.core.types import Array
from glovebox.stats.synthesis.fitting import Marginal, fit
from glovebox.stats.synthesis.graphical_model import (
    Clique,
    GraphicalModel,
    JunctionTree,
    flat_cells,
    summed,
)

# Measures these cliques in one pass, for this part of the budget that the rounds have.
Measure = Callable[[Sequence[Clique], float], list[Marginal]]

_MARGINALS_PER_COLUMN = 2
_SURVEY_SHARE = 0.24
# A pair with the label gets this much of a chosen marginal's share.
_LABEL_WEIGHT = 0.6
_MAX_ROUNDS = 10
_STEPS, _MAX_LAST_STEPS = 40, 400
# The model may grow by so many cells, which bounds the time for a step of the fit.
_MODEL_CELLS = 200_000
_MAX_TRIPLE_CELLS = 200
# The model's marginals are compared with the survey's through so many of its rows.
_PROBE_ROWS = 50_000
_ERROR_SIZES = np.geomspace(1e-5, 1, 24)


class MarginalSelector:
    """`model` is the best so far. `known` has each column's own marginal, in order.

    `noise` is the deviation of a cell's share, for a marginal that had the rounds' whole budget.
    """

    def __init__(
        self,
        known: Sequence[Marginal],
        label: int | None,
        measure: Measure,
        noise: float,
        random: np.random.Generator,
    ) -> None:
        self._label, self._measure, self._noise, self._random = label, measure, noise, random
        self._sizes = [len(marginal.shares) for marginal in known]
        self._measured = list(known)
        self._survey: list[Marginal] = []
        self.chosen: list[Clique] = []
        potentials = {marginal.clique: np.log(marginal.shares) for marginal in known}
        self.model = GraphicalModel(JunctionTree(self._sizes, []), potentials)

    def run(self) -> None:
        columns = [column for column, size in enumerate(self._sizes) if size > 1]
        pairs: list[Clique] = list(itertools.combinations(columns, 2))
        if len(pairs) > 1:
            self._take_rounds(pairs, _affordable(len(columns), self._noise))
        elif pairs:
            self._add(pairs, 1)
        # A longer fit learns smaller cells, and with them their noise.
        self._refit(min(math.ceil(1 / (40 * self._noise)), _MAX_LAST_STEPS))

    def _take_rounds(self, pairs: Sequence[Clique], wanted: int) -> None:
        self._survey = list(self._surveyed(pairs))
        with_label = [pair for pair in pairs if self._label in pair]
        each = math.ceil(wanted / _MAX_ROUNDS)
        rounds = math.ceil(wanted / each)
        share = (1 - _SURVEY_SHARE) / (rounds * each + _LABEL_WEIGHT * len(with_label))
        if with_label:
            self._add(with_label, share * _LABEL_WEIGHT * len(with_label))
        limit = self.model.tree.size + _MODEL_CELLS
        for left in range(rounds, 0, -1):
            if not (worst := self._worst(each, limit, self._noise / math.sqrt(share))):
                return self._add(list(self.chosen) or pairs, share * each * left)
            self._add(worst, share * each)

    def _surveyed(self, pairs: Sequence[Clique]) -> Iterator[Marginal]:
        """Each pair. Where there are rows enough, it is measured together with the label."""
        noise = self._noise / math.sqrt(_SURVEY_SHARE / len(pairs))
        room = min(_MAX_TRIPLE_CELLS, 1 / (3 * noise))
        label = () if self._label is None else (self._label,)
        triples = [tuple(sorted({*pair, *label})) for pair in pairs]
        cells = self.model.tree.cells
        cliques = [t if cells(t) <= room else pair for pair, t in zip(pairs, triples, strict=True)]
        for pair, found in zip(pairs, self._measure(cliques, _SURVEY_SHARE), strict=True):
            yield found
            if found.clique != pair:
                shares = summed(found.shares, found.clique, pair)
                yield Marginal(pair, shares, found.variance * found.shares.size / shares.size)

    def _worst(self, count: int, limit: int, noise: float) -> list[Clique]:
        """The cliques that gain most from a measurement with this noise, and keep the model small.

        They share no column but the label, since one of two such might mend the other.
        """
        rows, gains = self.model.sample(_PROBE_ROWS, self._random), {}
        for found in self._survey:
            if found.clique not in self.chosen:
                cells = flat_cells(rows, found.clique, self._sizes)
                modelled = np.bincount(cells, minlength=found.shares.size) / _PROBE_ROWS
                gains[found.clique] = expected_gain(modelled, found, noise)
        worst: list[Clique] = []
        for clique in sorted(gains, key=gains.__getitem__, reverse=True):
            if len(worst) == count:
                break
            taken = set(itertools.chain(*worst)) - {self._label}
            cliques = [*self.chosen, *worst, clique]
            if taken.isdisjoint(clique) and JunctionTree(self._sizes, cliques).size <= limit:
                worst.append(clique)
        return worst

    def _add(self, cliques: Sequence[Clique], share: float) -> None:
        self._measured += self._measure(cliques, share)
        self.chosen += [clique for clique in cliques if clique not in self.chosen]
        self._refit(_STEPS)

    def _refit(self, steps: int) -> None:
        tree = JunctionTree(self._sizes, self.chosen)
        covered = [
            found
            for found in self._survey
            if found.clique in self.chosen or (len(found.clique) == 2 and tree.covers(found.clique))
        ]
        self.model = fit(tree, self._measured + covered, self.model.potentials, steps)


def typical_share(columns: int, noise: float) -> float:
    """About what a chosen marginal gets of the rounds' budget."""
    if columns <= 2:
        return 1
    return (1 - _SURVEY_SHARE) / (_affordable(columns, noise) + _LABEL_WEIGHT * (columns - 1))


def _affordable(columns: int, noise: float) -> int:
    """How many marginals to choose. Where noise is high, a few good ones beat many poor ones."""
    affordable = math.ceil(0.37 / math.sqrt(noise))  # Tuned on the Adult table.
    return min(affordable, _MARGINALS_PER_COLUMN * columns, math.comb(columns, 2))


def expected_gain(modelled: Array, found: Marginal, noise: float) -> float:
    """By how much a measurement with this noise would lower the model's L1 error, on average.

    The survey is too noisy to give that error cell by cell. So a cell's error is taken to be
    normal, with a variance proportional to its share. The factor is unknown, and each of
    `_ERROR_SIZES` counts by its likelihood.
    """
    squares = (found.shares.ravel() - modelled) ** 2
    prior = _ERROR_SIZES[:, None] * (modelled + 1 / _PROBE_ROWS)
    variance = prior + found.variance + modelled / _PROBE_ROWS
    log_likelihoods = -(squares / variance + np.log(variance)).sum(axis=1) / 2
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max())
    trust = prior / variance
    before = np.sqrt(trust**2 * squares + prior * (1 - trust))
    after = before * noise / np.hypot(before, noise)
    return float(np.average((before - after).sum(axis=1), weights=likelihoods))
