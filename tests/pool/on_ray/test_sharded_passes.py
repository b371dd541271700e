"""Sharded passes through real actors, with the lead's enclave killed in the middle of one."""

import os
import signal

import numpy as np
from pool_scoring import customers, exported, frame_of

import glovebox as gb
from glovebox.host import runtime_of
from glovebox.rows.sharding.costs import always_shard
from glovebox.rows.sharding.jobs import run_shard
from glovebox.trees.sharding.jobs import sweep_shard


def test_killing_the_lead_during_scoring_changes_no_score(new_pool, owner, monkeypatch):
    pool, columns = new_pool(2), customers(4000)
    table = pool.load(owner.seal(columns, id="who"), key=owner.key, shared=False)
    weights = np.linspace(-1, 1, columns["x"].shape[1], dtype=np.float32)
    values = {"score": table["x"] @ weights, "older": table["age"] + 1}
    team, lead, ranks = runtime_of(pool).team, pool.members[0], []
    submit = team.submit

    def submit_and_kill(rank, job, *args):
        if job is run_shard:
            ranks.append(rank)
            if len(ranks) == 4 + 3:  # The second export's third shard.
                os.kill(lead.pid, signal.SIGKILL)
        return submit(rank, job, *args)

    monkeypatch.setattr(team, "submit", submit_and_kill)
    with always_shard():
        undisturbed = exported(pool, owner, values)
        assert sorted(set(ranks)) == [0, 1]
        assert not team.lost
        found = exported(pool, owner, values)
        means = pool.decrypt(table.groupby("job")["pay"].mean())
    assert [member.alive for member in pool.members] == [False, True]
    np.testing.assert_equal(found, undisturbed)
    np.testing.assert_allclose(found["score"], columns["x"] @ weights, atol=1e-5)
    np.testing.assert_allclose(means["pay"], frame_of(columns).groupby("job")["pay"].mean())


def test_killing_the_leads_actor_during_a_fit_of_trees_changes_no_score(
    new_pool, owner, monkeypatch
):
    pool, x = new_pool(2), customers(500)["x"][:, :3]
    table = pool.load(owner.seal({"x": x, "y": x[:, 0] > x[:, 1]}), key=owner.key)
    team, lead, ranks = runtime_of(pool).team, pool.members[0], []
    submit = team.submit

    def submit_and_kill(rank, job, *args):
        if job is sweep_shard:
            ranks.append(rank)
            if len(ranks) == 14 + 9:  # In the second tree of the second fit.
                os.kill(lead.actor_pid, signal.SIGKILL)
        return submit(rank, job, *args)

    def scores():
        trees = gb.trees.BoostingClassifier(n_estimators=3, max_depth=2, max_bins=8)
        with always_shard():
            trees.fit(table["x"], table["y"])
        return pool.decrypt(trees.predict_proba(table["x"]))

    monkeypatch.setattr(team, "submit", submit_and_kill)
    undisturbed = scores()
    assert ranks == [0, 1] * 7
    np.testing.assert_array_equal(scores(), undisturbed)
    assert [member.alive for member in pool.members] == [False, True]
    assert np.mean(undisturbed.argmax(1) == (x[:, 0] > x[:, 1])) > 0.8
