"""Sorts, lookups and reductions at the shapes that the canary's cases do not reach."""

import pytest
from timing.programs import check

import glovebox as gb
from glovebox.core.types import DTYPES, FLOAT32, FLOAT64, INT32, INT64, TensorType
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.order import Sort
from glovebox.primitives.trees import TreeHistogram

each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


@each_dtype
def test_lookups_in_a_table_that_is_routed(dtype):
    def both(table, ids, rows):
        return gather(table, ids), gather(table[::-1], ids), scatter_add(table, ids, rows)

    check(both, TensorType((600, 9), dtype), TensorType((250,), INT64), TensorType((250, 9), dtype))


@each_dtype
def test_guarded_rows_at_public_ids_and_keys(dtype):
    def moved(x, ids):
        return gather(x[::-1], ids), scatter_add(x, ids, x[::-1]), Sort(0)(x, ids)

    check(moved, TensorType((1100, 1), dtype), TensorType((1100,), INT64), guarded=[0])


def test_a_sort_that_is_cut_up_for_threads():
    check(gb.sort, TensorType((20_001,), FLOAT32), threads=2)


@pytest.mark.parametrize(("rows", "dtype"), [(3, FLOAT64), (49, FLOAT32)], ids=["scan", "sort"])
def test_very_many_ids_into_a_small_table(rows, dtype):
    ids = TensorType((1 << 16,), INT32)
    check(scatter_add, TensorType((rows,), dtype), ids, TensorType(ids.shape, dtype))


@pytest.mark.parametrize("nodes", [2, 16])
def test_a_histogram_of_several_pieces(nodes):
    types = ((17_000, 1), INT32), ((17_000,), INT32), ((17_000, 2), FLOAT32)
    check(TreeHistogram(nodes, (4,)), *[TensorType(*type) for type in types])
