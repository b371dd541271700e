"""Whether a fit gains from a pool. Times are estimates in nanoseconds, from shapes alone."""

from typing import NamedTuple

from glovebox.client.team import Team
from glovebox.core.types import FLOAT32, FLOAT64, INT32, TensorType
from glovebox.primitives.trees import TreeHistogram
from glovebox.rows.sharding.costs import is_forced
from glovebox.trees.settings import Settings
from glovebox.trees.store import Needs

# On one thread: for a unit of a histogram's cost, and for the rest of a pass over a row and output.
_UNIT_TIME, _ROW_TIME = 1, 4
# A pass's exchange, fitted to benchmarks/pool_trees.py on one machine: the round itself, each
# member's message, and each byte of that member's histograms.
_ROUND_TIME, _MESSAGE_TIME, _BYTE_TIME = 15e6, 4e6, 5.5
# Sharding must promise to be this many times as fast, since the estimates are rough.
_LEAST_GAIN = 1.1
# A member keeps rows in this part of its memory. The lead's also holds the driver's values.
KEPT_PART = 2


class FitSize(NamedTuple):
    settings: Settings
    outputs: int
    # Each column's count.
    bins: tuple[int, ...]
    # The bytes that the split search and the forest take.
    beside: int
    # Members keep 1 / this of the rows that they seem to have room for.
    part: int = 1


def pays(team: Team, size: FitSize, needs: Needs, limit: int) -> bool:
    """Whether the training rows should go to the members, each of which has `limit` bytes."""
    if is_forced() or needs.rows * needs.row + needs.margins > limit // KEPT_PART:
        return True
    alone = exchanges = 0.0
    for level in range(size.settings.max_depth):
        histogram = TreeHistogram(max(1, 2**level // 2), size.bins)
        sums = TensorType((histogram.nodes, len(size.bins), max(size.bins), 2), FLOAT64)
        binned = TensorType((needs.rows, -(-len(size.bins) // 4)), INT32)
        nodes, terms = TensorType((needs.rows,), INT32), TensorType((needs.rows, 2), FLOAT32)
        time = histogram.cost(sums, binned, nodes, terms) * _UNIT_TIME + needs.rows * _ROW_TIME
        alone += size.outputs * time / team.threads
        message = _MESSAGE_TIME + size.outputs * sums.nbytes * _BYTE_TIME
        exchanges += _ROUND_TIME + team.size * message
    return _LEAST_GAIN * (alone / team.size + exchanges) < alone
