"""The C++ core divides a batch among its threads, and that never changes a result."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

import glovebox as gb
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


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_forked_child_gets_threads_of_its_own():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)
