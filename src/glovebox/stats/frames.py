"""Lays out figures and their intervals as a DataFrame."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glovebox.core.types import Array
from glovebox.errors import TableError, UnsupportedError
from glovebox.owner.decoding import decode_times
from glovebox.stats.intervals import Estimate

# For each row of a column: which kind of time it holds, or None for a number.
Kinds = Sequence[str | None]


def import_pandas() -> Any:
    try:
        import pandas
    except ImportError:
        raise UnsupportedError(
            "private statistics come as a DataFrame, which needs pandas: pip install pandas"
        ) from None
    return pandas


def labels_index(labels: Mapping[str, Sequence[Any]]) -> Any:
    """Every combination of the keys' labels, with the last key changing fastest."""
    pandas = import_pandas()
    levels = [pandas.Index(own, name=name) for name, own in labels.items()]
    return levels[0] if len(levels) == 1 else pandas.MultiIndex.from_product(levels)


def bins_index(edges: Array, temporal: str | None) -> Any:
    breaks = edges if temporal is None else _times(edges, temporal)
    return import_pandas().IntervalIndex.from_breaks(breaks, closed="left")


class FrameLayout:
    """Made before anything is spent, so that nothing can fail once the figures are paid for.

    Each of the `names` gives the columns name, name_low and name_high, or in a dry run name_error.
    """

    def __init__(self, index: Any, names: Sequence[str], dry_run: bool) -> None:
        self._pandas, self._index, self._dry_run = import_pandas(), index, dry_run
        ends = "", "_low", "_high", *["_error"] * dry_run
        taken = [*index.names, *(name + end for name in names for end in ends)]
        if twice := [name for name in taken if name is not None and taken.count(name) > 1]:
            raise TableError(
                f"the result would have two columns named {twice[0]!r}, since each figure is "
                "followed by its _low and _high. Rename the column, or name the result in agg"
            )

    def frame(self, figures: Mapping[str, Estimate], kinds: Mapping[str, Kinds] = {}) -> Any:
        columns = {}
        for name, (value, low, high) in figures.items():
            own = kinds.get(name, [None])
            if self._dry_run:
                spans = [kind and "duration" for kind in own]
                columns[f"{name}_error"] = self._cells((high - low) / 2, spans)
            else:
                for end, numbers in {"": value, "_low": low, "_high": high}.items():
                    columns[name + end] = self._cells(numbers, own)
        return self._pandas.DataFrame(columns, index=self._index)

    def _cells(self, numbers: Array, kinds: Kinds) -> Any:
        """One kind stands for all the rows. Several give a column of objects, as in pandas."""
        if len(set(kinds)) == 1:
            return numbers if kinds[0] is None else _times(numbers, kinds[0])
        pairs = zip(numbers[:, None], kinds, strict=True)
        cells = [self._pandas.Index(self._cells(x, [kind]))[0] for x, kind in pairs]
        return np.array(cells, object)


def _times(seconds: Array, kind: str) -> Array:
    """The mean of some dates has a time of day."""
    return decode_times(seconds.astype(float), "datetime" if kind == "date" else kind)
