"""Joins chunks of rows into one Secret: in the enclave, or sealed on the host if it is large."""

from glovebox.client.runtime import Runtime
from glovebox.core.graph import Node, Streamed
from glovebox.core.secret import Secret
from glovebox.core.types import TensorType
from glovebox.ops.shape import concatenate
from glovebox.rows.feed import Feed
from glovebox.rows.source import Spool


class Collector:
    """Takes up to the rows of `most`, and spools them if those would take over `room` bytes."""

    def __init__(self, runtime: Runtime, most: TensorType, room: int) -> None:
        self._runtime, self._parts = runtime, list[Secret]()
        self._spool: Spool | None = None
        if most.nbytes > room:
            row = TensorType(most.shape[1:], most.dtype)
            self._spool = Spool(runtime.session, [row], most.shape[0])

    def add(self, rows: Secret) -> None:
        if self._spool is None:
            self._parts.append(rows)
        else:
            self._spool.append(self._runtime.handles([rows]))

    def finish(self) -> Secret:
        """A Secret without history."""
        if self._spool is None:
            (joined,) = self._runtime.materialize([concatenate(self._parts)])
            self._parts.clear()
            return joined
        self._spool.finish()
        return Secret(Node(Streamed(self._spool, 0), (), self._spool.type(0), self._runtime))


def collect(feed: Feed) -> list[Secret]:
    """A feed's Secrets, whole in the enclave. What they are made from is never whole there."""
    columns = zip(*feed.chunks(feed.in_order()), strict=True)
    joined = [concatenate(list(map(feed.runtime.stored, parts))) for parts in columns]
    return feed.runtime.materialize(joined)
