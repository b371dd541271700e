"""The C++ kernels of a planned program, for each instruction set that this processor has."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import planning
import pytest

import glovebox as gb
from glovebox import _native
from glovebox.core.lower import interpret
from glovebox.enclave import executor
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.random import Normal, Uniform
from glovebox.primitives.squares import Squares

each_target = pytest.mark.parametrize("target", planning.TARGETS.values(), ids=planning.TARGETS)
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


@each_target
@each_dtype
def test_products_of_every_shape_and_layout(target, dtype):
    random = np.random.default_rng(0)
    sides = (1, 2, 7, 8, 13, 49, 64, 300, 601)
    layouts = [
        (lambda r, c: (r, c), lambda x: x),
        (lambda r, c: (c, r), lambda x: x.T),
        (lambda r, c: (r, 2 * c), lambda x: x[::-1, ::2]),
        (lambda r, c: (c + 1, r + 3), lambda x: x.T[2:-1, 1:]),
    ]
    for number, (m, k, n) in enumerate(itertools.product(sides, repeat=3)):
        if m * k * n > 2e7 or (number % 3 and min(m, n) > 1):
            continue
        (left, a_of), (right, b_of) = (layouts[place] for place in random.integers(4, size=2))
        # Small whole numbers, so that every order of adding gives the same result.
        a, b = (random.integers(-9, 9, shape).astype(dtype) for shape in (left(m, k), right(k, n)))
        base = random.integers(-9, 9, (m, n)).astype(dtype)

        def function(a, b, base, f=a_of, g=b_of):
            return [f(a) @ g(b), base + f(-a) @ g(b)]

        found = planning.compute(function, a, b, base, target=target, threads=1 + number % 5)
        np.testing.assert_array_equal(found, function(a, b, base), str((m, k, n)))


@each_target
@pytest.mark.parametrize("inner", [8184, 8192, 8193, 8200])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 5), (9, 1), (9, 32)])
def test_a_long_product_with_a_small_result(target, inner, rows, columns):
    random = np.random.default_rng(0)
    a, b = (random.integers(-9, 9, (inner, n)).astype("f4") for n in (rows, columns))

    def function(a, b, base):
        return [a.T @ b, base + (a.T[None] @ b[::-1])[0]]

    base = np.ones((rows, columns), "f4")
    found = planning.compute(function, a, b, base, target=target, threads=3)
    np.testing.assert_array_equal(found, function(a, b, base))


@each_target
@pytest.mark.parametrize("stacks", [((5,), (5,)), ((3, 1), (4,)), ((), (50,)), ((2,), (2,))])
def test_stacks_of_products_broadcast(target, stacks):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(*stacks[0], 70, 50)), random.normal(size=(*stacks[1], 50, 90))
    for threads in (1, 2, 3, 16):
        (found,) = planning.compute(gb.matmul, a, b, target=target, threads=threads)
        np.testing.assert_allclose(found, a @ b, atol=1e-12)


@each_target
def test_a_nan_spoils_only_its_own_row_and_column_of_a_product(target):
    a, b = np.ones((13, 9), "f4"), np.ones((9, 21), "f4")
    a[12, 8], b[0, 20] = np.nan, np.inf
    np.testing.assert_array_equal(planning.compute(gb.matmul, a, b, target=target)[0], a @ b)


@each_target
@pytest.mark.parametrize("shape", [(1, 3_000_001, 1), (1, 300_001, 3), (3, 5, 1030), (700, 17, 1)])
def test_long_sums_and_products_do_not_drift(target, shape):
    x = np.random.default_rng(0).random(shape, "f4")
    total, product = planning.compute(
        lambda x, ones: [gb.sum(x, 1), (ones @ x)[:, 0]],
        x,
        np.ones((1, shape[1]), "f4"),
        target=target,
    )
    np.testing.assert_allclose(total, x.sum(1, "f8"), rtol=1e-7)
    np.testing.assert_allclose(product, x.sum(1, "f8"), rtol=3e-6)


@each_target
@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("width", [1, 5, 600])
def test_lookups_and_updates_skip_ids_out_of_range(target, dtype, width):
    random = np.random.default_rng(0)
    table, rows = (random.integers(-99, 99, (count, width)).astype(dtype) for count in (9, 300))
    for ids in (random.integers(-2, 11, 300, "i4"), random.choice([3, 2**32, -(2**63)], 300)):
        program, inputs = planning.record(
            lambda t, i, r: [gather(t, i), scatter_add(t, i, r)], [table, ids, rows]
        )
        found = planning.run(program, inputs, target=target)
        for ours, theirs in zip(found, interpret(program, inputs), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("target", [*planning.TARGETS.values(), None])
@pytest.mark.parametrize("shape", [(1, 1), (700, 37), (5, 0)])
def test_squares_neither_overflow_nor_underflow(target, shape):
    random = np.random.default_rng(0)
    x = (random.normal(size=shape) * 10 ** random.uniform(-30, 37, (shape[0], 1))).astype("f4")
    (found,) = planning.compute(Squares(), x, target=target)
    np.testing.assert_allclose(found, (x.astype("f8") ** 2).sum(1), rtol=1e-14)


@each_target
@each_dtype
@pytest.mark.parametrize("size", [1, 127, 129, 255, 257, 100_003])
def test_random_values_are_those_of_the_ops_own_kernels(target, dtype, size):
    for seed in (np.array([7, -1], "i4"), np.array([-(2**40), 2**62])):
        program, inputs = planning.record(
            lambda seed: [op((size,), dtype)(seed) for op in (Uniform, Normal)], [seed]
        )
        found = planning.run(program, inputs, target=target, guarded=True)
        uniform, normal = interpret(program, inputs)
        np.testing.assert_array_equal(found[0], uniform, strict=True)
        np.testing.assert_allclose(found[1], normal, rtol=8 * np.finfo(dtype).eps, strict=True)


def test_the_enclave_flushes_denormals_on_every_thread(box):
    for dtype in ("float32", "float64"):
        x = box.encrypt(np.full((600, 600), np.finfo(dtype).tiny, dtype))
        assert not np.any(box.decrypt([x / 4, x @ np.eye(600, dtype=dtype) / 4, np.sin(x) * 0.25]))
        assert box.decrypt(x * 1).all()


def test_copies_keep_the_bits_of_denormals_and_of_small_integers(box):
    for x in (
        np.full((40, 50), 1e-42, "f4"),
        np.arange(2000).reshape(40, 50),
        np.ones((9, 9), "i4"),
    ):
        secret = box.encrypt(x)
        moved = [secret.T, gb.concatenate([secret, secret]), secret[[1, 0]]]
        moved += [gb.where(np.eye(*x.shape, dtype=bool), secret, secret[0, 1])]
        expected = [x.T, np.concatenate([x, x]), x[[1, 0]], np.where(np.eye(*x.shape), x, x[0, 1])]
        assert [y.tobytes() for y in box.decrypt(moved)] == [y.tobytes() for y in expected]


def test_connections_that_meet_at_the_pool_each_get_their_own_result():
    def work(seed):
        a = np.random.default_rng(seed).integers(-3, 3, (150, 150)).astype("f4")
        program, inputs = planning.record(lambda a: gb.nn.relu(a @ a) @ a, [a])
        plan, expected = planning.plan(program), np.maximum(a @ a, 0) @ a
        return all((executor.Frame(plan, inputs).run()[0] == expected).all() for _ in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def vector(buffer, size=8, stride=1, offset=0, width=4):
    return (buffer, width, offset, (), (), [(size, stride)])


COPY = bytes([0, 1, 0, 0, 0]), bytes([1])
WIDEN = _native.opcode("cast", "float32", "float64", True)


@pytest.mark.parametrize(
    "step",
    [
        (0, 4, [vector(0, 9)], [vector(1, 9)], *COPY),
        (0, 4, [vector(0, offset=1)], [vector(1)], *COPY),
        (0, 4, [vector(0, stride=-1, offset=6)], [vector(1)], *COPY),
        (0, 4, [vector(0, stride=2**62)], [vector(1)], *COPY),
        (0, 4, [vector(0, 4)], [vector(1)], *COPY),
        (0, 4, [vector(0, 4, width=8)], [vector(1, 4)], *COPY),
        (0, 4, [vector(0, 4)], [vector(1, 4, width=8)], *COPY),
        (0, 4, [vector(0)], [vector(1)], bytes([WIDEN, 1, 0, 0, 0]), bytes([1])),
        (0, 4, [vector(0)], [vector(1)], bytes([_native.OPCODES, 1, 0, 0, 0]), bytes([1])),
        (0, 4, [vector(1)], [vector(0)], *COPY),
        (0, 4, [vector(0)], [vector(2)], *COPY),
        (0, 4, [vector(0)], [vector(1)], bytes([0, 1, 5, 0, 0]), bytes([1])),
        (0, 4, [vector(0)], [vector(1)], bytes([0, 64, 0, 0, 0]), bytes([64])),
        (0, 4, [vector(0)], [vector(1), vector(1)], COPY[0], bytes([1, 1])),
        (0, 4, [vector(0)], [vector(1)], COPY[0] * 1025, COPY[1]),
        (1, 4, [vector(0), vector(0)], [vector(1)], b"", b""),
        (4, 4, [vector(0), vector(0)], [vector(1)], b"", b""),
        (6, 4, [vector(0, 1)], [vector(1)], b"", b""),
    ],
)
def test_the_core_refuses_a_step_that_a_faulty_planner_might_make(step):
    def run(step):
        routine = _native.targets[0].routine(1)
        routine.add(*step)
        routine.end_stage()
        _native.Bound(routine, [bytes(32), out := np.ones(8, "f4")]).run(0, 1)
        return out

    assert not run((0, 4, [vector(0)], [vector(1)], *COPY)).any()
    with pytest.raises(ValueError, match="does not fit"):
        run(step)
