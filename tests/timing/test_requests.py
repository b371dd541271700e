"""A whole request executes the same instructions and touches the same addresses on any cells."""

import numpy as np
import pytest
import timing_requests
from timing import tracer
from timing_cases import CLASSES
from timing_requests import TRIALS, WITHOUT_CELLS

from glovebox.wire.requests import REQUESTS


def job(name, rows, guarded=True):
    # A rehearsal imports all that is needed. It has its own session, so a first call is traced.
    rehearsal = timing_requests.trial(name, rows, guarded)
    rehearsal.before(), rehearsal.call()
    call, buffers, make, before = timing_requests.trial(name, rows, guarded)
    before()
    variants = {kind: make(kind, np.random.default_rng(1)) for kind in CLASSES}
    return tracer.Job(f"{name} of {rows} rows", call, buffers, variants)


@pytest.mark.parametrize("name", TRIALS)
def test_a_request(name):
    tracer.expect_none(tracer.differences([job(name, 37), job(name, 1500)]))


def test_every_kind_of_request_is_traced_or_touches_no_cell():
    traced = {name.split()[0] for name in TRIALS}
    assert sorted([*traced, *WITHOUT_CELLS]) == sorted(REQUESTS)


@pytest.mark.parametrize("name", ["run", "measure_rows"])
def test_a_request_that_allows_timing_is_flagged(name):
    assert tracer.differences([job(name, 37, guarded=False)])
