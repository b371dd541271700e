"""On guarded inputs, every op executes the same instructions and touches the same addresses."""

import pytest
from leaks import canary_cases
from timing.programs import differences
from timing.tracer import expect_none

from glovebox.core.op import OPS


@pytest.mark.parametrize("name", sorted(OPS))
def test_an_op(name):
    expect_none(differences(canary_cases.of_op(name)))


def test_fused_steps():
    expect_none(differences(canary_cases.fused()))
