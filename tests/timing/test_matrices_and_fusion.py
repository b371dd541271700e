"""As test_ops.py, for the longest cases. A file of their own lets them run on another core."""

import pytest
from kernel_cases import MATRIX_OPS
from leaks import canary_cases
from timing.programs import check_cases, check_op


@pytest.mark.parametrize("name", MATRIX_OPS)
def test_a_matrix_op(name):
    check_op(name)


def test_fused_steps():
    check_cases(canary_cases.fused())
