"""The values that one connection holds in the enclave."""

from typing import NamedTuple, TypeVar

from glovebox.core.types import Array
from glovebox.enclave.memory import Lease, Memory
from glovebox.enclave.policy import Label
from glovebox.errors import EnclaveError

# What a value costs beside its elements, so that empty ones cannot pile up unseen.
_OVERHEAD = 512


class Value(NamedTuple):
    array: Array
    label: Label
    lease: Lease | None = None
    # Whether this is a whole column of its label's one table, just as it was sealed.
    is_column: bool = False


class Stream:
    """Work on sealed rows that spans requests. Nothing gets out of it under a smaller label."""

    label: Label


S = TypeVar("S", bound=Stream)


class Store:
    """Values and streams, by ids that the host chose. Ids mean nothing on another connection."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self.limit = memory, memory.limit
        self._values: dict[int, Value] = {}
        self._streams: dict[int, Stream] = {}

    def reserve(self, size: int) -> Lease:
        return Lease(self._memory, size + _OVERHEAD)

    def get(self, id: int) -> Value:
        if id not in self._values:
            raise EnclaveError(f"this connection holds no value {id}")
        return self._values[id]

    def put(self, id: int, value: Value) -> None:
        value.array.flags.writeable = False
        self._values[id] = value

    def get_stream(self, id: int, kind: type[S]) -> S:
        if not isinstance(found := self._streams.get(id), kind):
            raise EnclaveError(f"this connection holds no {kind.__name__.lower()} {id}")
        return found

    def put_stream(self, id: int, stream: Stream) -> None:
        self._streams[id] = stream

    def label(self, id: int) -> Label:
        """That of a stream, or else of a value."""
        return self._streams[id].label if id in self._streams else self.get(id).label

    def drop(self, id: int) -> None:
        self._streams.pop(id, None)
        self._values.pop(id, None)
