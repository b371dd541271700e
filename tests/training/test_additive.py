"""Which loops can be cut into shards. A wrong "yes" would be a wrong metric."""

import numpy as np
import pytest

import glovebox as gb
from glovebox.core.lower import lower
from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT32, TensorType
from glovebox.training.additive import additive_state

# Each gives the next two pieces of state, and then its outputs.
STEPS = [
    (lambda a, b, x: [a + x, x + (b - x), 2 * x], [True, True]),
    (lambda a, b, x: [gb.where(x > 0, a + x, a), b], [True, True]),
    (lambda a, b, x: [(a.reshape(1, 2) + x).reshape(2), x], [True, False]),
    (lambda a, b, x: [a + a, b], None),
    (lambda a, b, x: [x - a, b], None),
    (lambda a, b, x: [0.9 * a + x, b], None),
    (lambda a, b, x: [a + b, b], None),
    (lambda a, b, x: [b + x, a + x], None),
    (lambda a, b, x: [a[::-1] + x, b], None),
    (lambda a, b, x: [gb.maximum(a, x), b], None),
    (lambda a, b, x: [gb.where(x > 0, x, a), b], None),
    (lambda a, b, x: [gb.where(a > 0, a + x, a), b], None),
    (lambda a, b, x: [gb.where(x > 0, a, b), b], None),
    (lambda a, b, x: [a + np.float32(1), b, a + x], None),
]


@pytest.mark.parametrize(("step", "expected"), STEPS)
def test_state_adds_up_only_if_nothing_depends_on_it(step, expected):
    inputs = [placeholder(TensorType((2,), FLOAT32)) for _ in range(3)]
    assert additive_state(lower(step(*inputs), inputs).program, 2) == expected
