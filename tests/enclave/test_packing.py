"""A matrix that many products use is packed once, and the products keep their bits."""

import numpy as np
import planning
import pytest

from glovebox.enclave.planner.lowering import Lowering

USES = 8


def products(w, *xs):
    return [x @ w for x in xs]


def by_its_transpose(w, *xs):
    return products(w.T, *xs)


@pytest.mark.parametrize("target", planning.TARGETS.values(), ids=planning.TARGETS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(32, 128, 512), (17, 300, 128), (1, 64, 192), (50, 1, 64), (9, 20, 100), (16, 70, 1)],
)
def test_packing_once_changes_no_product(target, dtype, rows, depth, columns):
    random = np.random.default_rng(0)
    w = random.normal(size=(depth, columns)).astype(dtype)
    xs = random.normal(size=(USES, rows, depth)).astype(dtype)
    for function, given in ((products, w), (by_its_transpose, w.T.copy())):
        found = planning.compute(function, given, *xs, target=target)
        np.testing.assert_allclose(found, xs @ w, atol=1e4 * np.finfo(dtype).eps)
        (alone,) = planning.compute(function, given, xs[0], target=target, threads=1)
        assert np.array_equal(found[0], alone)


def test_the_matrix_is_copied_once():
    arrays = np.ones((64, 128), "f4"), *np.ones((USES, 4, 64), "f4")
    program, _ = planning.record(products, arrays)
    lowering = Lowering(program, planning.check(program), True, False, ())
    lowering.advance(USES)
    copy, *rest = [task for (task,) in lowering.stages]
    assert [task.reads[1].block for task in rest] == [copy.writes[0].block] * USES
