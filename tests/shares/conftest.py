import contextlib

import numpy as np
import pytest
from crew import Spy, keys, serving
from planning import TARGETS, machine

from glovebox.enclave.shares import numpy_passes, passes


@pytest.fixture(params=[*TARGETS, "numpy"])
def target(request, monkeypatch):
    """Shares made in this process use one instruction set's passes, or those without the core."""
    monkeypatch.setattr(passes, "kernels", TARGETS.get(request.param, numpy_passes))
    with machine(TARGETS.get(request.param)), np.errstate(all="ignore"):
        yield


@pytest.fixture(scope="package")
def spies(tmp_path_factory):
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        found = [stack.enter_context(Spy(tmp_path_factory.mktemp("worker"))) for _ in range(3)]
        patch.undo()
        yield found


@pytest.fixture
def workers(spies):
    """Three honest workers, which record what they are sent."""
    for spy in spies:
        spy.act("record")
        spy.seen()
    return spies


@pytest.fixture(scope="package")
def hub(spies):
    """An enclave with those workers. No test gets one of them banned here."""
    with serving([spy.address for spy in spies]) as server:
        yield server


@pytest.fixture
def away(hub, workers):
    with hub.connect() as box:
        yield box


@pytest.fixture
def lend(owner, hub, away, workers):
    """An array as a labelled Secret, under an open grant that names these workers, or all."""

    def call(values, named=workers):
        return owner.lend({"x": values}, away, hub, open=True, workers=keys(named))["x"]

    return call
