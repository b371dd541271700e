"""The constant-time kernels of elementwise ops and casts, against NumPy and mpmath."""

import itertools

import kernel_cases
import mpmath
import numpy as np
import planning
import pytest

import glovebox as gb
from glovebox.core.lower import interpret
from glovebox.core.op import OPS
from glovebox.core.types import DTYPES
from glovebox.enclave.planner import Call
from glovebox.primitives.families import Broadcasting
from glovebox.primitives.select import Cast

each_target = pytest.mark.parametrize("target", planning.TARGETS.values(), ids=planning.TARGETS)
each_float = pytest.mark.parametrize("dtype", ["float32", "float64"])
each_mode = pytest.mark.parametrize("flushed", [False, True], ids=["denormals", "flushed"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def by_mpmath(function):
    def one(x):
        with mpmath.workprec(100):
            return np.longdouble(str(function(float(np.clip(x, -40, 40))))) if x == x else x

    return np.vectorize(one, [np.longdouble])


# Each function in long doubles, and the units in the last place by which ours may differ.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 1.5),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "softplus": (lambda x: np.logaddexp(x, 0), 3),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "erf": (lambda x: np.copysign(by_mpmath(mpmath.erf)(x), x), 4),
    "erfc": (by_mpmath(mpmath.erfc), 8),
}
ELEMENTWISE = [name for name, op in OPS.items() if issubclass(op, Broadcasting)]


def compute(op, *arrays, target, flushed=False):
    program, inputs = planning.record(op, arrays)
    return kernel_cases.in_float_mode(
        flushed, lambda: planning.run(program, inputs, guarded=True, target=target)[0]
    )


def any_bits(dtype, count, random):
    return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)


