"""What a fit does with a chunk of rows. Each class is a ChunkStep, whose sums add up."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT64, INT32
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, stack
from glovebox.primitives.trees import TreeHistogram, tree_leaves
from glovebox.rows.records import row_numbers
from glovebox.trees.losses import Loss
from glovebox.trees.store import Chunk

# The int32 words of a round's seed: pairs of a mask and a factor.
SEED_WORDS = 6


class Splits(NamedTuple):
    """The first levels of one tree for each output, laid out as in a Forest."""

    columns: Secret
    sets: Secret


class Trees(NamedTuple):
    """A round's trees, laid out as in a Forest."""

    columns: Secret
    sets: Secret
    leaves: Secret


@dataclass(frozen=True)
class TargetSums:
    """The total weight, and the weighted sums of what the loss wants of each output."""

    loss: Loss

    def __call__(self, chunk: Chunk, shared: None) -> tuple[None, tuple[Secret, Secret]]:
        wanted = self.loss.wanted(chunk.targets)
        return None, (_total(chunk, constant(1.0))[0], _total(chunk, wanted))


@dataclass(frozen=True)
class LossSum:
    """Adds a round's trees to the margins, and gives the weighted sum of the losses then."""

    loss: Loss

    def __call__(self, chunk: Chunk, shared: tuple[Secret, Trees]) -> tuple[Secret, Secret]:
        base, trees = shared
        margins = chunk.margins + tree_leaves(chunk.binned, *trees)
        return margins, _total(chunk, self.loss.values(base, margins, chunk.targets)[:, None])[0]


@dataclass(frozen=True)
class _Histograms:
    """They are float64 [outputs, nodes, columns, bins, 2]: sums of gradients and of hessians."""

    loss: Loss
    # Each column's count of bins.
    bins: tuple[int, ...]
    subsample: float

    def _histograms(
        self, chunk: Chunk, base: Secret, seed: Secret, nodes: list[Secret], count: int
    ) -> Secret:
        """`nodes` has, for each output, each row's node out of `count`, or -1."""
        counts = chunk.targets == chunk.targets
        if self.subsample < 1:
            counts &= _sampled(chunk, seed, self.subsample)
        gradients, hessians = (
            broadcast_to(_weighted(chunk, counts, values), chunk.margins.shape)
            for values in self.loss.derivatives(base, chunk.margins, chunk.targets)
        )
        histogram = TreeHistogram(count, self.bins)
        return stack(
            [
                histogram(chunk.binned, own, stack([gradients[:, k], hessians[:, k]], axis=1))
                for k, own in enumerate(nodes)
            ]
        )


@dataclass(frozen=True)
class RootHistograms(_Histograms):
    """Adds the last round's trees to the margins first, which saves a pass."""

    def __call__(self, chunk: Chunk, shared: tuple[Secret, Trees, Secret]) -> tuple[Secret, Secret]:
        base, last, seed = shared
        chunk = chunk._replace(margins=chunk.margins + tree_leaves(chunk.binned, *last))
        roots = broadcast_to(constant(0, INT32), len(chunk.targets))
        return chunk.margins, self._histograms(chunk, base, seed, [roots] * self.loss.outputs, 1)


@dataclass(frozen=True)
class LeftHistograms(_Histograms):
    """Those of the left children of the deepest splits so far."""

    def __call__(self, chunk: Chunk, shared: tuple[Secret, Splits, Secret]) -> tuple[None, Secret]:
        base, (columns, sets), seed = shared
        children = np.arange(columns.shape[1] + 1)
        parents = constant([np.where(children % 2, -1, children // 2)], INT32)
        nodes = [
            tree_leaves(chunk.binned, columns[k : k + 1], sets[k : k + 1], parents)[:, 0]
            for k in range(self.loss.outputs)
        ]
        return None, self._histograms(chunk, base, seed, nodes, len(children) // 2)


def _weighted(chunk: Chunk, counts: Secret, values: Secret) -> Secret:
    """Values that broadcast to [rows, outputs], times their weights, and 0 unless they count."""
    if chunk.weights is not None:
        values = values * chunk.weights[:, None]
    return where(counts[:, None], values, 0)


def _total(chunk: Chunk, values: Secret) -> Secret:
    return _weighted(chunk, chunk.targets == chunk.targets, values.astype(FLOAT64)).sum(0)


def _sampled(chunk: Chunk, seed: Secret, share: float) -> Secret:
    """A hash of each row's position decides, so the sample is the same however rows are cut."""
    hashes = row_numbers(0, len(chunk.targets)) + chunk.first_row
    for word in range(0, SEED_WORDS, 2):
        hashes = (hashes ^ seed[word]) * (seed[word + 1] | 1)
    return hashes < int(share * 2**32) - 2**31
