"""What a job finds beside a pool's member: a connection to its enclave, and its tables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from glovebox.client import parcels
from glovebox.client.parcels import Parcel
from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.types import Array
from glovebox.errors import EnclaveError
from glovebox.sealed.header import Header

# Gives the bytes of a file at these offsets and sizes, one after another.
ReadSpans: TypeAlias = Callable[[Sequence[tuple[int, int]]], Array]


class MemberLostError(EnclaveError):
    """The member with this rank has died or stalled. The others can do its work."""

    def __init__(self, text: str, rank: int = -1) -> None:
        super().__init__(text)
        self.rank = rank


class LostWithMemberError(EnclaveError):
    """A value or a stream cannot be made again."""


class SeatTable(NamedTuple):
    """A table that the member may fetch blocks of. See `rows/member_tables.py`."""

    header: Header
    name: str
    stream: Handle  # The enclave's reader.
    label: Handle  # An empty value with the table's label.
    read: ReadSpans


class Seat:
    """A member runs one job at a time, in the order in which they were submitted.

    Its connection is not the driver's, even on the lead, so values come and go as parcels.
    """

    def __init__(self, rank: int, runtime: Runtime) -> None:
        self.rank, self.runtime, self.session = rank, runtime, runtime.session
        # By the digest of the header.
        self.tables: dict[bytes, SeatTable] = {}
        # Whatever jobs keep from one call to the next, each under a name from `Team.scope`.
        self.state: dict[str, Any] = {}

    def seal(self, values: Mapping[str, Handle]) -> Parcel:
        return parcels.seal(self.session, values, next(reversed(self.tables.values())).label)

    def unseal(self, parcel: Parcel) -> dict[str, Handle]:
        return parcels.unseal(self.session, parcel)

    def perform(self, job: Callable[..., Any], args: Sequence[Any]) -> Any:
        try:
            return job(self, *args)
        except EnclaveError:
            if self.session.connection.failure is None:
                raise
            raise MemberLostError(
                enclave_loss(self.session.connection.failure), self.rank
            ) from None
        finally:
            self.session.flush()


def enclave_loss(failure: str) -> str:
    """The cause in a connection's failure, without its remedy, which is for a single enclave."""
    return failure.split(". ")[0].split(";")[0]
