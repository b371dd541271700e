"""The matrix ops on guarded values. test_accuracy.py holds their kernels to LAPACK's accuracy."""

from unittest import mock

import numpy as np
import planning
import pytest
from kernel_cases import MATRIX_OPS, calls, in_float_mode, ordinary
from leaks import canary_cases
from numpy.testing import assert_allclose, assert_array_equal

import glovebox as gb
from glovebox import linalg
from glovebox.core.op import OPS
from glovebox.primitives import factorizations
from glovebox.primitives.numpy_kernels import lapack
from glovebox.primitives.numpy_kernels.linalg import LAPACK_SIZE

# The sizes at which the kernels change, and right sides of one strip and of several.
STACKS = [((9,), 3, 2), ((9,), 32, 32), ((2,), 2, 300), ((3,), 33, 1), ((), 129, 200), ((2,), 0, 1)]
# Each has one right answer, however the pivots are chosen and rounded.
DAMAGES = [
    *(canary_cases._regular, canary_cases._zeros, canary_cases._identity_but_for_the_last_entry),
    *(canary_cases._zero_column, canary_cases._rank_one, canary_cases._denormal),
    *map(canary_cases._one_entry, (np.nan, np.inf, -np.inf)),
]


def both_ways(op, arrays, **setting):
    return [planning.compute(op, *arrays, guarded=x, **setting)[0] for x in (True, False)]


def assert_alike(found, expected):
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = 1000 * np.finfo(found.dtype).eps
    assert_allclose(found, expected, tolerance, tolerance * scale, strict=True)


@pytest.mark.parametrize("target", planning.TARGETS.values(), ids=planning.TARGETS)
@pytest.mark.parametrize("name", MATRIX_OPS)
def test_results_are_those_of_the_fast_kernels(name, target):
    random = np.random.default_rng(0)
    for op, types, _ in calls(name, 1, 1, STACKS):
        for damage in DAMAGES:
            arrays = [ordinary(type, random, name) for type in types]
            a = arrays[0]
            a /= max(2 * a.shape[-1], 1)  # So that the determinant is in range.
            if a.size:
                place = (0,) * (a.ndim - 2)
                a[place] = damage(a[place], random)
            found = in_float_mode(True, lambda: both_ways(op, arrays, target=target))  # noqa: B023
            assert_alike(*found)


@pytest.mark.parametrize("name", MATRIX_OPS)
def test_a_large_matrix_never_goes_to_lapack(name):
    random, n = np.random.default_rng(0), LAPACK_SIZE + 3
    op, types, _ = calls(name, 1, 1, [((), n, 2)])[0]
    arrays = [ordinary(type, random, name) / (2 * n) for type in types]
    (expected,) = planning.compute(op, *arrays)
    with mock.patch.object(lapack, "_call", side_effect=AssertionError):
        assert_alike(*planning.compute(op, *arrays, guarded=True), expected)
        with pytest.raises(AssertionError):
            planning.compute(op, *arrays)


def test_one_guarded_operand_is_enough():
    program, _ = planning.record(linalg.solve, [np.eye(3), np.eye(3)])
    for guarded in ([0], [1], []):
        (call,) = planning.plan(program, guarded=guarded).setup
        assert call.op.guarded == bool(guarded)


def test_an_op_that_computes_in_its_own_way_does_not_inherit_the_claim():
    class Mine(factorizations.Inverse):
        def compute(self, a, out, threads=1):
            out[0][...] = np.linalg.inv(a)

    assert Mine().constant_time(True) is None
    assert all(OPS[name]().constant_time(True) for name in MATRIX_OPS)


def test_under_the_default_grant(owner, remote, served):
    box, a = remote, np.random.default_rng(0).normal(size=(40, 40))
    x = owner.lend({"a": a}, box, served)["a"]
    box.export({"inverse": linalg.inv(x), "slope": gb.grad(linalg.det(x), x)}, path := owner.path())
    opened = owner.open(path)
    assert_alike(np.asarray(opened["inverse"]), np.linalg.inv(a))
    assert_alike(np.asarray(opened["slope"]), np.linalg.det(a) * np.linalg.inv(a).T)

    class Own(linalg.MatrixOp):
        def output_shapes(self, a):
            return [a]

        def cost(self, a):
            return 1

        def compute(self, a, out):
            out[0][...] = a

    assert_array_equal(Own()(a), a)
    with pytest.raises(gb.UnsupportedError, match="runs no code of the host's"):
        Own()(x)
