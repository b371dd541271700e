"""Each column's bins, and rows as packed bin numbers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from glovebox.core.secret import Secret
from glovebox.ops.names import CategorySet
from glovebox.trees.inputs import Examples, Features

# The bin of NaN, of a missing category, and of a name that the fit did not see.
GAP = 0


class CategoryBins(NamedTuple):
    names: CategorySet
    # int32 [names.count]: the bin of each code.
    bins: Secret


@dataclass(frozen=True, eq=False)
class Bins:
    """All that a checkpoint and `to_xgboost` know of the columns."""

    # For each column, with GAP.
    count: int
    # [columns, count - 2], ascending. A number's bin is 1 + how many edges are at most it, so bin
    # b and those above hold x >= edges[b - 2]. A category column's row is unused.
    edges: Secret
    # By the column's place.
    categories: Mapping[int, CategoryBins]

    def apply(self, features: Features) -> Secret:
        """int32 [rows, words], row by row: one byte for each column."""
        raise NotImplementedError


def find_bins(examples: Examples, max_bins: int) -> Bins:
    raise NotImplementedError
