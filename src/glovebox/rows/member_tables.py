"""A pool's tables: which columns members can read, and how a job beside one member reads them."""

from glovebox.client.seat import Seat, SeatTable
from glovebox.client.session import Session
from glovebox.client.team import Team
from glovebox.core.graph import Stored, Streamed
from glovebox.core.secret import node_of
from glovebox.core.types import Array
from glovebox.rows.rowwise import RowWise, Selection
from glovebox.rows.source import Source
from glovebox.sealed.offsets import block_span


class MemberSource(Source):
    """Reads only the blocks that are fetched: from the shared file, or through the object store."""

    def __init__(self, session: Session, table: SeatTable) -> None:
        super().__init__(session, table.header, table.name)
        self.handle, self._read_spans = table.stream, table.read

    def _read(self, blocks: list[int]) -> Array:
        return self._read_spans([block_span(self.header, block) for block in blocks])


def source_at(seat: Seat, digest: bytes) -> Source:
    """The table whose header has this digest. On the driver, that is `source.header.digest`."""
    return MemberSource(seat.session, seat.tables[digest])


def pooled_leaves(team: Team, plan: RowWise) -> dict[tuple[Source, Selection], list[int]]:
    """The places of the leaves that every member can read, by their table and their rows of it."""
    groups: dict[tuple[Source, Selection], list[int]] = {}
    for index, (value, selection) in enumerate(plan.leaves):
        op = node_of(value).op
        if not isinstance(op, Stored | Streamed) or op.source is None or op.column is None:
            continue
        if team.has_table(op.source.header):
            groups.setdefault((op.source, selection), []).append(index)
    return groups


def has_old_grant(team: Team, session: Session, plan: RowWise) -> bool:
    """Whether one of its tables has been loaded again. Members have only the latest grant."""
    headers = (source.header for source, _ in pooled_leaves(team, plan))
    return any(session.tables[header.tables[0]] is not header for header in headers)
