"""The C++ core divides a batch or a large matrix among its threads, and no result changes."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

import glovebox as gb
from glovebox import _native
from glovebox.primitives import factorizations
from glovebox.primitives.factorizations import Adjugate


def adjugate(a):
    stack = a.reshape(-1, *a.shape[-2:])
    Adjugate().run(stack.shape[:1], [stack], [out := np.empty_like(stack)])
    return out.reshape(a.shape)


FUNCTIONS = {
    "inv": gb.linalg.inv,
    "logdet_inverse": lambda a: gb.linalg.logdet_inverse(a)[0],
    "slogdet": lambda a: np.stack(gb.linalg.slogdet(a), -1),
    "det": gb.linalg.det,
    "adjugate": adjugate,
    "solve": lambda a: gb.linalg.solve(a, a[..., :2].copy()),
    "cholesky": gb.linalg.cholesky,
    "solve_triangular": lambda a: gb.linalg.solve_triangular(a, a[..., :2].copy(), lower=True),
}
SHARING = """
import os, numpy as np, glovebox as gb
from glovebox.primitives import factorizations
from threadpoolctl import threadpool_limits

factorizations.lapack_for = lambda n: None
with threadpool_limits(2):
    before = len(os.listdir("/proc/self/task"))
    gb.linalg.det(np.eye(768))
    assert len(os.listdir("/proc/self/task")) == before + 1
"""
FORKING = """
import os, numpy as np, glovebox as gb
from threadpoolctl import threadpool_limits

a = np.random.default_rng(0).normal(size=(4000, 16, 16))
with threadpool_limits(2):
    before = gb.linalg.inv(a)
    for _ in range(20):
        gb.linalg.inv(a)  # The pool's threads are awake at the fork.
        if not (child := os.fork()):
            same = np.array_equal(gb.linalg.inv(a), before)
            os._exit(0 if same and len(os.listdir("/proc/self/task")) > 1 else 1)
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize(("count", "n"), [(5003, 6), (1001, 15), (301, 22), (67, 40), (7, 130)])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_result_depends_neither_on_threads_nor_on_the_matrixs_place(function, count, n):
    noise = np.random.default_rng(n).normal(size=(count, n, n)).astype(np.float32)
    a = noise @ noise.mT / n + np.eye(n, dtype=np.float32) / 2
    found = []
    for threads in (1, 3, 2):
        with threadpool_limits(threads):
            found.append(function(a))
    assert np.isfinite(found[0]).all()
    assert_array_equal(found[1], found[0])
    assert_array_equal(found[2], found[0])
    places = [0, count // 2, count - 1]
    assert_array_equal(found[1][places], [function(a[i]) for i in places])


@pytest.fixture
def without_lapack(monkeypatch):
    """As in an enclave."""
    monkeypatch.setattr(factorizations, "lapack_for", lambda n: None)


@pytest.mark.parametrize("name", [*FUNCTIONS, "wide_triangular"])
def test_threads_that_share_a_large_matrix_change_no_bit(name, without_lapack):
    function = FUNCTIONS.get(name, lambda a: gb.linalg.solve_triangular(a, a, lower=False))
    random, n = np.random.default_rng(0), 771
    a = random.standard_normal((2, n, n), np.float32) / n + np.eye(n, dtype=np.float32)
    if name not in ("cholesky", "solve_triangular", "wide_triangular"):
        a = np.ascontiguousarray(random.permutation(a, 1))
    with threadpool_limits(1):
        expected = function(a)
    assert np.isfinite(expected).all()
    with threadpool_limits(4):  # Enough to share each of the two.
        assert_array_equal(function(a), expected)
    with threadpool_limits(2):
        assert_array_equal(function(a[1]), expected[1])


@pytest.mark.parametrize("target", _native.targets, ids=lambda target: target.__name__)
def test_a_failure_in_any_strip_spoils_a_large_cholesky_factor_and_no_other(target):
    n, damages = 771, {(0, 0): -1, (400, 3): np.inf, (770, 200): np.nan, (770, 770): 0}
    a = np.tile(4 * np.eye(n, dtype=np.float32), (len(damages) + 1, 1, 1))
    for matrix, (place, value) in zip(a, damages.items(), strict=False):
        matrix[place] = value
    target.guarded.cholesky(a, lower := np.empty_like(a))
    assert np.isnan(lower[:-1]).all()
    assert_array_equal(lower[-1], a[-1] / 2)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_one_large_matrix_gets_several_threads():
    subprocess.run([sys.executable, "-c", SHARING], check=True, timeout=120)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_forked_child_gets_threads_of_its_own():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)
