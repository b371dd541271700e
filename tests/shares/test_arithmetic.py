"""Rounding, splitting and the workers' products, in this process."""

import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from crew import error, normal, rounded_product, whole
from planning import fenced_copy, record

import glovebox as gb
from glovebox.core.program import check
from glovebox.enclave import planner
from glovebox.enclave.executor import Frame
from glovebox.enclave.memory import Memory
from glovebox.enclave.shares import arithmetic
from glovebox.worker import ring
from glovebox.worker.session import WorkerSession

LOWEST, HIGHEST = -(2**31), 2**31 - 1


class OnDevice(np.lib.mixins.NDArrayOperatorsMixin):
    """Like CuPy's arrays, it mixes with none of the host's and leaves only through `get`."""

    def __init__(self, array):
        self.get, self.shape, self.nbytes = lambda: array, np.shape(array), array.nbytes

    def __array_ufunc__(self, ufunc, method, *operands):
        assert all(isinstance(x, OnDevice | int) for x in operands)
        return OnDevice(ufunc(*(x if isinstance(x, int) else x.get() for x in operands)))

    def __getattr__(self, name):
        if name not in ("astype", "sum", "max"):
            raise AttributeError(name)
        return lambda *arguments: OnDevice(getattr(self.get(), name)(*arguments))

    def __bool__(self):
        return bool(self.get())

    @property
    def T(self):
        return OnDevice(self.get().T)


STAND_IN = SimpleNamespace(
    **{name: getattr(np, name) for name in ("abs", "float64", "int32", "int64")},
    asarray=OnDevice,
    ascontiguousarray=lambda x: OnDevice(x.get().copy()),
)


@pytest.fixture(params=["numpy", "stand-in", "cupy"])
def xp(request):
    if request.param == "cupy" and ring.find_device() is np:
        pytest.skip("needs CuPy and a GPU")
    return {"numpy": np, "stand-in": STAND_IN}.get(request.param) or ring.find_device()


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 13, 5), (150, 259, 131)])
def test_every_layout_gives_the_product(shape):
    m, k, n = shape
    a, b = normal(m, k), normal(k, n, seed=1)
    layouts = [
        fenced_copy,
        lambda x: fenced_copy(x.T).T,
        lambda x: fenced_copy(x[::-1])[::-1],
        lambda x: np.repeat(x, 2, 1)[:, ::2],
    ]
    for left, right, (parts, order) in itertools.product(layouts, layouts, [(2, "C"), (3, "F")]):
        assert error(rounded_product(left(a), right(b), parts, order), a @ b) < 2e-4


@pytest.mark.usefixtures("target")
def test_no_sum_overflows_where_rows_and_columns_are_parallel():
    for k in (1, 2, 1000, 4093, 4095, 4096):
        a = np.ones((2, k), np.float32) * np.float32([[1], [-1]])
        assert error(rounded_product(a, a.T), a @ a.T) < 1.5e-3


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("axis", ["rows", "inner", "columns", "all"])
def test_units_do_not_matter(axis):
    """Such as a column of incomes beside one of fractions, each with a weight to suit."""
    random = np.random.default_rng(0)
    rows, inner, columns = (
        10 ** random.uniform(-8, 8, size) if axis in (name, "all") else np.ones(size)
        for name, size in [("rows", 40), ("inner", 512), ("columns", 50)]
    )
    a, b = normal(40, 512), normal(512, 50)
    scaled = np.float32(a * rows[:, None] * inner), np.float32(b / inner[:, None] * columns)
    assert error(rounded_product(*scaled) / rows[:, None] / columns, a @ b) < 4e-4


@pytest.mark.usefixtures("target")
def test_odd_rows_and_columns_keep_to_themselves():
    a, b = normal(20, 70), normal(70, 30)
    a[0], a[1, 3], a[2, 4], a[3, 9], a[4], a[5] = (
        0,
        np.nan,
        np.inf,
        -np.inf,
        a[4] * 1e36,
        a[5] / 1e30,
    )
    b[:, 0], b[5, 1], b[6, 2], b[9], b[3] = 0, np.nan, np.inf, 0, 0
    exact = np.einsum("ik,kj->ij", a.astype(float), b)
    for order in "CF":
        found = rounded_product(a.copy(order), b.copy(order))
        assert np.array_equal(np.isnan(found), ~np.isfinite(exact))
        assert not found[exact == 0].any()
        assert all(error(found[row, 3:], exact[row, 3:]) < 2e-4 for row in range(4, 20))


@pytest.mark.usefixtures("target")
def test_no_bit_pattern_makes_an_honest_product_fail_its_check():
    random = np.random.default_rng(0)
    edges = np.float32([0, 1e-45, -1e-38, 1, 3e38, -3e38, np.inf, np.nan])
    for k in [1, 2, 3, 9] * 25:
        bits = [random.integers(0, 2**32, shape, np.uint32) for shape in [(6, k), (k, 6)]]
        rounded_product(*(x.view(np.float32) for x in bits))
        rounded_product(*(random.choice(edges, x.shape) for x in bits))


