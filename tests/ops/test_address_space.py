"""Near a limit on its address space, whether an enclave fails does not depend on cells."""

import resource
import sys
from pathlib import Path

import numpy as np
import pytest
from support import Served

import glovebox as gb

# Sorting SIDE**2 values takes two arrays of 33 MiB. NumPy's merge buffer would take 16 MiB more.
SIDE = 2080
HEADROOM_MIB = (44, 71, 120)


def sort_within(headroom, served, box, table):
    """How an argsort ends with that many MiB to spare, and the values that it made."""
    values = table["x"].reshape(SIDE)
    values = box.compute((values[:, None] * SIDE + values).reshape(-1))
    process = served.process.pid
    used = int(Path(f"/proc/{process}/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.prlimit(process, resource.RLIMIT_AS)
    resource.prlimit(process, resource.RLIMIT_AS, (used + (headroom << 20), before[1]))
    try:
        return "sorted", values, box.compute(gb.argsort(values))
    except gb.EnclaveError as error:
        return "void" if "void" in str(error) else "refused", values, None
    finally:
        resource.prlimit(process, resource.RLIMIT_AS, before)


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the limit of a running process")
def test_the_order_of_cells_does_not_decide_whether_a_grant_becomes_void(owner):
    outcomes = []
    for order in (np.arange(SIDE), np.random.default_rng(0).permutation(SIDE)):
        with Served("--memory", "1G") as served, served.connect() as box:
            tables = [owner.lend({"x": order}, box, served) for _ in HEADROOM_MIB]
            # Every value is kept, so that nothing is freed while a limit is set.
            tries = zip(HEADROOM_MIB, tables, strict=True)
            kept = [sort_within(room, served, box, table) for room, table in tries]
            outcomes.append([outcome for outcome, *_ in kept])
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][0] == "refused"
    assert outcomes[0][-1] == "sorted"
    assert "void" not in outcomes[0]
