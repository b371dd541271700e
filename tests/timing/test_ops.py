"""On guarded inputs, every op executes the same instructions and touches the same addresses."""

import pytest
from leaks import canary_cases

from glovebox.core.op import OPS
from timing import programs


@pytest.mark.parametrize("name", sorted(OPS))
def test_an_op(name):
    found = programs.differences(canary_cases.of_op(name))
    assert not found, "\n".join(found)


def test_fused_steps():
    found = programs.differences(canary_cases.fused())
    assert not found, "\n".join(found)
