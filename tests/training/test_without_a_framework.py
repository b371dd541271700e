"""`training/` serves a model that no framework has a part in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize("check", ["streamed", "checkpointed", "private"])
def test_a_linear_model_trains_in_a_process_that_imports_no_framework(check, tmp_path):
    done = subprocess.run(
        [sys.executable, HERE / "linear_model.py", check, tmp_path],
        env={**os.environ, "PYTHONPATH": str(HERE.parent)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "frameworks: []\n"), done.stderr
