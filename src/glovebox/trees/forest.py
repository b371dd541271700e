"""Fitted trees, as a few stacked Secrets, and what they give for binned rows."""

from typing import NamedTuple

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import FLOAT32, FLOAT64
from glovebox.ops.elementwise import isnan
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.primitives.index import scatter_add
from glovebox.primitives.trees import tree_leaves


class Forest(NamedTuple):
    """Full trees in heap order: node i has the children 2i + 1 (left) and 2i + 2 (right).

    A tree of depth d has 2**d - 1 inner nodes, and 2**d leaves from left to right. Tree t adds to
    output t % outputs, so a round has one tree for each output. A regressor has one output, and so
    have two classes: the log-odds of the second. More classes have one each.
    """

    # int32 [trees, nodes]: the column that each node tests.
    columns: Secret
    # int32 [trees, nodes, words]: bin b goes right if bit b % 32 of word b // 32 is set. A node
    # that does not split has no bit set. For a column of numbers, the set is all bins from some
    # bin up, with or without the bin for gaps.
    sets: Secret
    # float32 [trees, leaves], with the learning rate applied.
    leaves: Secret
    # float32 [trees, nodes]: what each split gained, and 0 where a node does not split.
    gains: Secret
    # float32 [trees, leaves]: the sum of the hessians of each leaf's rows.
    covers: Secret
    # float32 [outputs]: the margins before the first tree. NaN if a label or weight was faulty.
    base: Secret

    @property
    def outputs(self) -> int:
        return len(self.base)

    @property
    def depth(self) -> int:
        return self.leaves.shape[1].bit_length() - 1

    def margins(self, binned: Secret) -> Secret:
        """float32 [rows, outputs], row by row, from int32 [rows, words]."""
        first, later = self.leaves[: self.outputs], self.leaves[self.outputs :]
        leaves = concatenate([self.base[:, None] + first, later])
        ends = tree_leaves(binned, self.columns, self.sets, leaves)
        # A running sum rounds as XGBoost's margins do.
        margins: Secret = ends.reshape(len(binned), -1, self.outputs).cumsum(1)[:, -1]
        return margins

    def importances(self, columns: int) -> Secret:
        """float32 [columns]: each column's share of all gains, or zeros if no node splits."""
        zeros = constant(np.zeros(columns, FLOAT64))
        totals = scatter_add(
            zeros, self.columns.reshape(-1), self.gains.reshape(-1).astype(FLOAT64)
        )
        total = totals.sum()
        shares = where(total > 0, totals / total, 0)
        return where(isnan(self.base[0]), np.nan, shares).astype(FLOAT32)
