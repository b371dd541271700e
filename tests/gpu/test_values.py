"""Results of the real kernels and glue, on the CPU. Most checks are those that a GPU gets too."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from glovebox.linalg import gpu

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_linalg.py"
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
both_dtypes = pytest.mark.parametrize("dtype", script.DTYPES)


@both_dtypes
@pytest.mark.parametrize("check", ["known_values", "empty_shapes", "broadcasting"])
def test_cases(run, dtype, check):
    getattr(script, f"check_{check}")(run, dtype)


@both_dtypes
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129])
def test_each_side_of_every_size_boundary(run, cupy, dtype, n):
    script.check_inversion(run, dtype, 131 if n <= 17 else 5 if n == 32 else 2, n)
    kernels = {"invert_in_registers"} if n <= 32 else {"invert_in_shared"} if n <= 128 else set()
    assert {name for name, *_ in cupy.launches} == kernels


@both_dtypes
@pytest.mark.parametrize("n", [1, 4, 33, 129])
def test_the_other_functions(run, dtype, n):
    script.check_other_functions(run, dtype, 3, n)


@both_dtypes
@pytest.mark.parametrize("n", [4, 33, 129])
def test_a_bad_matrix_spoils_only_itself(run, dtype, n):
    script.check_bad_matrices(run, dtype, n)


@both_dtypes
@pytest.mark.parametrize("n", [2, 5, 32, 33])
def test_equal_rows_are_exactly_singular(run, dtype, n):
    script.check_equal_rows(run, dtype, n)


@pytest.mark.parametrize("count", script.COUNTS)
def test_large_counts(run, count):
    a = script.well_conditioned(count, 2, np.float32)
    logdet, inverse = run("logdet_inverse", a)
    script.assert_close(logdet, np.linalg.slogdet(a.astype(float))[1], np.float32)
    script.assert_close(inverse, np.linalg.inv(a.astype(float)), np.float32)


@pytest.mark.parametrize("shared_limit", [0])
def test_cublas_gets_long_batches_in_pieces(run, monkeypatch):
    monkeypatch.setattr(gpu.vendor, "MAX_BATCH", 4)
    script.check_inversion(run, np.float32, 9, 3)
    script.check_other_functions(run, np.float32, 9, 3)


@pytest.mark.parametrize("shared_limit", [48 * 1024])
def test_a_device_with_less_shared_memory_turns_to_cublas_sooner(run, cupy):
    script.check_inversion(run, np.float64, 1, 78)
    assert not cupy.launches
    script.check_inversion(run, np.float64, 1, 77)
    assert cupy.launches


def test_any_strides(cupy):
    script.check_strides(cupy)
    a = script.well_conditioned(1, 5, np.float64)
    repeated = cupy.broadcast_to(a, (2, 3, 5, 5))
    script.assert_close(gpu.inv(repeated).get(), np.linalg.inv(repeated.get()), np.float64)


@both_dtypes
@pytest.mark.parametrize("n", [4, 16, 32, 100])
@pytest.mark.parametrize("hard", [False, True])
def test_errors_are_within_ten_times_lapacks(run, dtype, hard, n):
    script.check_accuracy(run, dtype, hard, n)


@both_dtypes
@pytest.mark.parametrize("n", [3, 32, 100])
def test_the_pivot_is_found_in_any_row(run, dtype, n):
    script.check_pivoting(run, dtype, n)
