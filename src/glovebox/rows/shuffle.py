"""The order of a streamed epoch: windows of rows from all over the file, each shuffled within."""

import itertools
from collections.abc import Iterator

import numpy as np

from glovebox.core.types import Array
from glovebox.rows.row_rules import Rows, as_array

# A window draws on at least this many stretches of the file, even if it must cut blocks for that.
_STRETCHES = 32


def window_bounds(rows: int, most: int, batch: int) -> list[int]:
    """Where windows of whole batches start and end. Even sizes keep the last one mixed too."""
    batches = -(-rows // batch)
    windows = -(-batches // max(1, most // batch))
    return [min(rows, batches * window // windows * batch) for window in range(windows + 1)]


class Shuffle:
    """Orders the positions of `rows`, which are stored in blocks, so that few blocks are read.

    The file is cut into as many stretches as a window has pieces, and every window gets one
    random piece of each. So it holds each label of a sorted file in about its true proportion.
    """

    def __init__(self, rows: Rows, block_rows: int, bounds: list[int]) -> None:
        self._bounds = bounds
        # The positions in stored order, unless that is their own.
        self._by_place: Array | None = None
        if not isinstance(rows, range) or rows.step != 1:
            self._by_place = np.argsort(rows := as_array(rows), kind="stable")
            rows = rows[self._by_place]
        blocks = np.arange(rows[0] // block_rows, rows[-1] // block_rows + 1)
        parts = min(block_rows, -(-_STRETCHES * (len(bounds) - 1) // len(blocks)))
        edges = (block_rows * blocks[:, None] + block_rows * np.arange(parts) // parts).ravel()
        starts = edges - rows.start if isinstance(rows, range) else rows.searchsorted(edges)
        # Piece i is the positions, in stored order, from cut i to cut i + 1.
        self._cuts = np.unique(np.append(starts, len(rows)).clip(0, len(rows)))

    def epoch(self) -> Iterator[Array]:
        """Each window's positions. The generator is NumPy's global one, which Keras seeds."""
        pieces, windows = len(self._cuts) - 1, len(self._bounds) - 1
        stretches = -(-pieces // windows)
        # Which piece each stretch gives in each round. In every round they take the same turns,
        # so a window that spans two rounds still meets each stretch once.
        grid = np.random.random((stretches, windows)).argsort(1)
        grid += windows * np.arange(stretches)[:, None]
        order = np.random.permutation(grid).T.ravel()
        order = (order[order < pieces] + np.random.randint(pieces)) % pieces
        starts, sizes = self._cuts[order], np.diff(self._cuts)[order]
        ends = np.cumsum(sizes)
        for low, high in itertools.pairwise(self._bounds):
            turns = np.arange(low, high)
            piece = ends.searchsorted(turns, "right")
            places = turns + (starts + sizes - ends)[piece]
            np.random.shuffle(places)
            yield places if self._by_place is None else self._by_place[places]
