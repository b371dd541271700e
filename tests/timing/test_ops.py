"""On guarded inputs, every op executes the same instructions and touches the same addresses."""

import pytest
from kernel_cases import KERNELS, MATRIX_OPS
from timing.programs import check_op


@pytest.mark.parametrize("name", sorted(KERNELS.keys() - MATRIX_OPS))
def test_an_op(name):
    check_op(name)


def test_an_op_without_a_case_fails(monkeypatch):
    monkeypatch.setitem(KERNELS, "new", KERNELS["concatenate"])
    with pytest.raises(AssertionError, match="add a case for new"):
        check_op("new")
