"""Measures a lower bound on epsilon, by telling tables with and without a planted row apart."""

import numpy as np
import pytest
from privately import Sums, without
from scipy import stats
from support import Served

import glovebox as gb
from glovebox.sealed.files import read_header, read_owner_key
from glovebox.sealed.grant import Policy
from glovebox.sealed.owner_grant import seal_grant

EPSILON, DELTA, RATE, STEPS = 2.0, 1e-5, 0.9, 2


def observe(owner, box, planted, trials):
    """What a host that looks for the row sees, each time spending all of a fresh grant."""
    x = np.zeros((20, 2), "f4")
    x[1:, 0], x[0, 1] = 0.5, 1000 * planted
    sealed, grant, scores = owner.seal({"x": x}), owner.path(), []
    with open(sealed, "rb") as stream:
        key = read_owner_key(owner.key).table_key(read_header(stream).tables[0])
    policy, privacy = Policy(epsilon=EPSILON, delta=DELTA), gb.Privacy(EPSILON, DELTA, 1)
    for _ in range(trials):
        grant.write_bytes(seal_grant(key, policy, box._session.connection.grant_key))
        table = box.load(sealed, grant=grant)
        run = Sums(box, [table["x"]], lambda row: [row], privacy, RATE, STEPS)
        scores.append(sum(run.step()[0][0, 1] for _ in range(STEPS)))
    assert table.budget.epsilon == 0
    return np.array(scores)


def audit(owner, served, trials):
    """By Clopper and Pearson's intervals, at 99.9% over all the thresholds that are tried."""
    with served.connect() as box:
        absent, present = (observe(owner, box, planted, trials) for planted in (False, True))
    thresholds, bounds = (0.5, 2, 4, 8, 100), [0]
    doubt = 0.001 / (2 * len(thresholds))
    for threshold in thresholds:
        hits, alarms = (present > threshold).sum(), (absent > threshold).sum()
        least = stats.beta.ppf(doubt, hits, trials - hits + 1) if hits else 0
        most = stats.beta.ppf(1 - doubt, alarms + 1, trials - alarms) if alarms < trials else 1
        bounds.append(np.log(max(least - DELTA, 1e-9) / most))
    return max(bounds), present.mean() - absent.mean()


def test_the_audit_finds_no_more_than_was_granted(owner, served):
    found, shift = audit(owner, served, 250)
    assert found <= EPSILON
    assert shift == pytest.approx(RATE * STEPS, abs=1.7), "the row was not there to be found"


@pytest.mark.parametrize("part", ["clipping", "noise"])
def test_the_audit_flags_a_build_without(owner, part):
    with Served(command=without(part)) as served:
        assert audit(owner, served, 120)[0] > EPSILON
