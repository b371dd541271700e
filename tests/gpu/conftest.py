import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from glovebox.linalg import gpu

stand_in = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("stand_in.py"))))


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("running the kernels on the CPU needs Linux and g++")
    return stand_in.Compiler(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def cupy(compiler, monkeypatch):
    """The stand-in, installed as CuPy."""
    monkeypatch.setitem(sys.modules, "cupy", stand_in.make(compiler))
    monkeypatch.setattr(gpu.exchange, "_held", [])
    return sys.modules["cupy"]


@pytest.fixture
def run(cupy):
    """Calls a function by name, from NumPy arrays to NumPy arrays. Operands must not change."""

    def call(name, *operands, **options):
        before = [x.copy() for x in operands]
        with np.errstate(all="ignore"):  # A GPU has no floating-point warnings.
            found = getattr(gpu, name)(*map(cupy.asarray, operands), **options)
        assert all(map(np.array_equal, operands, before, [True] * len(before)))
        return tuple(x.get() for x in found) if isinstance(found, tuple) else found.get()

    return call
