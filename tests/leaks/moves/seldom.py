"""What the random moves reach too seldom to be sure of."""

import numpy as np
from leaks.moves.common import rare
from leaks.moves.files import fetch, load
from leaks.moves.products import multiply

from glovebox.sealed.grant import Policy


def _load_until(host, line, table, loaded):
    """A load is streamed or not by chance. An enclave with a planted fault may refuse them all."""
    for _ in range(50):
        if not loaded:
            list(load(host, line, table))


@rare
def fail_while_fetching(host, held):
    host.lying, host.probed, line = 0, set(), host.connect()
    _load_until(host, line, host.tables[0], line.sources)
    usual, host.breaks = host.breaks, {"fetch_data": 1}
    for _ in range(4):
        list(fetch(host, line))
    host.breaks = usual


@rare
def multiply_under_a_grant_without_workers(host, held):
    """All the workers pool what they get, since they should get nothing."""
    host.lying, line = 0, host.connect()
    table = host.tables[0]._replace(policy=Policy())
    _load_until(host, line, table, line.columns)
    host.note_workers()
    usual, host.may_pool = host.may_pool, True
    for _ in range(8):
        multiply(host, line, "record")
    host.may_pool = usual
    host.hang_up(line)


@rare
def load_too_few_persons(host, held):
    """As a host can for a table of its own. The owner's key only saves the test from making one."""
    table = host.tables[0]
    policy = Policy(epsilon=1.0, delta=1e-5, person="c0")
    grant = host.grant(table._replace(policy=policy, persons=np.zeros(table.header.rows - 1, "i4")))
    start = {"grant": grant, "header": table.header.raw, "persons": host.persons[grant]}
    assert host.ask(held, "load", True, ids=host.new_ids(2), streamed=True, **start) is None
