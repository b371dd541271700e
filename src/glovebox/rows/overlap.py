"""Which stored rows sliding windows need. A row that is in many of them is read once."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from glovebox.core.types import Array
from glovebox.rows.row_rules import as_array, pick
from glovebox.rows.rowwise import Selection

# For a stretch of some positions: where the rows that they take are, in some value.
Places: TypeAlias = Callable[[slice], Array]


class Overlap(NamedTuple):
    """Neighbouring windows start `step` rows apart. Each takes rows at `offsets` from its first."""

    step: int
    offsets: Array

    @property
    def reach(self) -> int:
        """The rows from a window's lowest to its highest."""
        return int(np.ptp(self.offsets)) + 1


def overlap_of(selection: Selection) -> Overlap | None:
    """None unless the selection is of evenly spaced windows that share rows."""
    if not selection.lookups or not selection.even or len(selection.rows) < 2:
        return None
    first, second = selection.at(np.arange(2)).reshape(2, -1)
    step = abs(int(second[0] - first[0]))
    return Overlap(step, first - first[0]) if 0 < step < selection.span else None


def rows_to_read(
    selection: Selection, overlap: Overlap | None, positions: Array
) -> tuple[Array, Places]:
    """The stored rows in order, and the places in them of each position's window.

    With an `overlap` they are whole stretches, found without a number for each step of a window.
    """
    if overlap is None:
        stored, places = np.unique(selection.at(positions), return_inverse=True)
        return stored, places.reshape(len(positions), -1).__getitem__
    lowest = overlap.offsets.min()
    lows, ranks = np.unique(as_array(pick(selection.first_rows, positions)), return_inverse=True)
    # Each window adds its rows up to where the next one begins.
    added = np.minimum(np.diff(lows, append=lows[-1] + overlap.reach), overlap.reach)
    begins = np.cumsum(added) - added
    stored = np.repeat(lows + lowest - begins, added) + np.arange(added.sum())
    return stored, lambda part: begins[ranks[part], None] + (overlap.offsets - lowest)