def edges(dtype):
    """Awkward values, small whole numbers and halves, and the neighbours of powers of two."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    powers = 2 ** np.array([5, 6, 15, 16, 22, 23, 24, 25, 30, 31, 32, 51, 52, 53, 54, 62, 63], "u8")
    if dtype.kind == "i":
        near = (powers.astype("i8")[:, None] + [-1, 0, 1]).astype(dtype).ravel()
        small = np.arange(12, dtype=dtype)
    else:
        near = np.concatenate([np.nextafter(powers.astype(dtype), end) for end in (0, np.inf)])
        near = np.concatenate([near, powers.astype(dtype)])
        small = np.array([0.1, 0.3, 0.49999997, 1.5, 2.5, 3, 5, 7.7, 10], dtype)
    return np.concatenate([kernel_cases.awkward(dtype), near, -near, small, -small])


def assert_same(found, expected, note=""):
    """With the signs of zeros."""
    np.testing.assert_array_equal(found, expected, note, strict=True)
    if found.dtype.kind == "f":
        assert (np.signbit(found) == np.signbit(expected))[expected == 0].all(), note


def assert_close(found, truth, places, inputs):
    """A result below the normal numbers may be zero. Any zero must have the right sign."""
    rounded, tiny = truth.astype(found.dtype), np.finfo(found.dtype).tiny
    error = np.where(abs(rounded) < tiny, abs(found) > tiny, abs(found - truth))
    error = np.where(found == rounded, 0, error / np.spacing(abs(rounded)))
    np.testing.assert_array_equal(np.isnan(found), np.isnan(truth))
    wrong = ~(error <= places) & ~np.isnan(truth)
    assert not wrong.any(), (error[wrong][:5], [x[wrong][:5] for x in inputs])
    assert (np.signbit(found) == np.signbit(rounded))[rounded == 0].all()


@pytest.mark.parametrize("name", [*ELEMENTWISE, "uniform", "normal"])
def test_every_dtype_is_a_step_of_the_core_when_guarded(name):
    for op, types, _ in kernel_cases.calls(name, 4, 9, []):
        program, _ = planning.record(op, [np.zeros(x.shape, x.dtype) for x in types])
        plan = planning.plan(program, guarded=True)
        assert not any(isinstance(work, Call) for work in plan.setup + plan.body), (op, types)


@each_target
@pytest.mark.parametrize("name", [name for name in ELEMENTWISE if name not in FUNCTIONS])
def test_exact_ops_equal_numpys_on_all_pairs_of_edges(target, name):
    for op, types, out in kernel_cases.calls(name, 4, 9, []):
        if name == "power" and out.dtype.kind == "f":
            continue
        arrays = np.meshgrid(*[edges(x.dtype) for x in types], sparse=True)
        (expected,) = interpret(*planning.record(op, arrays))
        found = compute(op, *arrays, target=target)
        if name in ("maximum", "minimum", "relu"):  # NumPy gives either of two zeros.
            found, expected = (np.where(x == 0, x.dtype.type(0), x) for x in (found, expected))
        assert_same(found, expected, f"{op} {types}")


@each_target
@each_float
def test_a_chain_rounds_each_op_as_it_would_alone(target, dtype):
    def chain(a, b):
        whole = (a * b + a).astype("int32")
        narrowed = (whole.astype("int64") * 3).astype("int32").astype(dtype) / b
        return gb.where((a > b) ^ (whole % 3 == 1), narrowed.astype("float32").astype(dtype), a)

    a, b = np.random.default_rng(0).normal(0, 1e4, (2, 5000)).astype(dtype)
    (expected,) = interpret(*planning.record(chain, [a, b]))
    assert_same(compute(chain, a, b, target=target), expected)


@each_target
@each_float
@pytest.mark.parametrize("shape", [(3, 5), (9, 64), (70, 32), (33, 100)])
def test_a_chain_reads_a_value_before_a_result_takes_its_memory(target, dtype, shape):
    def chain(a, b, row):
        x, y = a @ np.eye(shape[1], dtype=dtype), b @ np.eye(shape[1], dtype=dtype)
        first = y * row - x
        second = row / (x - first * first)
        return [first, second, gb.where(second > y, first, x) - y[:, :1]]

    a, b = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    expected = interpret(*planning.record(chain, [a, b, a[0]]))
    found = planning.compute(chain, a, b, a[0], target=target)
    assert_same(np.array(found), np.array(expected))


@each_target
def test_casts_of_numbers_of_every_size(target):
    random = np.random.default_rng(0)
    whole = any_bits("i8", 20_000, random) >> random.integers(64, size=20_000)
    # Halfway between two float32s, but for a bit that no double holds.
    ties = (2**24 + 1 << np.arange(30, 39))[:, None] + [-1, 0, 1]
    whole = np.concatenate([whole, ties.ravel(), -ties.ravel()])
    for x in (whole, whole.astype("i4"), whole / 7, (whole / 7).astype("f4")):
        for op in map(Cast, DTYPES):
            (expected,) = interpret(*planning.record(op, [x]))
            assert_same(compute(op, x, target=target), expected, f"{x.dtype} {op}")


@each_target
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_division_and_powers_of_every_size(target, dtype):
    random, count = np.random.default_rng(0), 100_000
    shifts = random.integers(8 * np.dtype(dtype).itemsize, size=(2, count), dtype=dtype)
    a, b = any_bits(dtype, 2 * count, random).reshape(2, -1) >> shifts
    near_multiples = a // b * b + random.integers(-1, 2, count, dtype)
    for name, top in itertools.product(["floor_divide", "remainder", "power"], [a, near_multiples]):
        (expected,) = interpret(*planning.record(OPS[name](), [top, b]))
        assert_same(compute(OPS[name](), top, b, target=target), expected, name)


@each_target
@each_float
@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_float_division_is_numpys_for_any_ratio_of_exponents(target, dtype, name):
    random = np.random.default_rng(0)
    ordinary = random.normal(size=(2, 30_000)) * 10 ** random.uniform(-9, 9, (2, 30_000))
    decimals = random.integers(-999, 999, (2, 10_000)) / [[10], [100]]
    wild = any_bits(dtype, 100_000, random).reshape(2, -1)
    a, b = np.concatenate([wild, ordinary, decimals], 1, dtype=dtype)
    assert_same(compute(OPS[name](), a, b, target=target), getattr(np, name)(a, b))


@each_float
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_good_to_a_few_last_places_everywhere(name, dtype):
    exact, places = FUNCTIONS[name]
    random, count = np.random.default_rng(0), 1500 if "erf" in name else 50_000
    parts = [any_bits(dtype, count, random), edges(dtype), np.arange(count) * (np.pi / 2)]
    parts += [random.uniform(-end, end, count) for end in (1, 4, 28, 110, 750)]
    # The float and the double that are nearest to a multiple of pi / 2.
    parts += [[16367173 * 2.0**72, 6381956970095103 * 2.0**797]]
    x = np.concatenate(parts, dtype=dtype)
    truth, normal = exact(x.astype(np.longdouble)), ~(abs(x) < np.finfo(dtype).tiny) | (x == 0)
    for target in planning.TARGETS.values():
        assert_close(compute(OPS[name](), x, target=target), truth, places, [x])
        flushed = compute(OPS[name](), x[normal], target=target, flushed=True)
        # Flushing the last term of a result costs it at most the least normal number.
        large = ~(abs(truth[normal]) < np.finfo(dtype).tiny / np.finfo(dtype).eps)
        assert_close(flushed[large], truth[normal][large], places, [x[normal][large]])


@each_target
@each_float
def test_powers_are_good_to_a_last_place_and_have_ieees_special_cases(target, dtype):
    random, count = np.random.default_rng(0), 30_000
    bases = [abs(any_bits(dtype, count, random)), random.uniform(0.5, 2, count)]
    bases += [1 + random.normal(size=count) * 10 ** random.uniform(-16, -1, count)]
    x = np.concatenate(bases, dtype=dtype)
    reach = 1.1 * np.log(np.finfo(dtype).max)
    y = (random.uniform(-reach, reach, len(x)) / np.log(x)).astype(dtype)
    for a, b in [(x, y), (-x, np.rint(y)), np.meshgrid(edges(dtype), edges(dtype))]:
        # Adding 0 makes a signalling NaN quiet, and would lose the sign of a zero.
        a, b = (np.where(np.isnan(v), v + 0, v) for v in (a, b))
        truth = np.power(a.astype(np.longdouble), b.astype(np.longdouble))
        truth = np.where(np.isinf(a), np.power(a, b), truth)  # glibc's powl errs at -inf ** -2^63.
        assert_close(compute(OPS["power"](), a, b, target=target), truth, 1.5, [a, b])


@each_target
@each_float
@each_mode
def test_powers_that_a_float_can_hold_are_exact(target, dtype, flushed):
    most = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(a, b, a**b) for a in range(-300, 3000) for b in range(54) if abs(a**b) <= most]
    cases += [(a * a, 0.5, a) for a in range(4000)] + [(2, b, 2.0**b) for b in range(-126, 128)]
    a, b, expected = np.array(cases, dtype).T
    assert_same(compute(OPS["power"](), a, b, target=target, flushed=flushed), expected)


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "float64"])
@pytest.mark.parametrize("exponent", [2, 2.0, 3, 0.5, np.float64(2), np.array(3, "f4")], ids=repr)
def test_the_commonest_plain_exponents_need_no_general_power(dtype, exponent):
    x = np.arange(-40, 40).astype(dtype)
    program, inputs = planning.record(lambda x: x**exponent, [x])
    assert "power" not in [op.name for op, _ in program.instructions]
    (found,), expected = planning.run(program, inputs, guarded=True), np.power(x, exponent)
    np.testing.assert_allclose(found, expected, rtol=np.finfo("f4").eps, strict=True)
