"""What a private call or run releases is the same, to the bit, whatever the enclave did before."""

import numpy as np
import pytest
from leaks.canary_run import serve
from privately import Sums

import glovebox as gb
from glovebox.training.measurements import KeyedSum, PrivateCall

# Every enclave then draws the same samples and the same noise.
SAME_DRAWS = """
from glovebox.enclave.dp import noise, sampling
from glovebox.enclave.randomness import Generator
noise.Generator = sampling.Generator = lambda: Generator(bytes(32))
"""
# An odd number, so that a microbatch has padding.
ROWS = 301
PRIVACY = gb.Privacy(8, 1e-6, 1)


@pytest.fixture(scope="module")
def servers():
    with serve(SAME_DRAWS) as fresh, serve(SAME_DRAWS) as used:
        yield fresh, used


def cells(low):
    """A person has three rows."""
    random = np.random.default_rng(low)
    x, keys = random.uniform(low, low + 1, (ROWS, 3)), random.integers(-1, 200, ROWS)
    return {"x": x.astype("f4"), "y": x[:, 0].copy(), "key": keys, "who": np.arange(ROWS) // 3}


def released(box, table):
    x, y, key = table["x"], table["y"], table["key"]
    with PrivateCall(box._runtime, PRIVACY) as call:
        # The second and third of these find the plan that an earlier one left.
        sums = [KeyedSum(y), KeyedSum(x, key, 4), KeyedSum(y, key, 200)]
        found = [noisy.values for _ in range(3) for noisy in call.measure(sums, 1 / 3)]
    run = Sums(box, [x], lambda row: [row], PRIVACY, rate=0.3, steps=2)
    return [values.tobytes() for values in (*found, *run.step(), *run.step())]


@pytest.mark.parametrize("unit", [{}, {"person": "who", "max_rows": 3}], ids=["row", "person"])
def test_no_release_shows_what_another_table_left_behind(owner, servers, unit):
    (fresh, used), policy = servers, {"epsilon": 16, "delta": 2e-6, **unit}
    with fresh.connect() as box:
        expected = released(box, owner.lend(cells(0), box, fresh, **policy))
    with used.connect() as box:
        marked = released(box, owner.lend(cells(1234), box, used, **policy))
        assert released(box, owner.lend(cells(0), box, used, **policy)) == expected != marked
