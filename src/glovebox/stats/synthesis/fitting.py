"""Fits a graphical model to noisy marginals, by weighted least squares."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.types import Array
from glovebox.stats.synthesis.graphical_model import Clique, GraphicalModel, JunctionTree

Tables = Mapping[Clique, Array]


class Marginal(NamedTuple):
    """The noisy share of the rows in each cell, and the noise's variance in each."""

    clique: Clique
    shares: Array
    variance: float


def fit(
    tree: JunctionTree, marginals: Sequence[Marginal], start: Tables, steps: int
) -> GraphicalModel:
    """Mirror descent with momentum, from the potentials `start`. `tree` covers all the cliques.

    A cell converges at a rate that is proportional to its share. So the cells that are smaller
    than their noise barely move, and the model does not learn that noise.
    """
    loss = _SquaredError(marginals)
    potentials = {m.clique: start.get(m.clique, np.zeros(m.shares.shape)) for m in marginals}
    best = ahead = GraphicalModel(tree, potentials)
    lowest, gradient = loss(best)
    rate, streak = 1 / sum(1 / marginal.variance for marginal in marginals), 0
    growth = 1.2  # Until a step is too long.
    for _ in range(steps):
        momentum = streak / (streak + 3)
        moved = {clique: ahead.potentials[clique] - rate * gradient[clique] for clique in gradient}
        beyond = {c: moved[c] + momentum * (moved[c] - potentials[c]) for c in moved}
        ahead = GraphicalModel(tree, beyond)
        error, gradient = loss(ahead)
        if error <= lowest:
            best, lowest, potentials = ahead, error, moved
            rate, streak = rate * growth, streak + 1
        else:
            ahead, potentials = best, dict(best.potentials)
            _, gradient = loss(best)
            rate, streak, growth = rate / 2, 0, 1.02
    return best


class _SquaredError:
    """Half the sum of the squared errors, each divided by its variance."""

    def __init__(self, marginals: Sequence[Marginal]) -> None:
        self._weights: dict[Clique, float] = {}
        totals: dict[Clique, Array] = {}
        for clique, shares, variance in marginals:
            self._weights[clique] = self._weights.get(clique, 0) + 1 / variance
            totals[clique] = totals.get(clique, 0) + shares / variance
        self._targets = {clique: totals[clique] / self._weights[clique] for clique in totals}

    def __call__(self, model: GraphicalModel) -> tuple[float, Tables]:
        """The error, and its gradient with respect to each marginal."""
        error, gradient = 0.0, {}
        for clique, target in self._targets.items():
            residual = model.marginal(clique) - target
            gradient[clique] = residual * self._weights[clique]
            error += float(np.vdot(residual, gradient[clique])) / 2
        return error, gradient
