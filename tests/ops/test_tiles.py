"""Kernels that work in tiles give the right result on operands larger than one tile."""

import math

import numpy as np
import pytest
import tensorflow as tf
from kernel_cases import KERNELS, in_float_mode, mixed, ordinary, wild

from glovebox.core.types import DTYPES, FLOAT32, FLOAT64, INT64, TensorType
from glovebox.primitives import compiled
from glovebox.primitives.numpy_kernels import sorting, uncompiled

SHAPES = [(70001,), (3, 40000), (40000, 3), (700, 33), (5, 32, 300), (2, 0), (1, 1)]


@pytest.fixture(autouse=True)
def _without_the_core(monkeypatch):
    """The kernels that stand in for it work in tiles. Its own are tested in test_oblivious.py."""
    monkeypatch.setattr(compiled, "kernels", uncompiled)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def run(op, *inputs):
    out = np.empty(*op.infer(*[TensorType(x.shape, x.dtype) for x in inputs]))
    with np.errstate(all="ignore"):
        op.kernel(*inputs, out=out)
    return out


@pytest.mark.parametrize("flushed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_argsort_is_numpys_stable_sort(random, dtype, flushed):
    def check():
        for shape in SHAPES:
            x = mixed(TensorType(shape, DTYPES[dtype]), random)
            for view, axis in [
                (view, axis) for view in (x, np.flip(x).T) for axis in range(x.ndim)
            ]:
                expected = np.argsort(view, axis, kind="stable")
                assert np.array_equal(run(KERNELS["argsort"](axis), view), expected)

    in_float_mode(flushed, check)


def test_argsort_with_the_narrow_digits_of_a_vast_axis(random, monkeypatch):
    monkeypatch.setattr(sorting, "_shifts", lambda size, itemsize: range(0, 8 * itemsize, 30))
    x = mixed(TensorType((20000,), FLOAT64), random)
    assert np.array_equal(run(KERNELS["argsort"](0), x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_extreme_is_found_across_tiles(random, name, dtype):
    for shape in SHAPES:
        type = TensorType(shape, DTYPES[dtype])
        late = ordinary(type, random)
        late.reshape(-1)[-2:] = wild(type, random).reshape(-1)[-2:]
        for x in (ordinary(type, random), mixed(type, random), late):
            for axis in (axis for axis in range(x.ndim) if shape[axis]):
                expected = getattr(np, name)(x, axis, keepdims=True)
                assert np.array_equal(run(KERNELS[name](axis), x), expected)


def test_a_long_running_sum_stays_in_float64_across_tiles(random):
    for shape in SHAPES:
        x = ordinary(TensorType(shape, FLOAT32), random)
        for axis, size in enumerate(shape):
            expected = np.cumsum(x, axis, FLOAT64 if size > 1024 else FLOAT32).astype(FLOAT32)
            assert run(KERNELS["cumsum"](axis), x).tobytes() == expected.tobytes()


LOOKUPS = [((50,), (300, 70)), ((9, 3), (20000,)), ((3, 2, 9000), (7,)), ((4, 20000), ())]


@pytest.mark.parametrize(("shape", "ids_shape"), LOOKUPS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_lookups_and_updates(random, shape, ids_shape, dtype):
    table = ordinary(TensorType(shape, DTYPES[dtype]), random)
    ids = np.asarray(random.integers(-2, len(table) + 2, ids_shape) if ids_shape else 0)
    valid = (ids >= 0) & (ids < len(table))
    rows = np.zeros(ids_shape + shape[1:], dtype)
    rows[valid] = table[ids[valid]]
    for layout in (table, np.flip(np.flip(table).copy())):
        assert np.array_equal(run(KERNELS["gather"](), layout, ids), rows)
    updates, expected = ordinary(TensorType(rows.shape, rows.dtype), random), table.copy()
    np.add.at(expected, ids[valid], updates[valid])
    assert run(KERNELS["scatter_add"](), table, ids, updates).tobytes() == expected.tobytes()


def test_a_product_whose_strides_blas_cannot_take(random):
    a, b = random.normal(size=(2, 1, 300, 1040))[..., ::2], random.normal(size=(3, 520, 270))
    for right in (b, b[:, ::-1], b[0, :, :1]):
        expected = a.copy() @ right.copy()
        np.testing.assert_allclose(run(KERNELS["matmul"](), a, right), expected, atol=1e-11)


def test_elementwise_kernels(random):
    x = random.normal(0, 3, (3, 9000)).T
    references = {"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc)}
    for name, exact in {**references, "softplus": lambda x: np.logaddexp(x, 0)}.items():
        np.testing.assert_allclose(run(KERNELS[name](), x), exact(x), rtol=1e-12)
    expected = np.clip(x * 1e9, -(2**31), 2**31 - 1).astype(np.int32)
    assert np.array_equal(run(KERNELS["cast"]("int32"), x * 1e9), expected)
    a, b = random.choice([-3, -1, 1, 2], (9000, 1)), np.arange(-2, 3)
    assert np.array_equal(run(KERNELS["power"](), a, b), (a ** b.astype(float)).astype(INT64))


@pytest.mark.parametrize("name", ["uniform", "normal"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_values_are_tensorflows_across_blocks(name, dtype):
    expected = getattr(tf.random, f"stateless_{name}")((40001,), [5, 6], dtype=dtype, alg="philox")
    found = run(KERNELS[name]((40001,), dtype), np.array([5, 6]))
    np.testing.assert_allclose(found, expected, atol=1e-5 if name == "normal" else 0, rtol=0)
