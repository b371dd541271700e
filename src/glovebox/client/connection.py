"""Requests and replies over a pinned TLS connection."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from glovebox.errors import AttestationError, EnclaveError
from glovebox.wire import codec, tls
from glovebox.wire.channel import Channel
from glovebox.wire.codec import Message

DEFAULT_TIMEOUT = 60.0


class Connection:
    """A failed connection stays failed. One that is interrupted while it waits stays usable."""

    def __init__(self, address: str, trust_key: str, token: str | None, timeout: float) -> None:
        self.address = address
        self._timeout = timeout
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._failure: str | None = None
        self._unanswered = 0
        try:
            secure, found = tls.connect(address, timeout)
        except (OSError, UnicodeError) as error:
            raise EnclaveError(
                f"cannot reach an enclave at {address} ({error}). Check the address, and that "
                "`glovebox serve` is running there and has a connection to spare"
            ) from None
        self._channel = Channel(secure)
        try:
            if found != str(trust_key).strip().lower():
                raise AttestationError(
                    f"the enclave at {address} does not have the key that you trust. An enclave "
                    "makes a new key at each start: get its fingerprint from its operator"
                )
            hello = self.request({"protocol": codec.PROTOCOL, "token": token or ""})
            self.grant_key = codec.field(hello, "grant_key", bytes)
        except BaseException:
            self.close()
            raise

    def request(self, message: Message) -> Message:
        """Send a request and wait for its reply. A refusal is raised as the error that it names."""
        pieces = codec.encode(message)
        if os.getpid() != self._process:
            raise EnclaveError("an Enclave cannot be used after a fork; open one in this process")
        with self._lock:
            # Replies to requests that Ctrl-C abandoned come first, and are dropped.
            while self._unanswered:
                self._receive()
            with self._failing(mid_frame=True):
                self._channel.send(pieces)
                self._unanswered += 1
            reply = self._receive()
        if "error" in reply:
            raise codec.decode_error(reply)
        return reply

    def notify(self, message: Message) -> bool:
        """Send a message that has no reply, unless that would mean waiting. Safe in a finalizer."""
        if os.getpid() != self._process or not self._lock.acquire(blocking=False):
            return False
        try:
            with suppress(EnclaveError), self._failing(mid_frame=True):
                if not self._unanswered:
                    self._channel.send(codec.encode(message))
                    return True
            return False
        finally:
            self._lock.release()

    def close(self, reason: str = "this Enclave is closed, and its Secrets with it") -> None:
        self._failure = self._failure or reason
        self._channel.close()

    def _receive(self) -> Message:
        while True:
            with self._failing(mid_frame=False):
                self._channel.wait()
            with self._failing(mid_frame=True):
                if (reply := self._channel.receive()) is not None:
                    self._unanswered -= 1
                    return reply

    @contextmanager
    def _failing(self, mid_frame: bool) -> Iterator[None]:
        if self._failure is None:
            try:
                yield
                return
            except TimeoutError:
                self.close(
                    f"the enclave at {self.address} has been silent for {self._timeout:g} s. It "
                    "is paused or cut off; open a new Enclave, with a longer timeout if need be"
                )
            except (OSError, ValueError):
                self.close(
                    f"the enclave at {self.address} has closed the connection. It may have been "
                    "stopped or run out of memory; open a new Enclave"
                )
            except EnclaveError as error:
                self.close(str(error))
            except BaseException:
                if mid_frame:
                    self.close("the connection was interrupted mid-message; open a new Enclave")
                raise
        raise EnclaveError(self._failure)


def grant_key(address: str, trust_key: str) -> bytes:
    """The key to which grants for that enclave are encrypted."""
    with closing(Connection(address, trust_key, None, DEFAULT_TIMEOUT)) as connection:
        return connection.grant_key
