"""Reusing buffers and working in place never changes a result."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glovebox as gb
from glovebox.core.lower import interpret, lower
from glovebox.core.program import check
from glovebox.core.secret import as_secret, placeholder
from glovebox.core.types import FLOAT64, TensorType
from glovebox.enclave import executor
from glovebox.enclave.planner import plan
from glovebox.ops.index import SliceAdd, scatter_add
from glovebox.ops.select import mask

SQUARE = TensorType((3, 3), FLOAT64)
# Each maps two 3x3 values to a third. Together they cover views, copies and in-place kernels.
MOVES = [
    lambda a, b: a + b,
    lambda a, b: a * a,
    lambda a, b: a - b.T,
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a.T.reshape(9).reshape(3, 3),
    lambda a, b: (a.reshape(9) + 1).reshape(3, 3),
    lambda a, b: a.reshape(9).reshape(3, 3),
    lambda a, b: a + a[0],
    lambda a, b: gb.broadcast_to(a[1], (3, 3)),
    lambda a, b: gb.tanh(a @ b),
    lambda a, b: gb.nn.sigmoid(a),
    lambda a, b: gb.where(a > b, a, b),
    lambda a, b: mask(a, b > 0),
    lambda a, b: a - gb.mean(b, 0),
    lambda a, b: gb.concatenate([a, b])[2:5],
    lambda a, b: scatter_add(a, as_secret([2, 0, 2]), b),
    lambda a, b: SliceAdd((1, 0), (1, 1))(a, b[:2]),
]
numbers = st.integers(0, 1000)
recipes = st.lists(st.tuples(st.sampled_from(MOVES), numbers, numbers), max_size=14)


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    monkeypatch.setattr(executor, "allocate", lambda size: np.full(size, 0xFF, np.uint8))


def build(recipe, picks):
    inputs = [placeholder(SQUARE) for _ in range(4)]
    values = list(inputs)
    for move, first, second in recipe:
        values.append(move(values[-1 - first % len(values)], values[-1 - second % len(values)]))
    program, sources = lower([values[-1 - pick % len(values)] for pick in picks], inputs)
    arrays = [*np.random.default_rng(0).normal(size=(4, 3, 3)), *sources[4:]]
    for array in arrays:
        array.flags.writeable = False
    return program, arrays


@settings(max_examples=300)
@given(recipes, st.lists(numbers, min_size=1, max_size=3))
def test_a_planned_run_equals_an_unplanned_one(recipe, picks):
    program, inputs = build(recipe, picks)
    found = executor.Frame(plan(program, check(program), 0), inputs).run()
    np.testing.assert_allclose(found, interpret(program, inputs), rtol=1e-9, atol=1e-12)
    assert all(array.flags.c_contiguous for array in found)


@settings(max_examples=600)
@given(recipes, st.lists(numbers, min_size=3, max_size=3))
def test_a_loop_equals_its_steps_one_by_one(recipe, picks):
    program, (first, second, _, *fixed) = build(recipe, picks)
    scanned = np.random.default_rng(1).normal(size=(3, 3, 3))
    frame = executor.Frame(plan(program, check(program), 3), [first, second, scanned, *fixed])
    *state, stacked = frame.run_loop(executor.Loop(steps=3, carried=2, scanned=1))
    for step in range(3):
        first, second, collected = interpret(program, [first, second, scanned[step], *fixed])
        np.testing.assert_allclose(stacked[step], collected, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(state, [first, second], rtol=1e-9, atol=1e-12)


def test_a_long_chain_needs_few_buffers():
    x = start = placeholder(SQUARE)
    for _ in range(100):
        x = gb.tanh(x @ start) + 1
    program, _ = lower([x], [start])
    assert len(plan(program, check(program), 0).sizes) == 2
