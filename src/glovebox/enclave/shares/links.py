"""Connections to workers. A worker may send any bytes, or none, and that only ends its link."""

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from glovebox.wire import codec, tls
from glovebox.wire.bulk import BulkSocket
from glovebox.wire.channel import Channel
from glovebox.wire.handshake import Hello, WorkerWelcome
from glovebox.wire.products import LinkKey, ProductReply, ProductRequest

_CONNECT_SECONDS = 5.0
_SILENCE_SECONDS = 20.0
# For sending one tile, and again for its answer. Heartbeats do not extend it.
_TILE_SECONDS = 300.0
_RETRY_SECONDS = 60.0
# Enough for the names of all the weights that a worker holds.
_REPLY_BYTES = 1 << 14
_SILENT = "has stopped answering"


@dataclass(frozen=True)
class Workers:
    """Where an enclave's operator says that workers are. Only grants say which may be trusted."""

    addresses: Sequence[str]
    token: str | None = None
    # The fingerprints of those that have answered wrongly, on any connection.
    banned: set[str] = field(default_factory=set)


class Link:
    """Raises nothing. `failure` says what went wrong, in our own words and never the worker's."""

    def __init__(self, address: str, token: str | None) -> None:
        self.address, self.fingerprint = address, ""
        self.failure: str | None = None
        self.failed_at = 0.0
        # The names of the plain operands that the worker says it has cached.
        self.held: Collection[bytes] = ()
        self._channel: Channel | None = None
        self._seconds_left = _TILE_SECONDS
        with self._failing("cannot be reached"):
            secure, self.fingerprint = tls.connect(address, _CONNECT_SECONDS)
            self._channel = Channel(secure)
            with tls.deadline(secure, _CONNECT_SECONDS):
                self._channel.send(codec.encode(Hello(codec.PROTOCOL, token or "").to_message()))
                welcome = WorkerWelcome.parse(self._channel.receive(codec.GREETING_CAPS) or {})
                if not welcome.worker:
                    self.fail("refused the enclave (check its token and version) or is no worker")
                    return
                key = LinkKey.parse(self._channel.receive(codec.GREETING_CAPS) or {}).key
            secure.settimeout(_SILENCE_SECONDS)
            self._channel = Channel(BulkSocket(secure, key, is_worker=False))

    def begin(self, request: ProductRequest) -> None:
        """Send a request without the bytes of its arrays, which must follow."""
        self._seconds_left = _TILE_SECONDS
        self.send(codec.encode_head(request.to_message())[0])

    def send(self, pieces: Iterable[bytes | memoryview]) -> None:
        if channel := self._channel:
            with self._failing(_SILENT):
                start = time.monotonic()
                channel.send(pieces)
                # Links take turns, so each is charged only for its own time.
                self._seconds_left -= time.monotonic() - start
                if self._seconds_left < 0:
                    raise TimeoutError

    def receive(self, size: int) -> object:
        """What the worker offers as a product of `size` bytes. Look at `failure` first."""
        reply = None
        if channel := self._channel:
            with self._failing(_SILENT), tls.deadline(channel.socket, _TILE_SECONDS):
                while reply is None:
                    reply = channel.receive(codec.Caps(_REPLY_BYTES, size))
                if "error" in reply:
                    self.fail("is out of memory" if reply.get("full") is True else "has failed")
                else:
                    self.held = (answer := ProductReply.parse(reply)).held
                    return answer.product
        return None

    def fail(self, failure: str) -> None:
        self.failure, self.failed_at = self.failure or failure, time.monotonic()
        channel, self._channel = self._channel, None
        if channel:
            with contextlib.suppress(OSError):
                channel.close()

    def __del__(self) -> None:
        self.fail("is closed")

    @contextlib.contextmanager
    def _failing(self, failure: str) -> Iterator[None]:
        try:
            yield
        except Exception:  # Only shares pass through here, so no failure tells of a secret.
            self.fail(failure)


class Links:
    """One connection's links. Each has its own, so what workers keep for it is its own too."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self._links: dict[str, Link] = {}
        self._reported: dict[str, str | None] = {}

    def connect(self) -> None:
        """Open the links that are missing, and those that failed a while ago."""
        for address in self.workers.addresses:
            link = self._links.get(address)
            if not link or (link.failure and time.monotonic() - link.failed_at >= _RETRY_SECONDS):
                self._links[address] = Link(address, self.workers.token)

    def usable(self, allowed: Collection[str] | None) -> list[Link]:
        """The live links to the `allowed` keys, or to any if None. No two have the same key."""
        found: dict[str, Link] = {}
        for link in self._links.values():
            if link.fingerprint in self.workers.banned:
                link.fail("is banned for a wrong answer")
            if not link.failure and (allowed is None or link.fingerprint in allowed):
                found.setdefault(link.fingerprint, link)
        return list(found.values())

    def warnings(self) -> list[str]:
        """The failures that the host has not been told of yet."""
        reported = self._reported
        self._reported = {address: link.failure for address, link in self._links.items()}
        return [
            f"the worker at {address} {failure}"
            for address, failure in self._reported.items()
            if failure and failure != reported.get(address)
        ]
