"""A released full tree as one of XGBoost's, which has only the nodes that split."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.types import Array
from glovebox.trees.bins import GAP

# No finite float32 is less, and XGBoost takes no infinite cells.
_LOWEST = float(np.finfo(np.float32).min)
# SHAP values divide by covers. A leaf may have had no rows, or have a noisy cover below zero.
_LEAST_COVER = 1e-6
_NO_CHILD, _NO_PARENT = -1, 2**31 - 1


class ReleasedTree(NamedTuple):
    """One tree's part of each array of a `Forest`."""

    columns: Array
    sets: Array
    leaves: Array
    gains: Array
    covers: Array


class _Test(NamedTuple):
    """Numbers below `threshold` go left, and `categories` right. `swapped` exchanges the sides."""

    swapped: bool
    gaps_left: bool
    threshold: float = 0.0
    categories: list[int] | None = None


def as_xgboost_tree(
    number: int, tree: ReleasedTree, edges: Array, category_bins: Mapping[int, Array]
) -> dict[str, Any]:
    """In XGBoost's JSON format. `category_bins` has the bin of each code, by column."""
    inner = len(tree.columns)
    covers, values = _node_totals(tree)
    goes_right = np.unpackbits(tree.sets.astype("<i4").view(np.uint8), -1, bitorder="little")
    goes_right = goes_right[:, : edges.shape[1] + 2].astype(bool)
    splits: Array = goes_right.sum(1) > 0

    def below_idle(node: int) -> int:
        """Where the rows of a node end up next, as one that does not split sends them all left."""
        while node < inner and not splits[node]:
            node = 2 * node + 1
        return node

    # The nodes in XGBoost's order, in which siblings are neighbours. The loop extends the list.
    nodes, parents = [below_idle(0)], [_NO_PARENT]
    tests: dict[int, _Test] = {}
    lefts: dict[int, int] = {}
    for place, node in enumerate(nodes):
        if node < inner:
            column = int(tree.columns[node])
            if column in category_bins:
                tests[place] = _category_test(goes_right[node], category_bins[column])
            else:
                tests[place] = _number_test(goes_right[node], edges[column])
            children = [below_idle(2 * node + 1), below_idle(2 * node + 2)]
            lefts[place] = len(nodes)
            nodes += reversed(children) if tests[place].swapped else children
            parents += [place, place]

    weights = covers[nodes]
    for place in reversed(lefts):  # Without the covers of the leaves that were cut away.
        weights[place] = weights[lefts[place]] + weights[lefts[place] + 1]
    lists = {place: test.categories for place, test in tests.items() if test.categories}
    sizes = list(map(len, lists.values()))
    places = range(len(nodes))
    return {
        "id": number,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(edges)),
            "num_nodes": str(len(nodes)),
            "size_leaf_vector": "1",
        },
        "parents": parents,
        "left_children": [lefts.get(at, _NO_CHILD) for at in places],
        "right_children": [lefts[at] + 1 if at in lefts else _NO_CHILD for at in places],
        "split_indices": [int(tree.columns[nodes[at]]) if at in tests else 0 for at in places],
        "split_conditions": [
            tests[at].threshold if at in tests else float(values[nodes[at]]) for at in places
        ],
        "split_type": [int(at in lists) for at in places],
        "default_left": [int(at in tests and tests[at].gaps_left) for at in places],
        "loss_changes": [float(tree.gains[nodes[at]]) if at in tests else 0.0 for at in places],
        "sum_hessian": weights.tolist(),
        "base_weights": values[nodes].tolist(),
        "categories": [code for codes in lists.values() for code in codes],
        "categories_nodes": list(lists),
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
    }


def _node_totals(tree: ReleasedTree) -> tuple[Array, Array]:
    """For the inner nodes and then the leaves: the cover, and the mean leaf by cover."""
    covers = [np.fmax(tree.covers.astype(np.float64), _LEAST_COVER)]
    values = [tree.leaves.astype(np.float64)]
    while len(covers[0]) > 1:
        weighted = (covers[0] * values[0]).reshape(-1, 2).sum(1)
        covers.insert(0, covers[0].reshape(-1, 2).sum(1))
        values.insert(0, weighted / covers[0])
    return np.concatenate(covers), np.concatenate(values)


def _number_test(goes_right: Array, edges: Array) -> _Test:
    # The least number of each bin after GAP.
    starts = np.concatenate([[_LOWEST], edges])[goes_right[GAP + 1 :]]
    if len(starts) and starts[0] < np.inf:
        return _Test(False, not goes_right[GAP], max(float(starts[0]), _LOWEST))
    return _all_but_gaps_left(goes_right)


def _category_test(goes_right: Array, bins: Array) -> _Test:
    """XGBoost sends a code that it does not know to the left, so that is made the side for gaps."""
    codes = np.flatnonzero(goes_right[bins] != goes_right[GAP]).tolist()
    if codes:
        return _Test(bool(goes_right[GAP]), True, categories=codes)
    # All rows go one way. XGBoost needs a set that is not empty, so it gets a code that no row has:
    # the one after those of the table's names, and of the spare names for unknown ones.
    return _Test(bool(goes_right[GAP]), True, categories=[2 * len(bins) + 1])


def _all_but_gaps_left(goes_right: Array) -> _Test:
    """No threshold sends every number left, but one sends them all right."""
    return _Test(True, bool(goes_right[GAP]), _LOWEST)
