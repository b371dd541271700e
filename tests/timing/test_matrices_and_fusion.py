"""As test_ops.py, for the longest cases. A file of their own lets them run on another core."""

import pytest
from kernel_cases import MATRIX_OPS
from leaks import canary_cases
from timing.programs import case_of, check_cases

from glovebox.core.op import OPS
from glovebox.core.types import FLOAT32, TensorType


def shortened(case):
    """Guarded matrices too large for a vector's lanes go one at a time, so one is enough."""
    if case.types[0].shape[-1] <= 32:
        return case
    types = [type._replace(shape=type.shape[-2:]) for type in case.types]
    return case_of(case.name, OPS[case.name](), *types)


@pytest.mark.parametrize("name", MATRIX_OPS)
def test_a_matrix_op(name):
    check_cases(map(shortened, canary_cases.of_op(name)), one_by_one=True)


def test_matrices_that_threads_share():
    """Also a triangle of several blocks. The other ops have the LU of `slogdet`."""
    large, triangle = TensorType((769, 769), FLOAT32), TensorType((197, 197), FLOAT32)
    cases = [case_of(name, OPS[name](), large) for name in ("cholesky", "slogdet")]
    for name in "solve_lower", "solve_upper":
        cases.append(case_of(name, OPS[name](), triangle, TensorType((197, 3), FLOAT32)))
    check_cases(cases)


def test_fused_steps():
    check_cases(canary_cases.fused())


def test_the_tallies_of_a_group_by():
    check_cases(canary_cases.tallies())
