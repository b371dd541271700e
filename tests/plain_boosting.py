"""Boosting on bin numbers in plain NumPy, one node and one candidate at a time."""

from typing import NamedTuple

import numpy as np

from glovebox.core.secret import constant
from glovebox.trees.boosting import BinCounts, BinnedRows, boost_binned
from glovebox.trees.forest import Forest
from glovebox.trees.settings import Settings

SIZES, CATEGORICAL = (40, 12, 4, 3, 8, 6), (1, 2, 4)


class Rows(NamedTuple):
    """`bins` is uint8 [rows, columns], where 0 is a gap."""

    bins: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None = None


def made_up(classes, rows=1500, seed=0, weighted=False):
    random = np.random.default_rng(seed)
    bins = np.stack([random.integers(0, size, rows) for size in SIZES], 1).astype(np.uint8)
    bins[:, 1] = np.minimum(random.geometric(0.4, rows), 11)  # Its last categories are rare.
    effects = [np.random.default_rng(size).normal(size=size) for size in SIZES]
    effects[0] = np.r_[1, np.linspace(-1, 1, 39)]
    score = sum(effect[own] for effect, own in zip(effects, bins.T, strict=True))
    score += (bins[:, 0] > 20) * effects[4][bins[:, 4]] + random.normal(size=rows)
    if classes:
        score = np.searchsorted(np.quantile(score, np.linspace(0, 0.8, classes + 1)[1:-1]), score)
    weights = random.uniform(0.2, 2, rows).astype(np.float32) if weighted else None
    return Rows(bins, score.astype(np.float32), weights)


def packed(bins):
    return np.pad(bins.astype(np.uint8), ((0, 0), (0, -bins.shape[1] % 4))).view(np.int32)


def fit(box, rows, classes, sizes, categorical=(), evaluation=None, progress=None, **settings):
    """The enclave's Forest as arrays, and its losses."""
    runtime = box._runtime
    given = [
        BinnedRows(
            constant(packed(own.bins)),
            constant(own.targets, np.float32),
            None if own.weights is None else constant(own.weights, np.float32),
        )
        for own in (rows, evaluation)
        if own is not None
    ]
    counts = BinCounts(sizes, [at in categorical for at in range(len(sizes))], max(sizes))
    report = progress or (lambda done: None)
    forest, losses = boost_binned(runtime, Settings(**settings), classes, counts, given, report)
    return Forest(*runtime.values(forest)), None if losses is None else box.decrypt(losses)


def leaves_of(forest, bins):
    """[rows, trees]: the leaf that each row reaches."""
    trees, inner = forest.columns.shape
    tree, row = np.arange(trees), np.arange(len(bins))[:, None]
    node = np.zeros((len(bins), trees), int)
    for _ in range(inner.bit_length()):
        bin = bins[row, forest.columns[tree, node]].astype(int)
        node = 2 * node + 1 + (forest.sets[tree, node, bin // 32] >> bin % 32 & 1)
    return node - inner


def margins_of(forest, bins):
    values = forest.leaves[np.arange(len(forest.leaves)), leaves_of(forest, bins)]
    return forest.base + values.reshape(len(bins), -1, len(forest.base)).sum(1, np.float64)


def chances_of(margins):
    if margins.shape[1] == 1:
        margins = np.hstack([np.zeros_like(margins), margins])
    weights = np.exp(margins - margins.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def reference(rows, classes, sizes, categorical=(), **settings):
    """The rows' margins, and each tree's gains in heap order and its leaves' covers."""
    settings = Settings(**settings)
    weights = np.ones(len(rows.bins)) if rows.weights is None else rows.weights
    wanted = rows.targets[:, None]
    if classes and classes > 2:
        wanted = (wanted == np.arange(classes)).astype(float)
    mean = np.average(wanted, 0, weights)
    base = mean if not classes else np.log(mean / (1 - mean)) if classes == 2 else np.log(mean)
    margins, gains, covers = np.tile(base, (len(weights), 1)), [], []
    for _ in range(settings.n_estimators):
        g, h = (x * weights[:, None] for x in _derivatives(margins, wanted, classes))
        for k in range(len(base)):
            tree = _Tree(settings, rows.bins, sizes, categorical, g[:, k], h[:, k], weights.sum())
            margins[:, k] += tree.values
            gains.append(tree.gains)
            covers.append(tree.covers)
    return margins, np.array(gains), np.array(covers)


def _derivatives(margins, wanted, classes):
    if not classes:
        return margins - wanted, np.ones_like(margins)
    p = chances_of(margins)[:, -margins.shape[1] :]
    return p - wanted, p * (1 - p) * (1 if classes == 2 else classes / (classes - 1))


class _Tree:
    def __init__(self, settings, bins, sizes, categorical, g, h, weight):
        self.settings, self.bins, self.sizes, self.categorical = settings, bins, sizes, categorical
        self.g, self.h, self.rare = g, h, 10 * h.sum() / weight
        nodes, self.gains = [np.arange(len(g))], []
        for _ in range(settings.max_depth):
            nodes = [child for rows in nodes for child in self.split(rows)]
        self.values, self.covers = np.zeros(len(g)), [h[rows].sum() for rows in nodes]
        for rows in filter(len, nodes):
            step = self.shrunk(g[rows].sum()) / (h[rows].sum() + settings.reg_lambda)
            self.values[rows] = -settings.learning_rate * step

    def shrunk(self, g):
        return np.sign(g) * max(abs(g) - self.settings.reg_alpha, 0)

    def score(self, g, h, more=0):
        return self.shrunk(g.sum()) ** 2 / (h.sum() + self.settings.reg_lambda + more)

    def split(self, rows):
        best, goes_right = self.settings.gamma, np.zeros(len(rows), bool)
        for column, size in enumerate(self.sizes):
            own = self.bins[rows, column]
            g, h = (np.bincount(own, x[rows], size) for x in (self.g, self.h))
            many = column in self.categorical and size > 5
            for right in self.candidates(column, g, h, many):
                lighter = min(h[right].sum(), h[~right].sum())
                if lighter > 0 and lighter >= self.settings.min_child_weight:
                    sides = [self.score(g[side], h[side], 10 * many) for side in (right, ~right)]
                    if (gain := sum(sides) - self.score(g, h)) > best + 1e-9:
                        best, goes_right = gain, right[own]
        self.gains.append(best if goes_right.any() else 0)
        return rows[~goes_right], rows[goes_right]

    def candidates(self, column, g, h, many):
        every = np.arange(len(g))
        order = every[1:]
        if column in self.categorical:
            order = every[h > (self.rare if many else 0)]
            order = order[np.argsort(g[order] / (h[order] + 10 * many), kind="stable")]
        loose = ~np.isin(every, order)
        for cut in range(len(order)):
            yield (right := np.isin(every, order[cut:]))
            yield right | loose
