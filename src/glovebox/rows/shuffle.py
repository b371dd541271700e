"""The order of a streamed epoch: windows of rows from all over the file, each shuffled within."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from glovebox.core.types import Array
from glovebox.rows.row_rules import Rows, as_array

# A window draws on at least this many strata of the file, even if it must cut blocks for that.
_STRATA = 32
# About the most stretches of rows in a window, beyond one for each block's worth that it holds.
MAX_STRETCHES = 2 * _STRATA + 3


def window_bounds(rows: int, most: int, batch: int) -> list[int]:
    """Where windows of whole batches start and end. Their sizes are even, so none mixes worse."""
    batches = -(-rows // batch)
    windows = -(-batches // max(1, most // batch))
    return [min(rows, batches * window // windows * batch) for window in range(windows + 1)]


class Shuffle:
    """Orders the positions of `rows`, which are stored in blocks, so that few blocks are read.

    This is stratified sampling. The file is cut into runs of neighbouring pieces, the strata, and
    every window gets one random piece of each. So a window holds each class of a sorted file in
    about its true proportion.
    """

    def __init__(self, rows: Rows, block_rows: int, bounds: list[int]) -> None:
        self._bounds = bounds
        # The positions, sorted by where they are stored. None if they are sorted already.
        self._by_place: Array | None = None
        if not isinstance(rows, range) or rows.step != 1:
            self._by_place = np.argsort(rows := as_array(rows), kind="stable")
            rows = rows[self._by_place]
        blocks = np.arange(rows[0] // block_rows, rows[-1] // block_rows + 1)
        parts = min(block_rows, -(-_STRATA * (len(bounds) - 1) // len(blocks)))
        edges = (block_rows * blocks[:, None] + block_rows * np.arange(parts) // parts).ravel()
        starts = edges - rows.start if isinstance(rows, range) else rows.searchsorted(edges)
        # Piece i is the positions, in stored order, from cut i to cut i + 1.
        self._cuts = np.unique(np.append(starts, len(rows)).clip(0, len(rows)))

    def epoch(self, random: Any = np.random) -> Iterator[Array]:
        """Each window's positions. `random` is a RandomState, or NumPy's global one."""
        pieces, windows = len(self._cuts) - 1, len(self._bounds) - 1
        strata = -(-pieces // windows)
        # Which piece each stratum gives in each round. The strata keep one order in all rounds,
        # so a window that spans two rounds still meets each stratum once.
        grid = random.random((strata, windows)).argsort(1)
        grid += windows * np.arange(strata)[:, None]
        order = random.permutation(grid).T.ravel()
        order = (order[order < pieces] + random.randint(pieces)) % pieces
        starts, sizes = self._cuts[order], np.diff(self._cuts)[order]
        ends = np.cumsum(sizes)
        for low, high in itertools.pairwise(self._bounds):
            turns = np.arange(low, high)
            piece = ends.searchsorted(turns, "right")
            places = turns + (starts + sizes - ends)[piece]
            random.shuffle(places)
            yield places if self._by_place is None else self._by_place[places]
