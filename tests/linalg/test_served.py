"""Pivoting in a served enclave, which flushes denormals, on a heap that a table has been in."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import Served

from glovebox import linalg
from glovebox.primitives.numpy_kernels.linalg import LAPACK_SIZE


@pytest.fixture
def enclave(owner):
    """A server of its own, as a fault here would take it down, and a table's column in it."""
    with Served() as server, server.connect() as box:
        yield box, owner.lend({"pay": np.full(40_000, 1234.5)}, box, server)["pay"]


@pytest.mark.parametrize("n", [48, 160])
def test_the_determinant_of_an_identity_whose_last_entry_is_zero(enclave, n):
    box, cells = enclave
    a = np.diag(np.float32([1] * (n - 1) + [0]))
    for size in np.geomspace(200, 40_000, 30).astype(int):
        box.compute([cells[:size].astype("float32") * factor for factor in range(1, 9)])
        assert box.decrypt(linalg.det(box.encrypt(a))) == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_inverse_of_zeros_is_nan(enclave, dtype):
    box, _ = enclave
    for n in (129, 33, 257):
        found = box.decrypt(linalg.inv(box.encrypt(np.zeros((n, n), dtype))))
        assert_array_equal(found, np.full((n, n), np.nan, dtype), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_largest_and_the_smallest_normal_number_can_be_pivots(enclave, dtype):
    box, _ = enclave
    limits = np.finfo(dtype)
    for pivot in (limits.max, limits.tiny):
        a = np.eye(48, dtype=dtype)[::-1].copy()
        a[-1, 0] = pivot
        a[0, 0] = np.nextafter(limits.tiny, 0)  # The enclave takes this for zero.
        sign, log = box.decrypt(linalg.slogdet(box.encrypt(a)))
        assert sign == 1
        assert_allclose(log, np.log(pivot), rtol=1e-6)


def test_a_matrix_that_the_host_would_give_to_lapack(box):
    random, n = np.random.default_rng(0), LAPACK_SIZE + 3
    a, b = random.normal(size=(n, n)) / n + np.eye(n), random.normal(size=(n, 2))
    shuffled, square = random.permutation(a), a @ a.T

    def results(put):
        x = put(shuffled)
        found = [linalg.inv(x), linalg.det(x), linalg.solve(x, b), linalg.cholesky(put(square))]
        return [*found, linalg.solve_triangular(put(a), b, lower=True)]

    for ours, lapacks in zip(box.decrypt(results(box.encrypt)), results(np.array), strict=True):
        assert_allclose(ours, lapacks, rtol=1e-9, atol=1e-12)
