"""Runs the search for quantiles on plain values, with seeded noise in place of the enclave's."""

import numpy as np

from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT64, TensorType
from glovebox.frame.domains import Range
from glovebox.stats.quantiles import QuantileSearch
from glovebox.stats.spending import run_rounds
from glovebox.training.measurements import Noisy


def simulated_quantiles(values, bounds, qs, deviation, runs, whole=False, rows=None):
    """The estimates, lows and highs, each [runs, qs]. `rows` counts the dropped ones too."""
    random, ordered = np.random.default_rng(0), np.sort(np.clip(values, *bounds))
    cells = placeholder(TensorType((rows or len(values),), FLOAT64))
    column = Range(cells, *map(float, bounds), int(whole), False, None)

    def run():
        search = QuantileSearch(column, None, qs, deviation)
        run_rounds([search], lambda parts: list(map(noisy, parts, search.grids)))
        return np.hstack([search.estimate(q) for q in qs])

    def noisy(part, grid):
        counts = np.diff([0, *np.searchsorted(ordered, grid.edges[1:-1]), len(ordered)])
        noise = deviation / np.sqrt(part.share)
        return Noisy(counts + random.normal(0, noise, len(counts)), noise)

    return np.stack([run() for _ in range(runs)], axis=1)
