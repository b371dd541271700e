"""A Markov random field over binned columns: exact marginals, and sampling.

Columns are numbers from 0. A clique is an ascending tuple of columns, and a table over a clique has
one axis for each, in that order.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.types import Array

Clique = tuple[int, ...]


class Bucket(NamedTuple):
    """One step of variable elimination: `column`, and its `parents`, which are eliminated later."""

    column: int
    parents: Clique

    @property
    def clique(self) -> Clique:
        return tuple(sorted((self.column, *self.parents)))


class JunctionTree:
    """Buckets that cover the cliques, in an order of elimination that keeps their tables small."""

    def __init__(self, sizes: Sequence[int], cliques: Iterable[Clique]) -> None:
        self.sizes = sizes
        self.buckets: list[Bucket] = []
        linked = {column: {column} for column in range(len(sizes))}
        for clique in cliques:
            for column in clique:
                linked[column].update(clique)
        while linked:
            column = min(linked, key=lambda own: self.cells(linked[own]))
            parents = linked.pop(column) - {column}
            for parent in parents:
                linked[parent] = (linked[parent] | parents) - {column}
            self.buckets.append(Bucket(column, tuple(sorted(parents))))
        self._steps = {bucket.column: step for step, bucket in enumerate(self.buckets)}

    @property
    def size(self) -> int:
        """The cells of all buckets, to which the time for inference is proportional."""
        return sum(self.cells(bucket.clique) for bucket in self.buckets)

    def cells(self, columns: Iterable[int]) -> int:
        return math.prod(self.sizes[column] for column in columns)

    def home(self, clique: Clique) -> int:
        """The first bucket that eliminates one of these columns. It holds all, if any does."""
        return min(self._steps[column] for column in clique)

    def covers(self, clique: Clique) -> bool:
        return set(clique) <= set(self.buckets[self.home(clique)].clique)


class GraphicalModel:
    """A row's chance is proportional to the exponential of the sum of its `potentials`."""

    def __init__(self, tree: JunctionTree, potentials: Mapping[Clique, Array]) -> None:
        self.tree, self.potentials = tree, potentials
        self._conditionals = _conditionals(tree, potentials)
        self._joints = list(self._conditionals)
        for step, bucket in reversed(list(enumerate(tree.buckets))):
            if bucket.parents:
                parents = _spread(self.marginal(bucket.parents), bucket.parents, bucket.clique)
                self._joints[step] = self._conditionals[step] * parents

    def marginal(self, clique: Clique) -> Array:
        """The chances of the cells of a clique that the tree covers."""
        step = self.tree.home(clique)
        return summed(self._joints[step], self.tree.buckets[step].clique, clique)

    def sample(self, rows: int, random: np.random.Generator) -> Array:
        """The bins of so many rows, as [columns, rows]."""
        bins = np.zeros((len(self.tree.sizes), rows), np.int32)
        for bucket, table in zip(self.tree.buckets[::-1], self._conditionals[::-1], strict=True):
            chances = np.moveaxis(table, bucket.clique.index(bucket.column), -1)
            given = flat_cells(bins, bucket.parents, self.tree.sizes)
            bins[bucket.column] = draw(chances.reshape(-1, chances.shape[-1]), given, random)
        return bins


def summed(table: Array, clique: Clique, kept: Clique) -> Array:
    """A table over `clique`, summed over the columns that are not `kept`."""
    axes = [clique.index(column) for column in kept]
    return np.asarray(np.einsum(table, list(range(len(clique))), axes))


def flat_cells(bins: Array, clique: Clique, sizes: Sequence[int]) -> Array:
    """Each row's place in the flattened table over `clique`."""
    cells = np.zeros(bins.shape[1], np.int64)
    for column in clique:
        cells = cells * sizes[column] + bins[column]
    return cells


def draw(chances: Array, given: Array, random: np.random.Generator) -> Array:
    """For each row, an index that is drawn with the chances in `chances[given[row]]`.

    Rows with the same `given` are sampled systematically, so each index comes up within 1 of its
    expected count. Independent draws would add noise of their own.
    """
    shuffled = random.permutation(len(given))
    order = shuffled[np.argsort(given[shuffled], kind="stable")]
    counts = np.bincount(given, minlength=len(chances))
    expected = np.cumsum(chances, axis=1)
    expected *= counts[:, None] / expected[:, -1:]
    ends = np.minimum(np.floor(expected + random.random((len(chances), 1))), counts[:, None])
    ends[:, -1] = counts
    repeats = np.diff(ends, axis=1, prepend=0).astype(np.int64)
    drawn = np.empty(len(given), np.int32)
    drawn[order] = np.repeat(np.indices(chances.shape)[1], repeats.ravel())
    return drawn


def _conditionals(tree: JunctionTree, potentials: Mapping[Clique, Array]) -> list[Array]:
    """For each bucket, the chances of its column given its parents."""
    terms: list[list[tuple[Clique, Array]]] = [[] for _ in tree.buckets]
    for clique, potential in potentials.items():
        terms[tree.home(clique)].append((clique, potential))
    conditionals = []
    for bucket, own in zip(tree.buckets, terms, strict=True):
        whole = bucket.clique
        logits = np.zeros([tree.sizes[column] for column in whole])
        for clique, term in own:
            logits += _spread(term, clique, whole)
        axis = whole.index(bucket.column)
        largest = logits.max(axis, keepdims=True)
        weights = np.exp(logits - largest)
        totals = weights.sum(axis, keepdims=True)
        conditionals.append(weights / totals)
        if bucket.parents:
            message = (largest + np.log(totals)).squeeze(axis)
            terms[tree.home(bucket.parents)].append((bucket.parents, message))
    return conditionals


def _spread(table: Array, clique: Clique, whole: Clique) -> Array:
    """With an axis of length 1 for each other column of `whole`."""
    lengths = dict(zip(clique, table.shape, strict=True))
    return table.reshape([lengths.get(column, 1) for column in whole])
