"""The values that one connection holds in the enclave."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, TypeVar

from glovebox.core.types import Array
from glovebox.enclave.memory import Lease, MemoryPool, probe
from glovebox.enclave.policy import PUBLIC, Label
from glovebox.enclave.stopping import Stop
from glovebox.errors import EnclaveError

# What a value costs beside its elements, so that empty ones count against the limit too.
OVERHEAD = 512


class Value(NamedTuple):
    array: Array
    label: Label
    lease: Lease | None = None
    # Whether this is a whole column of its label's one table, just as it was sealed.
    is_column: bool = False
    # If it is consecutive rows of such a column: the first one's index in the table.
    first_row: int | None = None


class Stream:
    """State that spans requests. Whatever is computed from it has at least its label."""

    noun: ClassVar[str]  # What refusals call it.
    label: Label


S = TypeVar("S", bound=Stream)


class Store:
    """Values and streams, by ids that the host chose. Ids mean nothing on another connection."""

    def __init__(self, pool: MemoryPool) -> None:
        self.pool, self.stop = pool, Stop()
        self._scratch: list[object] = []
        self._values: dict[int, Value] = {}
        self._streams: dict[int, Stream] = {}
        self.persons: dict[Label, Value] = {}  # See `dp/persons.py`. No id reaches these.

    def lease(self, size: int) -> Lease:
        return Lease(self.pool, size + OVERHEAD)

    def borrow(self, size: int) -> None:
        """Lease so many bytes until the reply to this request has been sent."""
        self.hold(self.lease(size))
        probe(size)

    def hold(self, lease: object) -> None:
        """Keep a lease, or what has some, until the reply to this request has been sent."""
        self._scratch.append(lease)

    def end_request(self) -> None:
        self._scratch.clear()
        self.stop.clear()

    def get(self, id: int) -> Value:
        if id not in self._values:
            raise EnclaveError(f"this connection holds no value {id}")
        return self._values[id]

    def operands(self, items: Sequence[int | Array]) -> list[Value]:
        """The stored value for each id, and a public one for each array that the host sent."""
        return [self.get(x) if isinstance(x, int) else Value(x, PUBLIC) for x in items]

    def put(self, id: int, value: Value) -> None:
        value.array.flags.writeable = False
        self._values[id] = value

    def get_stream(self, id: int, kind: type[S]) -> S:
        if not isinstance(found := self._streams.get(id), kind):
            raise EnclaveError(f"this connection holds no {kind.noun} {id}")
        return found

    def put_stream(self, id: int, stream: Stream) -> None:
        self._streams[id] = stream

    def label(self, id: int) -> Label:
        """The label of the stream with this id, or else of the value."""
        return self._streams[id].label if id in self._streams else self.get(id).label

    def drop(self, id: int) -> None:
        self._streams.pop(id, None)
        self._values.pop(id, None)

    def clear(self) -> None:
        self._streams.clear()
        self._values.clear()
        self.persons.clear()
