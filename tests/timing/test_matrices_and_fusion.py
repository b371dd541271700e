"""As test_ops.py, for the longest cases. A file of their own lets them run on another core."""

import pytest
from kernel_cases import MATRIX_OPS
from leaks import canary_cases
from timing.programs import case_of, check_cases

from glovebox.core.op import OPS


def shortened(case):
    """Guarded matrices too large for a vector's lanes go one at a time, so one is enough."""
    if case.types[0].shape[-1] <= 32:
        return case
    types = [type._replace(shape=type.shape[-2:]) for type in case.types]
    return case_of(case.name, OPS[case.name](), *types)


@pytest.mark.parametrize("name", MATRIX_OPS)
def test_a_matrix_op(name):
    check_cases(map(shortened, canary_cases.of_op(name)), one_by_one=True)


def test_fused_steps():
    check_cases(canary_cases.fused())


def test_the_tallies_of_a_group_by():
    check_cases(canary_cases.tallies())
