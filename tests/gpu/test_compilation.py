"""The kernels compile for a GPU, with the options that a launch would use."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from glovebox.linalg.gpu import kernels


def test_the_source_needs_no_headers():
    assert not re.search(r"#\s*include", kernels.source())  # NVRTC has none.


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("n", "dtype", "invert"),
    [(3, "f4", False), (32, "f8", True), (33, "f4", True), (128, "f8", False), (512, "f4", True)],
)
def test_nvcc_compiles_without_warnings_or_spills(tmp_path, n, dtype, invert):
    plan = kernels.launch_config(n, np.dtype(dtype), invert)
    (tmp_path / "invert.cu").write_text(kernels.source())
    flags = ["-cubin", "-arch=sm_90", "-Xptxas=-v", "-Werror=all-warnings", *plan.options]
    done = subprocess.run(
        ["nvcc", *flags, "invert.cu"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert plan.name in done.stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores)", done.stderr)) == {"0"}
