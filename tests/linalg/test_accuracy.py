"""Every kernel this processor can run, against LAPACK in the same precision."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from glovebox import _native, linalg
from glovebox.linalg import dispatch
from glovebox.primitives import factorizations
from glovebox.primitives.numpy_kernels import lapack

CORES = {
    core.__name__.split("_native.")[-1]: core
    for target in _native.targets
    for core in (target, target.guarded)
}
BACKENDS = CORES | {"lapack": lapack}
HARD = {"float32": 1e5, "float64": 1e12}
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def one_thread():
    """NumPy's and SciPy's pools would otherwise take turns at spinning."""
    with threadpool_limits(1):
        yield


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    monkeypatch.setattr(factorizations, "_kernels", lambda a: BACKENDS[request.param])


def conditioned(random, count, n, condition, symmetric=False):
    u, v = (np.linalg.qr(random.normal(size=(count, n, n)))[0] for _ in range(2))
    return u * np.geomspace(1, 1 / condition, n) @ (u if symmetric else v).mT


def widened(dtype):
    return np.float64 if dtype == np.float32 else np.longdouble


def exact_solve(a, b):
    """log|det| and the solution, in the next wider precision. NumPy has no long-double LAPACK."""
    if a.dtype == np.float32:
        return np.linalg.slogdet(a.astype(float))[1], np.linalg.solve(a.astype(float), b)
    work, n, each = np.concatenate([a, b], 2, dtype=np.longdouble), a.shape[1], np.arange(len(a))
    for k in range(n):
        rows = k + np.abs(work[:, k:, k]).argmax(1)
        work[each, rows], work[:, k] = work[:, k].copy(), work[each, rows]
        factors = work[:, k + 1 :, k, None] / work[:, k, None, k, None]
        work[:, k + 1 :, k:] -= factors * work[:, k, None, k:]
    x = work[:, :, n:]
    for k in reversed(range(n)):
        x[:, k] = (x[:, k] - (work[:, k, None, k + 1 : n] @ x[:, k + 1 :])[:, 0]) / work[
            :, k, k, None
        ]
    return np.log(np.abs(np.diagonal(work, 0, 1, 2))).sum(1), x


def assert_near_lapack(ours, theirs, exact, what):
    """The batch's worst error: one matrix's may be small by luck. The floor is one rounding."""
    assert ours.dtype == np.asarray(theirs).dtype
    exact = exact.reshape(len(exact), -1)
    scale = np.maximum(np.linalg.norm(exact, axis=1), exact.shape[1] == 1)
    errors = [
        (np.linalg.norm(np.reshape(y, exact.shape) - exact, axis=1) / scale).max()
        for y in (ours, theirs)
    ]
    assert errors[0] <= 10 * max(errors[1], np.finfo(ours.dtype).eps), f"{what}: {errors}"


def check_size(n, count, dtype, condition, monkeypatch, backends=BACKENDS):
    random = np.random.default_rng(n)
    a = conditioned(random, count, n, condition).astype(dtype)
    spd = conditioned(random, count, n, condition, symmetric=True).astype(dtype)
    b = random.normal(size=(count, n, (1, 3, 37)[n % 3])).astype(dtype)
    eye = np.broadcast_to(np.eye(n, dtype=dtype), a.shape)
    log, both = exact_solve(a, np.concatenate([eye, b], 2))
    getrf, getri, getrs, potrf, trtrs = scipy.linalg.get_lapack_funcs(
        ("getrf", "getri", "getrs", "potrf", "trtrs"), (a,)
    )
    factors = [getrf(matrix)[:2] for matrix in a]
    logs = [np.log(np.abs(lu.diagonal())).sum() for lu, _ in factors]
    inverses = [getri(*lu)[0] for lu in factors]
    solutions = [getrs(*lu, right)[0] for lu, right in zip(factors, b, strict=True)]
    lower = np.array([potrf(matrix, lower=True)[0] for matrix in spd])
    wide, whole = widened(dtype), (np.tril(spd) + np.tril(spd, -1).mT)

    for name, kernels in backends.items():
        monkeypatch.setattr(factorizations, "_kernels", lambda a, kernels=kernels: kernels)
        what = f"{name}, n = {n}"
        found_log, found_inverse = linalg.logdet_inverse(a)
        assert_near_lapack(found_log, logs, log, f"logdet, {what}")
        assert_near_lapack(found_inverse, inverses, both[..., :n], f"inverse, {what}")
        # The first check that anyone makes, and one that a small error does not imply.
        residuals = [np.abs(a @ np.array(x, float) - eye).max() for x in (found_inverse, inverses)]
        assert residuals[0] <= 10 * max(residuals[1], np.finfo(dtype).eps), f"residual, {what}"
        sign, found_log = linalg.slogdet(a)
        assert_array_equal(sign, np.linalg.slogdet(a).sign)
        assert_near_lapack(found_log, logs, log, f"slogdet, {what}")
        assert_near_lapack(linalg.solve(a, b), solutions, both[..., n:], f"solve, {what}")

        # These two are judged by their residuals, in float64 or wider, on the first matrices.
        found = linalg.cholesky(np.where(np.tri(n), spd, np.nan).astype(dtype))
        assert_array_equal(found, np.tril(found))
        assert_allclose(found, lower, atol=condition**0.5 * n * np.finfo(dtype).eps * 10)
        squares = [(f[:1].astype(wide) @ f[:1].mT).astype(dtype) for f in (found, lower)]
        assert_near_lapack(*squares, whole[:1], f"cholesky, {what}")
        for is_lower, triangle in ((True, lower), (False, lower.mT)):
            spoilt = np.where(triangle, triangle, np.nan)
            x = linalg.solve_triangular(spoilt, b, lower=is_lower)
            theirs = np.array(
                [trtrs(t, y, lower=is_lower)[0] for t, y in zip(triangle, b, strict=True)]
            )
            residuals = [np.abs(triangle.astype(wide) @ y - b).max() for y in (x, theirs)]
            floor = np.finfo(dtype).eps * np.abs(b).max()
            assert residuals[0] <= 10 * max(residuals[1], floor), f"solve_triangular, {what}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_size_up_to_130(dtype, monkeypatch):
    for n in range(1, 131):
        # No count fills a vector. Sizes alternate between easy and hard matrices.
        condition = HARD[np.dtype(dtype).name] if n % 4 < 2 else 10
        check_size(n, 19 if n <= 33 else 3, dtype, condition, monkeypatch)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [2, 3, 4, 7, 8, 16, 17, 24, 25, 32, 50, 100])
def test_hard_matrices(dtype, n, monkeypatch):
    check_size(n, 11, dtype, HARD[np.dtype(dtype).name], monkeypatch)


@pytest.mark.parametrize("n", [256, 512, 770])
def test_large_matrices(n, monkeypatch):
    chosen = {"chosen by size": factorizations._kernels(np.empty((0, n, n), np.float32))}
    check_size(n, 2, np.float32, 1e5, monkeypatch, chosen | {"guarded": _native.targets[0].guarded})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [1, 2, 5, 12, 27, 40, 70, 130])
def test_a_bad_matrix_changes_no_bit_of_its_neighbours(backend, dtype, n):
    random = np.random.default_rng(0)
    good = conditioned(random, 21, n, 10, symmetric=True).astype(dtype)
    b, a, bad = random.normal(size=(21, n, 2)).astype(dtype), good.copy(), [0, 3, 4, 9, 15, 20]
    a[0, -1, 0], a[3, -1, -1], a[4, 0, 0] = np.nan, np.inf, -np.inf
    a[9], a[15, -1], a[20] = 0, 0, 0
    a[20, -1, 0] = np.nan
    others = np.delete(np.arange(21), bad)
    for function in (
        lambda a: linalg.logdet_inverse(a)[1],
        lambda a: linalg.solve(a, b),
        lambda a: linalg.solve_triangular(a, b, lower=True),
        lambda a: linalg.solve_triangular(a.mT, b[..., :1], lower=False),
        linalg.cholesky,
    ):
        assert np.isnan(function(a)[bad]).all()
        assert_array_equal(function(a)[others], function(good)[others])
    logs = [np.nan] * 3 + [-np.inf] * 2 + [np.nan]
    for log in (linalg.logdet_inverse(a)[0], linalg.slogdet(a)[1]):
        assert_array_equal(log[bad], logs)
        assert np.isfinite(log[others]).all()
    assert np.isnan(linalg.cholesky(-good)).all()


@pytest.mark.parametrize("n", [3, 17, 40, 69, 132])
@pytest.mark.parametrize("target", CORES.values(), ids=CORES)
def test_extreme_pivots_and_repeated_rows(target, n, monkeypatch):
    monkeypatch.setattr(factorizations, "_kernels", lambda a: target)
    diagonal = np.resize(np.float32([1e-42, -3e38, 1e-42]), n)
    expected = np.log(np.abs(diagonal.astype(float))).sum()
    for function in (lambda a: linalg.slogdet(a)[1], lambda a: linalg.logdet_inverse(a)[0]):
        assert_allclose(function(np.diag(diagonal)[::-1]), expected, rtol=1e-6)
        a = np.random.default_rng(0).normal(size=(9, n, n)).astype(np.float32)
        a[:, -1] = a[:, 0]
        assert_array_equal(function(a), -np.inf)
    assert linalg.det(np.diag(np.resize(np.float32([2, -0.5]), n))) in (-2, 2, 1, -1)


def adjugate(a):
    return dispatch.call(factorizations.adjugate, a)


def adjugate_by_svd(a):
    u, s, vh = np.linalg.svd(a.astype(float))
    others = np.where(np.eye(a.shape[-1]), 1, s[:, None]).prod(-1)
    return np.linalg.det(u @ vh)[:, None, None] * (vh.mT * others[:, None]) @ u.mT


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [1, 2, 3, 5, 8, 16, 17, 24, 25, 40, 70, 131])
def test_the_adjugate_at_every_rank(backend, dtype, n):
    random = np.random.default_rng(n)
    a = np.linalg.qr(random.normal(size=(45, n, n)))[0]
    for matrix, (i, j, k, m) in zip(a[5:], random.integers(n, size=(40, 4)), strict=True):
        for kind in random.integers(5, size=random.integers(1, 3)):
            if kind < 2:
                (matrix if kind else matrix.T)[i] = 0
            elif kind < 4:
                (matrix if kind % 2 else matrix.T)[j] = (matrix if kind % 2 else matrix.T)[k]
            else:  # Singular only up to rounding.
                matrix[m] = matrix[i] / 3 - matrix[j] / 7
    # Rank n - 1, with up to n zero pivots.
    a[:3] = np.eye(n, k=1), np.eye(n, k=1)[::-1], np.eye(n, k=1) + np.triu(a[2], 2) / n
    a = a.astype(dtype)
    expected = adjugate_by_svd(a)
    assert (np.abs(expected).max((1, 2)) > 1e-3).sum() > 15
    assert_allclose(adjugate(a), expected, 0, 20 * n * np.finfo(dtype).eps)


@pytest.mark.parametrize("n", [3, 30, 40])
def test_the_adjugate_where_the_determinant_is_out_of_range(backend, n):
    diagonals = np.ones((5, n), np.float32)
    diagonals[:, :3] = [[1e-18] * 3, [1e18] * 3, [1e30, 0, 1e-30], [0, np.nan, 1], [1, 0, np.inf]]
    a = np.where(np.eye(n, dtype=bool), diagonals[:, None], 0)
    found = adjugate(a)
    assert_allclose(found[:3].diagonal(0, 1, 2)[:, :3], [[1e-36] * 3, [1e36] * 3, [0, 1, 0]], 1e-6)
    assert not found[:3, ~np.eye(n, dtype=bool)].any()
    assert np.isnan(found[3:]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [7, 12, 18, 25, 40, 64, 70, 128, 131])
def test_a_matrix_gives_the_same_bits_anywhere_in_any_batch(backend, dtype, n):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=(19, n, m)).astype(dtype) for m in (n, 2))
    for function in (
        lambda a, b: linalg.logdet_inverse(a),
        lambda a, b: (*linalg.slogdet(a), linalg.solve(a, b)),
    ):
        whole = function(a, b)
        for part in (slice(1), slice(5, 8), slice(1, None)):
            for found, expected in zip(function(a[part], b[part]), whole, strict=True):
                assert_array_equal(found, expected[part])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [12, 30, 70, 131])
def test_a_zero_never_beats_the_smallest_number_as_a_pivot(dtype, n, monkeypatch):
    diagonal = np.append(np.finfo(dtype).smallest_subnormal, np.ones(n - 1, dtype))
    for target in CORES.values():
        monkeypatch.setattr(factorizations, "_kernels", lambda a, target=target: target)
        sign, log = linalg.slogdet(np.diag(diagonal)[::-1])
        assert sign == (-1) ** (n // 2)
        assert_allclose(log, np.log(float(diagonal[0])), 1e-6)


def test_without_the_native_core_lapack_serves_every_size(monkeypatch):
    monkeypatch.setattr(factorizations, "core_kernels", lambda: None)
    assert_allclose(linalg.inv([[2, 1], [4, 3]]), [[1.5, -0.5], [-2, 1]])
