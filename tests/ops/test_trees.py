"""The kernels of boosted trees, on every instruction set and without the C++ core."""

import numpy as np
import plain_trees
import planning
import pytest
from plain_trees import packed

import glovebox as gb
from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT32, FLOAT64, INT32, INT64, TensorType
from glovebox.primitives.numpy_kernels import uncompiled
from glovebox.primitives.trees import TreeHistogram, tree_leaves

KERNELS = {**planning.TARGETS, "numpy": uncompiled}
each_kernel = pytest.mark.parametrize("kernels", KERNELS.values(), ids=KERNELS)
LAYOUTS = np.asarray, np.asfortranarray, lambda x: x[::-1].copy()[::-1]


def histogram(kernels, binned, node, terms, nodes, bins, threads=2):
    out = np.full((nodes, len(bins), max(bins), 2), np.nan)
    kernels.tree_histogram(binned, node, terms, bins, out, threads)
    return out


def random_rows(rows, nodes, bins):
    """Whole terms, whose sums are exact. Some nodes and bins are out of range."""
    random = np.random.default_rng(rows)
    binned = packed(random.integers(0, max(bins) + 2, (rows, -(-len(bins) // 4) * 4)))
    node = random.integers(-1, nodes + 1, rows, np.int32)
    return binned, node, random.integers(-9, 9, (rows, 2)).astype(np.float32)


@each_kernel
@pytest.mark.parametrize(
    ("rows", "nodes", "bins"),
    [
        (0, 17, (3,)),
        (1, 1, (1,)),
        (700, 3, (256, 17, 33, 49, 5, 9)),
        (5000, 32, (20,) * 33),
        (30_000, 40, (40, 2)),
        (140_000, 7, (64,)),
    ],
)
def test_a_histogram_is_exact_in_any_layout(kernels, rows, nodes, bins):
    inputs = random_rows(rows, nodes, bins)
    expected = plain_trees.histogram(*inputs, nodes, bins)
    for layout in LAYOUTS:
        found = histogram(kernels, *map(layout, inputs), nodes, bins)
        np.testing.assert_array_equal(found, expected)


@each_kernel
@pytest.mark.parametrize("nodes", [2, 5, 16, 32])
def test_nodes_that_need_the_most_padding_or_none(kernels, nodes):
    binned, _, terms = random_rows(17_000, nodes, (7,))
    # Every node but the first has one row of the first piece, or the last node has all the rows.
    for node in np.arange(17_000) * (np.arange(17_000) < nodes), np.full(17_000, nodes - 1):
        inputs = binned, node.astype(np.int32), terms, nodes, (7,)
        np.testing.assert_array_equal(histogram(kernels, *inputs), plain_trees.histogram(*inputs))


@each_kernel
def test_a_term_that_is_not_finite_stays_in_its_own_cells(kernels):
    binned, node, terms = random_rows(3000, 4, (64, 30))
    node[:4], terms[:4, 0] = [1, 2, -1, 4], [np.nan, np.inf, np.nan, np.nan]
    binned[:2] = packed([[5, 6, 0, 0], [7, 31, 0, 0]])
    found = histogram(kernels, binned, node, terms, 4, (64, 30))
    assert np.argwhere(~np.isfinite(found)).tolist() == [[1, 0, 5, 0], [1, 1, 6, 0], [2, 0, 7, 0]]


@each_kernel
def test_long_sums_are_accurate_and_the_same_for_any_threads(kernels):
    """Equal terms round the same way each time, which is the worst case."""
    binned, node, terms = random_rows(450_000, 2, (2,))
    binned[:] = node[1000:] = 0
    terms[:, 0], terms[:, 1] = 0.1, np.random.default_rng(0).random(len(terms))
    inputs = binned, node, terms, 2, (2,)
    one, *others = (histogram(kernels, *inputs, threads) for threads in (1, 2, 5))
    np.testing.assert_allclose(one, plain_trees.histogram(*inputs), rtol=3e-6)
    assert all(other.tobytes() == one.tobytes() for other in others)


@each_kernel
@pytest.mark.parametrize(
    "sizes", [(0, 1, 2, 2, 1), (5, 1, 2, 0, 1), (4200, 2, 1, 3, 2), (131, 17, 3, 8, 8)], ids=str
)
def test_rows_reach_their_leaves_in_any_layout(kernels, sizes):
    binned, *tables = plain_trees.random_forest(np.random.default_rng(0), *sizes)
    expected = plain_trees.leaves(binned, *tables)
    for layout in LAYOUTS:
        found = np.full_like(expected, 1000)
        kernels.tree_leaves(layout(binned), *tables, found, 2)
        np.testing.assert_array_equal(found, expected)


def int32(*shape):
    return TensorType(shape, INT32)


ROWS = int32(9, 1), int32(9), TensorType((9, 2), FLOAT32)
FOREST = int32(9, 1), int32(2, 3), int32(2, 3, 1), int32(2, 4)


@pytest.mark.parametrize(
    ("op", "types", "message"),
    [
        (TreeHistogram(0, (2,)), ROWS, "nodes"),
        (TreeHistogram(1, ()), ROWS, "four columns"),
        (TreeHistogram(1, (2,) * 5), ROWS, "four columns"),
        (TreeHistogram(1, (2, 0)), ROWS, "1 to 256 bins"),
        (TreeHistogram(1, (257,)), ROWS, "1 to 256 bins"),
        (TreeHistogram(1, (2,)), (int32(9), *ROWS[1:]), "binned rows"),
        (TreeHistogram(1, (2,)), (ROWS[0], TensorType((9,), INT64), ROWS[2]), "nodes must be"),
        (TreeHistogram(1, (2,)), (*ROWS[:2], TensorType((9, 2), FLOAT64)), "float32 terms"),
        (tree_leaves, FOREST[:3], "it takes"),
        (tree_leaves, (*FOREST[:3], int32(2, 3)), "full tree"),
        (tree_leaves, (*FOREST[:3], int32(2, 8)), "columns must be"),
        (tree_leaves, (*FOREST[:3], TensorType((2, 4), FLOAT64)), "32-bit"),
        (tree_leaves, (*FOREST[:2], int32(2, 3, 9), FOREST[3]), "1 to 8"),
        (tree_leaves, (*FOREST[:2], int32(), FOREST[3]), "1 to 8"),
    ],
)
def test_what_a_kernel_could_not_run_is_refused(op, types, message):
    with pytest.raises(gb.ShapeError, match=message):
        op(*map(placeholder, types))
