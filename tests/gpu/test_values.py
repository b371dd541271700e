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
BOUNDARIES = (1, 2, 4, 8, 16, 32, 40, 48, 64, 96, 100, 128, 160, 192, 224)


@both_dtypes
@pytest.mark.parametrize("check", ["known_values", "empty_shapes", "broadcasting"])
def test_cases(run, dtype, check):
    getattr(script, f"check_{check}")(run, dtype)


@both_dtypes
@pytest.mark.parametrize("n", sorted({256, *BOUNDARIES, *(n + 1 for n in BOUNDARIES)}))
def test_each_side_of_every_size_boundary(run, cupy, dtype, n):
    script.check_inversion(run, dtype, 131 if n <= 17 else 5 if n == 32 else 2, n)
    in_block = 224 if dtype == np.float32 else 128
    first = "invert_in_warp" if n <= 32 else "invert_in_block" if n <= in_block else "factor_panel"
    assert cupy.launches[0][0] == first


@pytest.mark.parametrize(("dtype", "n"), [(np.float32, 513), (np.float64, 1025)])
def test_the_panels_of_large_matrices(run, monkeypatch, dtype, n):
    """Several rows to a thread, and narrower panels. The kernels take any smaller size too."""
    chosen = gpu.kernels.launch_config(n, np.dtype(dtype), True)
    monkeypatch.setattr(gpu.kernels, "launch_config", lambda *_: chosen)
    script.check_inversion(run, dtype, 1, chosen.threads + 9)
    script.check_scaled_rows(run, dtype, chosen.threads + 9)


@both_dtypes
@pytest.mark.parametrize("n", [1, 4, 33, 129])
def test_the_other_functions(run, dtype, n):
    script.check_other_functions(run, dtype, 3, n)


@both_dtypes
@pytest.mark.parametrize("n", [4, 33, 129, 200, 230])
def test_a_bad_matrix_spoils_only_itself(run, dtype, n):
    script.check_bad_matrices(run, dtype, n)


@both_dtypes
@pytest.mark.parametrize("n", [2, 5, 32, 33, 200, 230])
def test_equal_rows_are_exactly_singular(run, dtype, n):
    script.check_equal_rows(run, dtype, n)


@both_dtypes
@pytest.mark.parametrize("n", [4, 33, 230])
def test_rows_a_power_of_two_apart_are_exactly_singular(run, dtype, n):
    script.check_scaled_rows(run, dtype, n)


@both_dtypes
def test_a_panel_rounds_each_entry_once(run, dtype):
    script.check_small_updates(run, dtype, 230)


@pytest.mark.parametrize("count", script.COUNTS)
def test_large_counts(run, count):
    a = script.well_conditioned(count, 2, np.float32)
    logdet, inverse = run("logdet_inverse", a)
    script.assert_close(logdet, np.linalg.slogdet(a.astype(float))[1], np.float32)
    script.assert_close(inverse, np.linalg.inv(a.astype(float)), np.float32)


@pytest.fixture
def without_kernels(monkeypatch):
    """Every size takes the route of those that are too large for the kernels."""
    monkeypatch.setattr(gpu.kernels, "launch_config", lambda *_: None)


def test_cublas_gets_long_batches_in_pieces(run, without_kernels, monkeypatch):
    monkeypatch.setattr(gpu.vendor, "MAX_BATCH", 4)
    script.check_inversion(run, np.float32, 9, 3)
    script.check_other_functions(run, np.float32, 9, 3)


@both_dtypes
def test_cublas_gives_the_same_values(run, cupy, without_kernels, dtype):
    script.check_known_values(run, dtype)
    script.check_inversion(run, dtype, 2, 129)
    script.check_bad_matrices(run, dtype, 129)
    assert not cupy.launches


@both_dtypes
def test_every_plan_fits_any_device(dtype):
    largest = gpu.kernels.MAX_IN_PANELS
    plans = [gpu.kernels.launch_config(n, np.dtype(dtype), True) for n in range(1, largest + 2)]
    assert plans.pop() is None
    assert max(plan.shared_bytes for plan in plans) <= 48 * 1024
    assert max(plan.threads for plan in plans) <= 512


def test_any_strides(cupy):
    script.check_strides(cupy)
    a = script.well_conditioned(1, 5, np.float64)
    repeated = cupy.broadcast_to(a, (2, 3, 5, 5))
    script.assert_close(gpu.inv(repeated).get(), np.linalg.inv(repeated.get()), np.float64)


@both_dtypes
@pytest.mark.parametrize("n", script.ACCURACY_SIZES)
@pytest.mark.parametrize("hard", [False, True])
def test_errors_are_within_ten_times_lapacks(run, dtype, hard, n):
    script.check_accuracy(run, dtype, hard, n)


@both_dtypes
@pytest.mark.parametrize("n", [3, 32, 100, 200, 230])
def test_the_pivot_is_found_in_any_row(run, dtype, n):
    script.check_pivoting(run, dtype, n)
