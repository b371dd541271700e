"""The kernels of native/oblivious/ against NumPy, for each instruction set and any strides."""

import functools
import itertools

import numpy as np
import planning
import pytest
from kernel_cases import KERNELS, in_float_mode, mixed, ordinary, wild
from leaks import canary_cases
from threadpoolctl import threadpool_limits

import glovebox as gb
from glovebox.core.types import DTYPES, FLOAT32, INT32, INT64, TensorType
from glovebox.errors import ShapeError
from glovebox.primitives import compiled
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.numpy_kernels import uncompiled
from glovebox.primitives.order import Argsort, Sort

each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
each_number = pytest.mark.parametrize("dtype", [x for x in DTYPES.values() if x.kind != "b"])


@pytest.fixture(autouse=True, params=planning.TARGETS)
def target(request, monkeypatch):
    monkeypatch.setattr(compiled, "kernels", planning.TARGETS[request.param])
    return planning.TARGETS[request.param]


@pytest.fixture
def random():
    return np.random.default_rng(0)


def run(op, *inputs, guarded=True, threads=None):
    type = op.infer(*[TensorType(x.shape, x.dtype) for x in inputs])
    out = np.ndarray(*type, planning.fenced(type.nbytes))
    with threadpool_limits(threads) if threads else np.errstate(all="ignore"):
        (op.constant_time(*[True] * len(inputs)) if guarded else op).kernel(*inputs, out=out)
    return out


def layouts(x):
    """The same values, in order, backwards and transposed."""
    return planning.fenced_copy(x), np.flip(np.flip(x).copy()), x.copy("F")


