"""Jobs on members, as Ray carries them."""

import numpy as np
import pool_jobs as jobs
import pytest
from support import people

import glovebox as gb
from glovebox.client.team import team_of
from glovebox.host import runtime_of

SHARDS = [range(start, start + 100) for start in range(0, 1000, 100)]


@pytest.fixture
def team(pool):
    return runtime_of(pool).team


@pytest.mark.parametrize("shared", [True, False])
def test_members_read_their_rows_and_pass_on_sealed_results(pool, owner, shared):
    rows = people(1000)
    table = pool.load(sealed := owner.seal(rows), key=owner.key, shared=shared)
    sealed.unlink()
    team, digest = team_of(runtime_of(pool)), jobs.digest_of(table["hours"])
    found = [jobs.opened(pool, parcel) for parcel in team.map(jobs.sum_rows, SHARDS, digest, 1)]
    np.testing.assert_allclose(found, rows["hours"].reshape(10, 100).sum(1), rtol=1e-5)
    halves = [team.submit(r, jobs.sum_rows, range(r, 1000, 2), digest, 0) for r in (0, 1)]
    assert jobs.opened(pool, team.result(team.submit(1, jobs.add_up, halves))) == rows["age"].sum()


def test_an_error_in_a_job_keeps_its_class_and_costs_no_member(pool, team):
    failed = team.submit(0, jobs.fail, gb.PolicyError("not allowed"))
    for ticket in failed, team.submit(1, jobs.echo, failed):
        with pytest.raises(gb.PolicyError, match=r"^not allowed$"):
            team.wait([ticket])
    assert team.everywhere(jobs.rank_of) == {0: 0, 1: 1}


def test_jobs_run_in_order_and_keep_state_within_a_scope(team):
    with team.scope() as name:
        for value in range(50):
            team.submit(1, jobs.remember, name, team.put(value) if value % 2 == 0 else value)
        assert team.everywhere(jobs.state_of) == {0: {}, 1: {name: 49}}
    assert team.everywhere(jobs.state_of) == {0: {}, 1: {}}
