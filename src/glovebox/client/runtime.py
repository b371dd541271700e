"""The runtime: what the layers above call to turn Secrets into enclave values, and back."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from glovebox.client.connection import Connection
from glovebox.client.embedded import Child
from glovebox.client.session import Handle, Session, made_resident, needing_whole_columns
from glovebox.client.workspace import working
from glovebox.core.graph import Constant, Node, Stored, Streamed
from glovebox.core.lower import lower
from glovebox.core.registry import front_ends
from glovebox.core.secret import Secret, node_of, type_of
from glovebox.core.types import Array, TensorType
from glovebox.errors import EnclaveError, UnsupportedError
from glovebox.wire.codec import NoRoomError

# Computes ahead, in passes over rows, the parts of some Secrets that need not be in the enclave
# whole. Its flag says that memory is short. Programs use those parts while the handles are held.
Streamer: TypeAlias = Callable[["Runtime", Sequence[Secret], bool], list[Handle]]


class Runtime:
    """One connection, and the embedded enclave behind it if there is one.

    Every Secret that depends on an enclave value refers to its runtime, so the connection lasts
    until the last of them is gone, or until `close`.
    """

    def __init__(self, connection: Connection, child: Child | None, streamer: Streamer) -> None:
        self.session = Session(connection)
        self.session.runtime = weakref.ref(self)
        self._streamer = streamer
        # A pool's members. See `team.team_of`.
        self.team: Any = None
        self._finalizer = weakref.finalize(self, _shut_down, connection, child)

    def close(self) -> None:
        self._finalizer()

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def require_own(self, secrets: Sequence[Secret]) -> None:
        if any(node_of(secret).runtime not in (None, self) for secret in secrets):
            raise EnclaveError("this Secret belongs to another Enclave object; use that one")

    def upload(self, array: Array) -> Secret:
        """A Secret for a plain array, which is sent now. The caller must not change the array."""
        node = Node(Constant(array), (), TensorType(array.shape, array.dtype))
        return self.cached(node, self.session.upload([array])[0])

    def cached(self, node: Node, handle: Handle) -> Secret:
        """A Secret that keeps the node's history, and owns its value in the enclave."""
        node.runtime, node.cache = self, weakref.ref(handle)
        return Secret(node, handle)

    def stored(self, handle: Handle) -> Secret:
        """A Secret with no history, for a value that exists only in the enclave."""
        return Secret(Node(Stored(handle), (), handle.type, self))

    def materialize(self, secrets: Sequence[Secret]) -> list[Secret]:
        """The same values, computed now and without their history."""
        return list(map(self.stored, self.handles(secrets)))

    def handles(self, secrets: Sequence[Secret]) -> list[Handle]:
        """Each Secret's value in the enclave, computed if it is not there yet."""
        self.require_own(secrets)
        nodes = list(map(node_of, secrets))
        found = {node: node.handle() for node in nodes}
        if columns := list(filter(is_streamed, found)):
            with needing_whole_columns():
                found.update(zip(columns, made_resident([n.op for n in columns]), strict=True))
        missing = {n: secret for n, secret in zip(nodes, secrets, strict=True) if found[n] is None}
        found.update(zip(missing, self._evaluate(list(missing.values()), keep=True), strict=True))
        return [found[node] for node in nodes]

    def values(self, secrets: Sequence[Secret]) -> list[Array]:
        """The plain values. Raises PolicyError unless the grants allow all of them."""
        return self._evaluate(secrets, keep=False)

    def _evaluate(self, secrets: Sequence[Secret], keep: bool) -> list[Any]:
        if not secrets:
            return []
        if not (streamed := any(node_of(secret).streamed for secret in secrets)):
            with suppress(NoRoomError):
                return self._run(secrets, keep)
        # Passes take turns, as each is sized for all of the memory.
        with self.session.lock, working(self.session):
            if streamed:
                with suppress(NoRoomError):
                    return self._run(secrets, keep)
            # The cached columns have been evicted, or other values hold the memory that it needs.
            return self._run(secrets, keep, low_memory=True)

    def _run(self, secrets: Sequence[Secret], keep: bool, low_memory: bool = False) -> list[Any]:
        reduced = self._streamer(self, secrets, low_memory)
        program, sources = lower(secrets)
        del reduced
        inputs = [_foreign_value(s) if isinstance(s, Node) else s for s in sources]
        return self.session.run(program, inputs, [type_of(s) if keep else None for s in secrets])


def is_streamed(node: Node) -> bool:
    """Whether this is a column that is not in the enclave."""
    return isinstance(node.op, Streamed) and node.handle() is None


def _shut_down(connection: Connection, child: Child | None) -> None:
    connection.close()
    if child is not None:
        child.stop()


def _foreign_value(node: Node) -> Any:
    if not node.foreign:
        raise UnsupportedError("this Secret was made while a model was traced, and has no value")
    (front,) = front_ends()
    return front.value(node.op.tensor)