def same_bits(a, b):
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def test_every_short_length_is_sorted(random):
    for length, lanes in itertools.product([*range(300), 511, 513, 1100, 4097], (1, 16)):
        x = random.integers(length // 2 + 1, size=(lanes, length), dtype=INT32)
        assert same_bits(run(Argsort(1), x), np.argsort(x, kind="stable"))


@each_dtype
@pytest.mark.parametrize("flushed", [False, True])
@pytest.mark.parametrize("guarded", [True, False])
def test_the_sort_is_stable_with_nan_last(random, dtype, flushed, guarded):
    sort = functools.partial(run, guarded=guarded)

    def check():
        for shape in [(20001,), (3, 1100), (70, 33), (5, 32, 9), (2, 0), (1, 1)]:
            x = mixed(TensorType(shape, dtype), random)
            for view, axis in itertools.product(layouts(x), range(x.ndim)):
                order = np.argsort(x, axis, kind="stable")
                assert same_bits(sort(Argsort(axis), view), order)
                assert same_bits(sort(Sort(axis), view, view), np.take_along_axis(x, order, axis))

    in_float_mode(flushed, check)


@each_dtype
@pytest.mark.parametrize("core", [True, False])
def test_keys_carry_rows(random, dtype, core, monkeypatch):
    if not core:
        monkeypatch.setattr(compiled, "kernels", uncompiled)
    for shape, row in itertools.product([(1030,), (19, 6)], [(), (3,), (2, 8), (41,), (0,)]):
        keys = mixed(TensorType(shape, FLOAT32), random)
        values = wild(TensorType(shape + row, dtype), random)
        for view, axis in itertools.product(layouts(values), range(keys.ndim)):
            order = np.argsort(keys, axis, kind="stable").reshape(shape + (1,) * len(row))
            expected = np.take_along_axis(values, order, axis)
            assert same_bits(run(Sort(axis), view, keys), expected)
            assert same_bits(run(Sort(axis), view, keys, guarded=False), expected)


@pytest.mark.parametrize("shape", [(1, 300_001), (3, 70_000), (900, 70)])
@pytest.mark.parametrize("threads", [2, 3])
def test_threads_share_a_sort(random, shape, threads):
    x = random.integers(-(2**40), 2**40, shape)
    for guarded in (True, False):
        found = run(Argsort(1), x, guarded=guarded, threads=threads)
        assert same_bits(found, np.argsort(x, kind="stable"))


def test_the_gradient_of_carried_rows_goes_back_to_them(random, target):
    keys, values, weights = (random.normal(size=shape) for shape in [(50,), (50, 3), (50, 3)])
    function = lambda x, keys: gb.grad(gb.sum(Sort(0)(x, keys) * weights), x)  # noqa: E731
    (found,) = planning.compute(function, values, keys, target=target, guarded=True)
    assert same_bits(found[keys.argsort()], weights)


def test_what_a_network_cannot_hold_is_refused():
    long = TensorType((2**31,), FLOAT32)
    with pytest.raises(ShapeError, match="too long to sort"):
        Argsort(0).infer(long)
    with pytest.raises(ShapeError, match="must begin with the keys'"):
        Sort(0).infer(TensorType((3, 4), FLOAT32), TensorType((4,), FLOAT32))
    with pytest.raises(ShapeError, match="too many rows"):
        gather.constant_time(True, True).scratch(
            TensorType((), FLOAT32), long, TensorType((), INT32)
        )


# A table's shape and its ids': scans, then one batch and many blocks, then many batches.
LOOKUPS = [((1,), ()), ((5,), (30, 20)), ((9, 2, 21), (40,)), ((3, 0), (4,)), ((0, 3), (4,))]
LOOKUPS += [((4, 3), (0,)), ((3000,), (1,)), ((3001, 19), (70,)), ((512, 41), (512,))]
LOOKUPS += [((2500, 3), (2100,)), ((300, 16), (5, 333)), ((600,), (9000,))]


def some_ids(shape, rows, random):
    """Spread over the table, crowded in a few rows, in order, and mostly far out of range."""
    yield np.asarray(random.integers(-2, rows + 2, shape, INT32))
    yield np.asarray(rows - 1 - random.integers(3, size=shape))
    yield np.arange(np.prod(shape, dtype=int)).reshape(shape)
    yield np.asarray(random.choice([0, 2**32, -(2**63), 2**63 - 1, 2**31, 1 - 2**32], shape))


@each_dtype
@pytest.mark.parametrize("guarded", [True, False])
def test_a_gather_copies_bits_or_gives_zeros(random, dtype, guarded):
    for shape, ids_shape in LOOKUPS:
        table = mixed(TensorType(shape, dtype), random)
        for ids in some_ids(ids_shape, len(table), random):
            valid, rows = (ids >= 0) & (ids < len(table)), np.zeros(ids_shape + shape[1:], dtype)
            rows[valid] = table[ids[valid]]
            for view, own in zip(layouts(table), layouts(ids), strict=True):
                assert same_bits(run(gather, view, np.asarray(own), guarded=guarded), rows)


@each_dtype
@pytest.mark.parametrize("guarded", [True, False])
def test_a_scatter_adds_up_and_leaves_other_rows_alone(random, dtype, guarded):
    for shape, ids_shape in LOOKUPS:
        for ids in some_ids(ids_shape, shape[0], random):
            valid = (ids >= 0) & (ids < shape[0])
            table = wild(TensorType(shape, dtype), random)
            updates = wild(TensorType(ids_shape + shape[1:], dtype), random).copy()
            if dtype.kind == "f":  # Whole numbers add up to the same bits in any order.
                updates = np.array(updates)
                updates[valid] = random.choice([-0.0, -0.0, 1, -2, 3], updates[valid].shape)
                table[ids[valid]] = random.choice([-0.0, 5, np.inf], updates[valid].shape)
            expected = table.copy()
            np.add.at(expected, ids[valid], updates[valid])
            for view in layouts(np.asarray(updates)):
                found = run(scatter_add, table, ids, np.asarray(view), guarded=guarded)
                assert same_bits(found, expected)


@pytest.mark.parametrize("shape", [(6, 5), (700, 19), (70_000, 1)])
def test_a_row_of_a_scatter_depends_on_no_other_and_not_on_threads(random, shape):
    table, ids = random.random(shape, FLOAT32), random.integers(shape[0], size=40_000)
    ids[::7], updates = 3, random.normal(size=(len(ids), shape[1])).astype(FLOAT32)
    found = run(scatter_add, table, ids, updates, threads=1)
    np.testing.assert_allclose(
        found, run(scatter_add, table, ids, updates, guarded=False), atol=2e-3
    )
    assert same_bits(found, run(scatter_add, table, ids, updates, threads=3))
    assert same_bits(run(gather, table, ids, threads=3), table[ids])
    updates[ids != 3], ids[ids != 3] = np.nan, random.choice([-1, 0, 2, 4], (ids != 3).sum())
    assert same_bits(run(scatter_add, table, ids, updates)[3], found[3])


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("shape", [(7,), (1000, 3)])
def test_very_many_ids_into_a_small_table(random, shape, dtype):
    table, ids = np.ones(shape, dtype), random.integers(-2, shape[0] + 2, 140_001, INT32)
    updates = (100 * random.normal(size=(*shape[1:], len(ids)))).astype(dtype).T
    valid, expected = (ids >= 0) & (ids < len(table)), table.astype(float)
    np.add.at(expected, ids[valid], updates[valid])
    found = run(scatter_add, table, ids, updates, threads=1)
    np.testing.assert_allclose(found, expected, atol=0.1 * (dtype == "float32"))
    assert same_bits(found, run(scatter_add, table, ids, updates, threads=3))
    if table.dtype.kind == "f":
        table[:2], updates[ids == 1] = -0.0, -0.0
        updates[(ids != 3) & (ids != 1)], ids[(ids != 3) & (ids != 1)] = np.nan, 2
        others = run(scatter_add, table, ids, updates)
        assert same_bits(others[3], found[3])
        assert same_bits(others[:2], table[:2])


def test_a_lookup_needs_no_more_scratch_than_it_says(target):
    table, ids = TensorType((10**6, 32), FLOAT32), TensorType((512,), INT64)
    assert gather.constant_time(True, True).scratch(gather.infer(table, ids), table, ids) < 1 << 20


REDUCED = [(1,), (15,), (17,), (1025,), (70_001,), (3, 2100), (2100, 3), (37, 41), (5, 32, 19)]


@each_dtype
@pytest.mark.parametrize("name", ["argmax", "argmin", "max", "min"])
def test_extremes(random, name, dtype):
    for shape in REDUCED:
        type = TensorType(shape, dtype)
        late = ordinary(type, random)
        late.reshape(-1)[-2:] = wild(type, random).reshape(-1)[-2:]
        for x in (ordinary(type, random), mixed(type, random), late, np.zeros(*type)):
            several = [] if "arg" in name else [(), tuple(range(0, x.ndim, 2))]
            for view, axis in itertools.product(layouts(x), [*range(x.ndim), *several]):
                op = KERNELS[name](axis if "arg" in name or axis in several else (axis,))
                with np.errstate(all="ignore"):
                    expected = getattr(np, name)(x, axis, keepdims=True)
                assert np.array_equal(run(op, view), expected, equal_nan=True)


@each_number
def test_sums_and_running_sums(random, dtype):
    for shape in [*REDUCED, (0, 3)]:
        x = (ordinary if dtype.kind == "f" else wild)(TensorType(shape, dtype), random)
        wide = np.dtype("f8") if dtype.kind == "f" else dtype
        for view in layouts(x):
            for axes in [(), (0,), (x.ndim - 1,), tuple(range(0, x.ndim, 2))]:
                found, exact = run(KERNELS["sum"](axes), view), x.sum(axes, wide, keepdims=True)
                np.testing.assert_allclose(found, exact, 1e-7 if dtype == FLOAT32 else 1e-11)
                assert dtype.kind == "f" or same_bits(found, exact)
            for axis, size in enumerate(shape):
                expected = np.cumsum(x, axis, wide if size > 1024 else dtype).astype(dtype)
                assert same_bits(run(KERNELS["cumsum"](axis), view), expected)


@each_number
def test_products(random, dtype):
    shapes = [((3, 1), (1, 5)), ((1, 70), (70, 1)), ((2, 1, 50, 33), (3, 33, 41)), ((4, 0), (0, 3))]
    for pair in [*shapes, ((130, 300), (300, 70))]:
        fill = ordinary if dtype.kind == "f" else wild
        a, b = (fill(TensorType(shape, dtype), random) for shape in pair)
        for left, right in itertools.product(layouts(a), layouts(b)):
            found = run(KERNELS["matmul"](), left, right)
            np.testing.assert_allclose(found, a @ b, atol=1e-4 if dtype == FLOAT32 else 1e-12)
            assert dtype.kind == "f" or same_bits(found, a @ b)


@each_dtype
def test_an_update_is_added_to_a_slice(random, dtype):
    base, update = (ordinary(TensorType(x, dtype), random) for x in [(9, 2500), (4, 1200)])
    for step, view in itertools.product((1, -2), layouts(update)):
        start, expected = 2499 * (step < 0), base.copy()
        expected[1::2, start::step][:, :1200] += update
        assert same_bits(run(KERNELS["slice_add"]((1, start), (2, step)), base, view), expected)


def test_the_core_refuses_operands_that_do_not_fit(target):
    x, ids = np.zeros((4, 3), FLOAT32), np.zeros(4, INT64)
    calls = [
        lambda: target.sort(x, x[:3], 0, x.copy(), True, 1),
        lambda: target.sort(None, x, 0, x.copy(), True, 1),
        lambda: target.sort(x, x, 2, x.copy(), True, 1),
        lambda: target.oblivious_gather(x, ids[:3], x.copy(), 1),
        lambda: target.oblivious_scatter_add(x.copy(), ids, x[:, :2], 1),
        lambda: target.gather(x, ids.astype(FLOAT32), x.copy()),
        lambda: target.scatter_add(x.copy(), ids, x.astype("f8")),
        lambda: target.reduce("sum", x, (0,), ids, 1),
        lambda: target.reduce("argmax", x, (1,), x[0].copy(), 1),
        lambda: target.cumsum(x, 0, x[:2].copy(), 1),
        lambda: target.add_to(x.copy(), x.T),
        lambda: target.multiply(x, x, x.copy(), 1),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="do not fit"):
            call()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("rows", "width", "count"), canary_cases.LOOKUPS)
def test_planned_lookups_give_what_unguarded_ones_do(random, target, dtype, rows, width, count):
    table, updates = (random.integers(9, size=(n, width)).astype(dtype) for n in (rows, count))
    ids = random.integers(-1, rows + 1, count)

    def both(table, ids, updates):
        return gather(table, ids), scatter_add(table, ids, updates)

    expected = planning.compute(both, table, ids, updates)
    for threads in (1, 3):
        setting = {"target": target, "threads": threads, "guarded": True}
        assert all(map(same_bits, planning.compute(both, table, ids, updates, **setting), expected))
