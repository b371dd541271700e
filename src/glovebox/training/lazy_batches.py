"""Batches for a loop that the user writes. A batch is only a position until its rows are needed.

No memory is reserved, as the user's code runs between two batches and may start another pass.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.client.team import note_unsharded
from glovebox.core.types import Array
from glovebox.ops.shape import concatenate
from glovebox.rows.feed import Feed, Window
from glovebox.rows.rowwise import RowWise
from glovebox.training.batches import Dataset
from glovebox.training.refill import refill_in_order, refill_in_place

# A capture takes only its first few batches one by one, and never so many in a row.
_MANY_TAKEN = 10


class LazyBatch:
    """So many rows of a window, which stays in the enclave for as long as this object lives.

    They are at `positions` in `data`, unless that is filtered. `holds_memory` says whether the
    window has rows of its own there, beside the Dataset's.
    """

    __slots__ = ("_columns", "data", "feed", "holds_memory", "positions", "size", "start", "window")

    def __init__(
        self, data: Dataset, feed: Feed, window: Window, start: int, positions: Array
    ) -> None:
        self.data, self.feed, self.window = data, feed, window
        self.start, self.positions, self.size = start, positions, len(positions)
        self.holds_memory = feed.streams or data.mask is not None
        self._columns: list[Handle] | None = None

    def columns(self) -> list[Handle]:
        if self._columns is None:
            self._columns = self.window.take(self.start, (self.size,))
        return self._columns

    @property
    def is_taken(self) -> bool:
        return self._columns is not None

    def follows(self, other: "LazyBatch") -> bool:
        return self.window is other.window and self.start == other.start + other.size


def stack_batches(runtime: Runtime, batches: Sequence[LazyBatch]) -> list[Handle]:
    """Each column of batches of one size, as [batches, size, ...]. Neighbours are taken at once."""
    cuts = [at for at in range(1, len(batches)) if not batches[at].follows(batches[at - 1])]
    parts = []
    for low, high in itertools.pairwise([0, *cuts, len(batches)]):
        first = batches[low]
        parts.append(first.window.take(first.start, (high - low, first.size)))
    if len(parts) == 1:
        return parts[0]
    columns = zip(*parts, strict=True)
    return runtime.handles([concatenate(list(map(runtime.stored, own))) for own in columns])


class LazyEpochs:
    """Any number of passes over a Dataset, which may overlap. A filtered one is refilled."""

    def __init__(self, data: Dataset, size: int, drop_last: bool) -> None:
        self.data, self._size, self._drop_last = data, size, drop_last
        self.steps = data.rows // size if drop_last else -(-data.rows // size)
        self._taken = 0

    def windows(self, random: np.random.RandomState | None) -> Iterator[Iterator[LazyBatch]]:
        """The batches of each window of one pass. `random` shuffles them."""
        data = self.data
        if random is None:
            feed = self._in_place
            order = feed.in_order(self._size)
        elif data.mask is None:
            feed = data.feed
            order = feed.shuffled(self._size, random)
        else:
            shuffled = random.permutation(data.rows)
            rows = refill_in_order(data.runtime, data.secrets, data.mask, shuffled)
            feed = Feed(data.runtime, RowWise(rows))
            order = feed.in_order(self._size)
        return (self._batches(feed, positions) for positions in order)

    @functools.cached_property
    def _in_place(self) -> Feed:
        data = self.data
        if data.mask is None:
            return data.feed
        return Feed(data.runtime, RowWise(refill_in_place(data.runtime, data.secrets, data.mask)))

    def _batches(self, feed: Feed, positions: Array) -> Iterator[LazyBatch]:
        window, size = feed.open(positions), self._size
        rest = len(positions) % size if self._drop_last else 0
        for start in range(0, len(positions) - rest, size):
            batch = LazyBatch(self.data, feed, window, start, positions[start : start + size])
            yield batch
            self._taken = self._taken + 1 if batch.is_taken else 0
            if self._taken == _MANY_TAKEN:
                note_unsharded(self.data.runtime, "PyTorch code outside gb.torch.capture")
