"""A pool's table, as a job beside one member reads it."""

from glovebox.client.seat import Seat, SeatTable
from glovebox.client.session import Session
from glovebox.core.types import Array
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
