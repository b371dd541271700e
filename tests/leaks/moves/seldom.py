"""What the random moves reach too seldom to be sure of."""

from leaks.moves.common import rare
from leaks.moves.files import fetch, load
from leaks.moves.products import multiply

from glovebox.sealed.grant import Policy


@rare
def fail_while_fetching(host, held):
    host.lying, host.probed, line = 0, set(), host.connect()
    while not line.sources:
        list(load(host, line, host.tables[0]))
    usual, host.breaks = host.breaks, {"fetch_data": 1}
    for _ in range(4):
        list(fetch(host, line))
    host.breaks = usual


@rare
def multiply_under_a_grant_without_workers(host, held):
    """All the workers pool what they get, since they should get nothing."""
    host.lying, line = 0, host.connect()
    table = host.tables[0]._replace(policy=Policy())
    while not line.columns:
        list(load(host, line, table))
    host.note_workers()
    usual, host.may_pool = host.may_pool, True
    for _ in range(8):
        multiply(host, line, "record")
    host.may_pool = usual
    host.hang_up(line)
