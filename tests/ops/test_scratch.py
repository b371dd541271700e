"""What a kernel allocates stays within `Op.scratch`, and does not depend on any value."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import planning
import pytest
from kernel_cases import KERNELS, MATRIX_OPS
from support import ROOT

import glovebox as gb
from glovebox.core.types import FLOAT64, INT64, TensorType

# Python's small objects, and the allocator's rounding.
NOISE = 4096
SORTS_AND_SCANS = {"argsort", "sort", "lexsort", "segment_scan"}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Counted at malloc, which sees NumPy's sorts, LAPACK and the C++ core as well as arrays."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("allocations are counted by wrapping glibc's malloc")
    here, counter = Path(__file__).parent, tmp_path_factory.mktemp("scratch") / "counter.so"
    build = ["-O2", "-shared", "-fPIC", here / "count_allocations.c", "-o", counter]
    subprocess.run([os.environ.get("CC", "cc"), *build], check=True)
    settings = {"LD_PRELOAD": str(counter), "PYTHONMALLOC": "malloc"}
    settings["PYTHONPATH"] = str(ROOT / "tests")
    # A block from mmap would be rounded up to whole pages, or not, by what was freed before.
    settings["MALLOC_MMAP_MAX_"], settings["MALLOC_TRIM_THRESHOLD_"] = "0", str(1 << 28)
    command = [sys.executable, here / "measure_scratch.py", *KERNELS]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_counter_sees_the_buffer_of_numpys_stable_sort(report):
    in_order, out_of_order = report["control"]
    assert 800_000 <= in_order < 810_000
    assert out_of_order > in_order + 100_000


@pytest.mark.parametrize("name", sorted(KERNELS))
def test_the_bound_holds_and_is_near(report, name):
    for call in report[name]:
        most = max(peak for runs in call["runs"].values() for peak, _ in runs)
        assert most <= call["bound"], call
        if call["threads"] == 1:
            assert call["bound"] <= 2 * most + (3 << 19), call


@pytest.mark.parametrize("name", sorted(KERNELS))
def test_values_do_not_change_what_is_allocated(report, name):
    for call in report[name]:
        if name in MATRIX_OPS and call["core"] and call["threads"] > 1:
            continue  # How many threads hold their copies at once is a matter of timing.
        for runs in call["runs"].values():
            peaks, requested = zip(*runs, strict=True)
            assert max(peaks) - min(peaks) <= NOISE, call
            assert call["threads"] > 1 or len(set(requested)) == 1, call


@pytest.mark.parametrize("name", sorted(KERNELS.keys() - SORTS_AND_SCANS - {*MATRIX_OPS}))
def test_a_kernel_that_works_in_tiles_needs_little(report, name):
    assert max(call["bound"] for call in report[name] if "twin" not in call) < 5 << 19


def test_a_plan_needs_the_scratch_of_its_hungriest_call():
    x = np.zeros(1 << 20)
    program, _ = planning.record(lambda x: [gb.argsort(x), gb.argsort(-x), gb.erf(x)], [x])
    types = TensorType(x.shape, INT64), TensorType(x.shape, FLOAT64)
    with planning.machine():
        assert planning.plan(program).scratch == KERNELS["argsort"](0).scratch(*types) > x.nbytes


def test_a_native_training_step_needs_no_scratch():
    def step(x, w, v):
        return gb.grad(gb.mean(gb.square(gb.nn.sigmoid(gb.nn.relu(x @ w) @ v))), [w, v])

    arrays = [np.zeros(shape, np.float32) for shape in ((512, 300), (300, 200), (200, 1))]
    with planning.machine():
        assert planning.plan(planning.record(step, arrays)[0]).scratch == 0
