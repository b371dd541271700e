"""Pivoting in a served enclave, which flushes denormals, on a heap that a table has been in."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import Served

from glovebox import linalg


@pytest.fixture
def used(owner):
    """A server of its own, as a fault here would take it down."""
    with Served() as server, server.connect() as box:
        cells = owner.lend({"pay": np.full(40_000, 1234.5)}, box, server)["pay"].astype("float32")
        for size in (500, 3000, 40_000):
            box.compute([cells[:size] * 1, cells[:size] + 0])
        yield box


@pytest.mark.parametrize("n", [48, 160])
def test_the_determinant_of_an_identity_whose_last_entry_is_zero(used, n):
    a = np.diag(np.float32([1] * (n - 1) + [0]))
    for _ in range(20):
        assert used.decrypt(linalg.det(used.encrypt(a))) == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_inverse_of_zeros_is_nan(used, dtype):
    for n in (129, 33, 257):
        found = used.decrypt(linalg.inv(used.encrypt(np.zeros((n, n), dtype))))
        assert_array_equal(found, np.full((n, n), np.nan, dtype), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_largest_and_the_smallest_normal_number_can_be_pivots(used, dtype):
    limits = np.finfo(dtype)
    for pivot in (limits.max, limits.tiny):
        a = np.eye(48, dtype=dtype)[::-1].copy()
        a[-1, 0] = pivot
        a[0, 0] = np.nextafter(limits.tiny, 0)  # The enclave takes this for zero.
        sign, log = used.decrypt(linalg.slogdet(used.encrypt(a)))
        assert sign == 1
        assert_allclose(log, np.log(pivot), rtol=1e-6)
