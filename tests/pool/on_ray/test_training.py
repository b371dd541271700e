"""Data-parallel steps, with their messages in Ray's object store."""

import os
import signal

import numpy as np
from pool_training import columns, trained

import glovebox as gb
from glovebox.host import runtime_of
from glovebox.training.parallel import jobs


def test_killing_the_lead_changes_no_bit_of_twenty_steps(new_pool, owner):
    pool, data, options = new_pool(2), columns(19 * 8 + 3), {"size": 8, "shuffle": True}
    table, lead = pool.load(owner.seal(data), key=owner.key, shared=False), pool.members[0]
    undisturbed = trained(pool, table, **options)

    team = runtime_of(pool).team
    submit = team.submit

    def submit_and_kill(rank, job, *args):
        """While the eighth step's jobs are handed out."""
        if job is jobs.run_stage and (rank, *args[1:3]) == (0, 7, 1):
            os.kill(lead.pid, signal.SIGKILL)
        return submit(rank, job, *args)

    team.submit = submit_and_kill
    found = trained(pool, table, **options)
    np.testing.assert_array_equal(found, undisturbed)
    assert [member.alive for member in pool.members] == [False, True]
    with gb.Enclave() as box:
        np.testing.assert_allclose(found, trained(box, owner.lend(data, box), **options), 0, 1e-5)