def test_a_share_of_several_batches_adds_up():
    a, b = normal(300, 4096), normal(4096, 3)
    for order in "CF":
        assert error(rounded_product(a.copy(order), b, 3), a @ b) < 1e-3


def test_no_worker_holds_all_the_parts_and_no_seed_comes_twice():
    splits = [arithmetic.split_right(normal(4, 4), parts)[0].whole() for parts in (2, 3, 2, 3)]
    for shares in splits:
        count = len(shares.parts)
        assert all(len(shares.held_by(i, count).parts) == count - 1 for i in range(count))
    assert len({seed for shares in splits for seed in shares.parts[:-1]}) == 6


@pytest.mark.parametrize("maybe_small", [False, True])
def test_a_workers_product_is_exact_modulo_2_to_the_32(xp, maybe_small):
    random = np.random.default_rng(0)
    edges = [LOWEST, LOWEST + 1, HIGHEST, -1, 1023, 1024, -1025, 2**20 - 1, 2**20, HIGHEST - 1024]
    a = np.int32([*random.integers(LOWEST, HIGHEST, (30, 4096)), *np.outer(edges, np.ones(4096))])
    light = np.int32([*random.integers(-999, 999, (5, 4096)), np.full(4096, 1023)]).T
    for b in (a.T, light, light * 3):
        factor = ring.prepare(xp, xp.asarray(b), maybe_small)
        assert (factor.low is None) == (maybe_small and b is light)
        assert np.array_equal(ring.to_host(ring.multiply(xp, xp.asarray(a), factor)), a @ b)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("flipped", [False, True])
def test_the_workers_answers_add_up_to_the_product(xp, count, flipped):
    right, scales = arithmetic.split_right(normal(30, 20).T, 1 if count == 2 else 3)
    left, *_ = arithmetic.split_left(normal(10, 20), scales, count)
    total, request = 0, {"name": b"w" if count == 2 else None, "flipped": flipped}
    for place in range(count):
        for side, split in [("left", left), ("right", right)]:
            parts, *rest = split.whole().held_by(place, count)
            request[side] = tuple(parts), *rest
        (session := WorkerSession(xp, Memory(1 << 20))).admit(0)
        total = total + session.answer(request)["product"]
    assert np.array_equal(total.T if flipped else total, whole(left) @ whole(right))


def leaving(function, *shapes, dtype=np.float32, sharing=True):
    program, _ = record(function, [np.zeros(shape, dtype) for shape in shapes])
    return planner.plan(program, check(program), 0, sharing).products


def test_only_large_float32_products_may_leave():
    wide = [(1024, 1024), (1024, 1024)]
    (product,) = leaving(lambda x, w: x @ w + x, *wide)
    assert [product.pays(plain) for plain in (0, 1, None)] == [True, True, False]
    assert leaving(np.matmul, (1024, 4096), (4096, 4096))[0].pays(None)
    assert not leaving(np.matmul, *wide, sharing=False)
    assert not leaving(np.matmul, *wide, dtype=np.float64)
    assert not leaving(np.matmul, *wide, dtype=np.int32)
    for shapes in [(4096, 512), (512, 512)], [(4, 2048), (2048, 2048)], [(0, 2048), (2048, 2048)]:
        assert not leaving(np.matmul, *shapes)


def test_a_convolution_stays():
    def both_ways(x, w):
        y = gb.nn.conv2d(x, w, 1, "SAME")
        return [y, *gb.grad(gb.sum(y * y), [x, w])]

    assert not leaving(both_ways, (8, 16, 16, 256), (3, 3, 256, 2048))


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("parts", [2, 3])
@pytest.mark.parametrize("size", [1e3, 1.7e9])
def test_huge_columns_do_not_drown_the_results_that_ignore_them(parts, size):
    a, b = normal(40, 512).copy(), normal(512, 60).copy()
    a[:, 100:120], b[100:120, 30:] = size, 0
    assert error(rounded_product(a, b, parts)[:, 30:], a.astype(float) @ b[:, 30:]) < 5e-4


@pytest.mark.usefixtures("target")
def test_a_huge_record_does_not_drown_the_others_in_a_gradient():
    x = normal(512, 60).copy()
    x[7, :30], x[7, 30:] = 1e6, 0
    found, exact = rounded_product(x.T, x, 3), x.T.astype(float) @ x
    assert error(found[30:], exact[30:]) < 5e-4


@pytest.mark.parametrize("guarded", [[0], []])
def test_a_product_that_finds_no_workers_does_not_go_to_blas(guarded):
    a, b = normal(512, 1024), normal(1024, 1024)
    program, inputs = record(np.matmul, [a, b])
    planned = planner.plan(program, check(program), 0, True, guarded)
    declines = mock.Mock(return_value=False)
    with mock.patch.object(np, "matmul", wraps=np.matmul) as blas:
        (found,) = Frame(planned, inputs, {0: declines}).run()
    assert (declines.call_count, blas.called) == (1, False)
    assert error(found, a @ b) < 1e-5
