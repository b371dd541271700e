"""Two connections that race with one grant get no more than one would."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from leaks.canary_run import serve

import glovebox as gb

# The closest race: both calls have found the budget whole before either of them debits it.
IN_STEP = """
import threading
from glovebox.enclave import policy
both, affordable = threading.Barrier(2), policy.affordable
policy.affordable = lambda *args: (affordable(*args), both.wait(60))[0]
"""
PRIVACY = gb.Privacy(0.75, 1e-6)


def test_of_two_calls_that_both_found_enough_budget_only_one_is_answered(owner):
    sealed = owner.seal({"x": np.arange(40.0)})
    with serve(IN_STEP) as server, server.connect() as one, server.connect() as other:
        grant = owner.grant(sealed, server, epsilon=1, delta=1e-5)
        tables = [box.load(sealed, grant=grant) for box in (one, other)]
        with ThreadPoolExecutor(2) as threads:
            calls = [threads.submit(x.mean, privacy=PRIVACY, ranges={"x": (0, 40)}) for x in tables]
        answered, refused = sorted(calls, key=lambda call: call.exception() is not None)
        assert np.isfinite(answered.result().loc["mean", "x"])
        with pytest.raises(gb.PolicyError, match=r"grant has 0\.25 and"):
            refused.result()
        assert [table.budget.epsilon for table in tables] == [0.25, 0.25]
