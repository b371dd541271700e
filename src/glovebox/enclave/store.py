"""The values that one connection holds in the enclave."""

from typing import NamedTuple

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


class Store:
    """Values by the ids that the host chose. Ids mean nothing on another connection."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._values: dict[int, Value] = {}

    def reserve(self, size: int) -> Lease:
        return Lease(self._memory, size + _OVERHEAD)

    def get(self, id: int) -> Value:
        if id not in self._values:
            raise EnclaveError(f"this connection holds no value {id}")
        return self._values[id]

    def put(self, id: int, value: Value) -> None:
        value.array.flags.writeable = False
        self._values[id] = value

    def drop(self, id: int) -> None:
        self._values.pop(id, None)
