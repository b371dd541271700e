"""The enclave's side of a shared product executes the same instructions for any operands."""

from unittest import mock

import numpy as np
import planning
import pytest
from timing import tracer
from timing_cases import CLASSES, filled
from timing_requests import share

from glovebox.core.types import FLOAT32, TensorType
from glovebox.enclave import executor
from glovebox.enclave.executor import allocate
from glovebox.enclave.shares import numpy_passes, outliers, passes

ROWS, TERMS, COLUMNS = 21, 139, 19


def job(function, order):
    """Of a, b and a result, which all lie in memory in this order."""
    shapes = (ROWS, TERMS), (TERMS, COLUMNS), (ROWS, COLUMNS)
    types = [TensorType(shape[:: 1 if order == "C" else -1], FLOAT32) for shape in shapes]
    random = np.random.default_rng(0)
    variants = {kind: [filled(kind, type, random) for type in types] for kind in CLASSES}
    buffers = [x.copy() for x in variants["ordinary"]]
    operands = [x if order == "C" else x.T for x in buffers]
    with np.errstate(all="ignore"):
        function(*operands)

    def call():
        with np.errstate(all="ignore"):
            function(*operands)

    return tracer.Job(f"in order {order}", call, buffers, variants)


@pytest.fixture(params=planning.TARGETS)
def target(request, monkeypatch):
    monkeypatch.setattr(passes, "kernels", planning.TARGETS[request.param])
    with planning.machine(passes.kernels), mock.patch.object(executor, "allocate", allocate):
        yield


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("parts", [2, 3])
def test_a_shared_tile(parts):
    jobs = [job(lambda a, b, out: share(a, b, parts, out), order) for order in "CF"]
    tracer.expect_none(tracer.differences(jobs))


@pytest.mark.usefixtures("target")
def test_a_tile_that_the_enclave_computes_after_all():
    tracer.expect_none(tracer.differences([job(outliers.multiply, order) for order in "CF"]))


def test_the_check_flags_numpys_passes(monkeypatch):
    monkeypatch.setattr(passes, "kernels", numpy_passes)
    assert tracer.differences([job(lambda a, b, _: outliers.choose(a, np.ones(TERMS)), "C")])
