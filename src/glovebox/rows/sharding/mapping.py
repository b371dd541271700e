"""A plan's Secrets, a chunk of rows at a time and in order, from a pool's members if that pays."""

from collections.abc import Generator, Iterable
from contextlib import closing

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.client.team import note_unsharded
from glovebox.core.graph import Node
from glovebox.core.secret import Secret, type_of
from glovebox.rows.feed import Feed
from glovebox.rows.rowwise import RowWise
from glovebox.rows.sharding.costs import READ_TIME, PassTimes
from glovebox.rows.sharding.jobs import joined
from glovebox.rows.sharding.passes import ShardedPass, Workload, sharded_pass, sharding_team
from glovebox.rows.sharding.reading import LeafReads

Chunks = Generator[list[Handle], None, None]
_MANY_ROWS = 1 << 14


def sharded_chunks(
    runtime: Runtime, plan: RowWise, what: str, feed: Feed | None = None
) -> Chunks | None:
    """None if one enclave is to compute them. Close the generator if you stop early.

    A `feed` of the plan saves computing its shared values again.
    """
    size = sum(type_of(secret).nbytes for secret in plan.secrets) // plan.rows
    work = Workload(what, plan.rows, output_bytes=size)
    shards = sharded_pass(runtime, plan, work, None if feed is None else lambda: feed)
    return None if shards is None else _chunks(shards)


def members_can_read(runtime: Runtime, secret: Secret) -> bool:
    """Whether this is a pool whose members could compute the Secret's rows without the lead's."""
    team = sharding_team(runtime)
    return team is not None and not LeafReads(team, RowWise([secret])).needs_lead


def are_for_members(runtime: Runtime, columns: Iterable[Node]) -> bool:
    """Whether a pool's members would read these streamed columns faster than the lead alone."""
    if (team := sharding_team(runtime)) is None:
        return False
    headers = [source.header for source in {node.op.source for node in columns}]
    if not (size := sum(own.rows * own.row_size for own in headers if team.has_table(own))):
        return False
    if not (pays := PassTimes(size * READ_TIME, size * READ_TIME, 0).pay(team.size, 2 * team.size)):
        team.note_unsharded("reading a table that is too small to gain")
    return pays


def note_unsharded_rows(runtime: Runtime, what: str, rows: int) -> None:
    """For work that is never sharded. Few rows, such as a group-by's results, need no mention."""
    if rows >= _MANY_ROWS:
        note_unsharded(runtime, what)


def _chunks(shards: ShardedPass) -> Chunks:
    with closing(shards.results(joined)) as results:
        yield from (values for _, values in results)
