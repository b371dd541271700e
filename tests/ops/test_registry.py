"""Every registered op and function, driven by the registry: one without a case fails here."""

import warnings

import kernel_cases
import numpy as np
import planning
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cases import CASES
from op_checker import check_gradient, check_value
from op_draws import Call, Draw, uses_of

import glovebox as gb
import glovebox.api
from glovebox import _native
from glovebox.core.op import OPS
from glovebox.core.program import Instruction, Program, check
from glovebox.core.registry import FUNCTIONS
from glovebox.core.types import DTYPES


@pytest.mark.parametrize("name", sorted({*OPS, *FUNCTIONS}))
def test_value_and_gradient(box, name):
    assert name in CASES, f"add a case for {name} to op_cases.py"

    @settings(max_examples=20)
    @given(st.data(), st.sampled_from(["float64", "float64", "float32"]))
    def check_one(data, dtype):
        call = CASES[name](Draw(data, dtype))
        check_value(box, call)
        if dtype == "float64":
            check_gradient(box, call)

    check_one()


def test_every_public_function_is_in_the_registry():
    public = [getattr(module, name) for module in (gb, gb.nn) for name in module.__all__]
    names = {thing.__name__ for thing in public if callable(thing) and not isinstance(thing, type)}
    on_tables = {"concat", "cut", "qcut"}  # Those are in tests/frame.
    assert names - FUNCTIONS.keys() == {"grad", *on_tables}


@pytest.mark.parametrize("reference", ["finite differences", "TensorFlow's gradient"])
def test_the_checker_fails_a_gradient_that_is_a_thousandth_off(box, monkeypatch, reference):
    x = np.array([0.3, -0.8])
    call = Call([x], gb.tanh, np.tanh, tf.tanh)
    check_gradient(box, call)
    if reference == "finite differences":
        wrong = staticmethod(lambda g, y, x: [g * (1 - y * y) * 1.001])
        monkeypatch.setattr(OPS["tanh"], "partials", wrong)
    else:
        call = call._replace(tensorflow=lambda x: tf.tanh(x) * 1.001)
    with pytest.raises(AssertionError, match=reference):
        check_gradient(box, call)


def wild(type, random):
    """Every awkward value of the dtype, among ordinary ones."""
    if type.dtype.kind == "f":
        limits = np.finfo(type.dtype)
        values = [
            np.nan,
            np.inf,
            -np.inf,
            0,
            -0.0,
            limits.max,
            limits.min,
            limits.smallest_subnormal,
        ]
    else:
        limits = np.iinfo(type.dtype if type.dtype.kind == "i" else np.uint8)
        values = [limits.min, limits.max, 0, 1 << 20, -(1 << 20)]
    return np.asarray(random.choice(np.array([*values, -1, 1, 2]).astype(type.dtype), type.shape))


def instructions_of(name, call):
    """The uses of one op in a call, each in every dtype that the op takes in place of its first."""
    for op, old in uses_of(name, call):
        for dtype in DTYPES.values():
            new = tuple(t._replace(dtype=dtype) if t.dtype == old[0].dtype else t for t in old)
            alone = Program(new, (Instruction(op, tuple(range(len(new)))),), (len(new),))
            try:
                yield alone, check(alone)
            except gb.ShapeError:
                continue


def assert_total(program, types, random):
    """With the op's own kernel, and with what the planner puts in its place."""
    inputs = [wild(type, random) for type in program.inputs]
    for target in (None, _native.targets[0]):
        with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
            results = [planning.run(program, inputs, target=target, poison=p)[0] for p in (0, 0xA5)]
        assert (results[0].shape, results[0].dtype) == types[-1]
        assert results[0].tobytes() == results[1].tobytes(), "a byte was left unwritten"


@pytest.mark.parametrize("name", sorted(OPS))
def test_the_kernel_is_total(name):
    runs = []

    @settings(max_examples=30)
    @given(st.data())
    def check_one(data):
        draw = Draw(data, "float32")
        for program, types in instructions_of(name, CASES[name](draw)):
            assert_total(program, types, draw.random)
            runs.append(types[-1].size)

    check_one()
    assert any(runs), f"the case for {name} never runs that op"


@pytest.mark.parametrize(
    ("kernel", "failure"),
    [
        (lambda x, out: np.tanh(x, out=out, where=~np.isnan(x)), AssertionError),
        (lambda x, out: np.asarray_chkfinite(x), ValueError),
        (
            lambda x, out: np.nanmax(np.where(np.isnan(x), x, np.nan), out=out[0, ...]),
            RuntimeWarning,
        ),
    ],
)
def test_a_kernel_that_is_not_total_would_be_caught(monkeypatch, kernel, failure):
    monkeypatch.setattr(OPS["tanh"], "kernel", staticmethod(kernel))
    program, types = next(instructions_of("tanh", Call([np.zeros(99)], gb.tanh, None, None)))
    with pytest.raises(failure):
        assert_total(program, types, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["sum", "cumsum", "where", "transpose", "gather", "scatter_add"])
def test_an_ops_one_case_gives_large_calls_of_its_kernel(monkeypatch, name):
    """As it must for a new op, which kernel_cases.py does not list."""
    monkeypatch.setattr(kernel_cases, "_chosen", lambda *args: None)
    found = kernel_cases.calls(name, 130, 263, [])
    assert {op.name for op, _, _ in found} == {name}
    assert {out.dtype.name for _, _, out in found} >= {"int32", "int64", "float32", "float64"}
    assert max(x.size for _, types, _ in found for x in types) >= 130 * 263


def test_a_case_that_is_always_small_is_refused(monkeypatch):
    monkeypatch.setattr(kernel_cases, "_chosen", lambda *args: None)
    with pytest.raises(AssertionError, match=r"draw\.shape"):
        kernel_cases.calls("patches", 130, 263, [])
