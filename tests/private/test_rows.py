"""However rows are fetched, each step gets those that were sampled for it, and no others."""

import tracemalloc

import numpy as np
import pytest
from private_runs import advance, paid, table

import glovebox as gb
from glovebox.enclave.dp import rows as row_source
from glovebox.enclave.dp import sampling
from glovebox.enclave.executor import Frame
from glovebox.enclave.stopping import Stopped

ROWS = np.arange(3000)[:100:-1].copy()
# The table's width, the rate, and the enclave's memory.
RUNS = {
    "many steps at once": (4, 0.2, 1 << 28),
    "a few steps at once": (4, 0.05, 1 << 20),
    "a table too large to copy": (60, 0.02, 1 << 21),
    "a batch too large to fetch": (60, 0.6, 1 << 21),
    "every row": (4, 1.0, 1 << 19),
}


def narrow(weights, index, *columns):
    """Its features take less room than its columns."""
    total = sum(gb.sum(x.astype("float64")) for x in columns) * gb.sum(index % 7)
    return [weights * total.astype("float32"), total]


def wide(weights, index, *columns):
    """Nothing that its steps need is the same in all of them, except the columns."""
    one = (weights[0, 0] * -1).astype("float64")
    total = sum(gb.sum(gb.where(one > 0, x, x).astype("float64")) for x in columns)
    return [weights * total.astype("float32"), total * gb.sum(index % 7)]


@pytest.fixture
def drawn(monkeypatch):
    """The batches that samplers draw, in order."""
    found, draw = [], sampling.Sampler.draw

    def recorded(*args):
        found.extend(batches := draw(*args))
        return batches

    monkeypatch.setattr(sampling.Sampler, "draw", recorded)
    monkeypatch.setattr(row_source, "_MIN_SLOTS", 1000)
    return found


def expected(columns, batches):
    indices = np.concatenate([batch[batch >= 0] for batch in batches])
    return sum((x[ROWS[indices]].astype(float).T * (indices % 7)).sum() for x in columns)


@pytest.mark.parametrize("allow_timing", [False, True])
@pytest.mark.parametrize("program", [narrow, wide])
@pytest.mark.parametrize("name", RUNS)
def test_each_step_sums_its_own_batch(drawn, name, program, allow_timing):
    (width, rate, memory), done = RUNS[name], 0
    columns = table(3000, width)
    mechanism = paid(program, columns, ROWS, rate, 60, memory, allow_timing=allow_timing)
    for steps in 1, 17, 2, 20:
        (total,) = advance(mechanism, steps)
        assert total == pytest.approx(expected(columns, drawn[done : done + steps]), rel=1e-12)
        done += steps


def test_a_step_that_is_stopped_leaves_no_rows_to_the_next(drawn, monkeypatch):
    columns = table(3000, 60)
    mechanism = paid(wide, columns, ROWS, 0.6, 9, 1 << 21)
    assert mechanism._slots > 2 * mechanism._sum.rows
    carry = Frame.carry
    monkeypatch.setattr(Frame, "carry", lambda frame: mechanism.stop.set())
    with pytest.raises(Stopped):
        advance(mechanism, 1)
    monkeypatch.setattr(Frame, "carry", carry)
    mechanism.stop.clear()
    assert advance(mechanism, 1)[0] == pytest.approx(expected(columns, drawn[1:2]), rel=1e-12)


@pytest.mark.parametrize("name", RUNS)
def test_the_steps_take_no_more_memory_than_their_scratch(name):
    width, rate, memory = RUNS[name]
    mechanism = paid(narrow, table(3000, width), ROWS, rate, 60, memory)
    tracemalloc.start()
    advance(mechanism, 30)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mechanism.scratch + (40 << 10), "beside Python's own objects"
