"""Requests and replies over a pinned TLS connection."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

from glovebox.attest.evidence import NONCE_SIZE, Evidence, report_data
from glovebox.client.interrupts import deferred
from glovebox.errors import AttestationError, EnclaveError
from glovebox.wire import codec, tls
from glovebox.wire.channel import Channel, MessageDropped
from glovebox.wire.codec import Message
from glovebox.wire.handshake import Challenge, ChallengeReply, EnclaveWelcome, Hello
from glovebox.wire.records import Record
from glovebox.wire.replies import Refusal, decode_error, parse_reply
from glovebox.wire.requests import Request

DEFAULT_TIMEOUT = 60.0
# The largest frame that is sent behind an abandoned request. The socket takes it without blocking.
_SMALL_FRAME = 1 << 14
_EVIDENCE_CAPS = codec.Caps(1 << 17, 0)

R = TypeVar("R", bound=Record)


class Connection:
    """A failed connection stays failed. One that Ctrl-C interrupts stays usable.

    The enclave is told to stop a request that is abandoned so.
    """

    def __init__(self, address: str, trust_key: str, token: str | None, timeout: float) -> None:
        self.address = address
        self._timeout = timeout
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._failure: str | None = None
        self._unanswered = 0
        # Where the reply goes, while the one unanswered request is from `post`.
        self._posted: list[Message] | None = None
        self._channel, found = _open(address, timeout)
        self.fingerprint = found
        try:
            if found != (trusted := str(trust_key).strip().lower()):
                cause = "An enclave makes a new key at each start"
                if len(trusted) != len(found):
                    cause = f"A key's fingerprint has {len(found)} characters, not {len(trusted)}"
                raise AttestationError(
                    f"the enclave at {address} does not have the key that you trust. {cause}: get "
                    "its fingerprint from its operator"
                )
            try:
                hello = self.request(Hello(codec.PROTOCOL, (token or "").strip()).to_message())
            except EnclaveError as error:
                _refuse_leaking(address, str(error))
                raise
            if hello.get("worker") is True:
                raise EnclaveError(f"{address} is a worker; give the address of `glovebox serve`")
            self.welcome = EnclaveWelcome.parse(hello)
            self.grant_key = self.welcome.grant_key
        except BaseException:
            self.close()
            raise

    @property
    def failure(self) -> str | None:
        """Why it can no longer be used, if that is so."""
        return self._failure

    def call(self, request: Request[R]) -> R:
        """Send a request and wait for its reply. A refusal is raised as the error that it names."""
        return parse_reply(request, self.request(request.to_message()))

    def request(self, message: Message) -> Message:
        """As `call`, on unparsed messages."""
        pieces = codec.encode(message)
        with self._turn():
            try:
                with deferred(), self._failing(mid_frame=True):
                    self._channel.send(pieces)
                    self._unanswered += 1
                reply = self._receive()
            finally:
                if self._unanswered:
                    self._send_quietly([codec.HEARTBEAT])
        if "error" in reply:
            raise decode_error(reply)
        return reply

    def post(self, message: Message) -> list[Message]:
        """Send a request without waiting. `settle` puts its reply, if not lost, in the list."""
        pieces, replies = codec.encode(message), list[Message]()
        with self._turn(), deferred(), self._failing(mid_frame=True):
            self._channel.send(pieces)
            self._unanswered, self._posted = 1, replies
        return replies

    def settle(self) -> None:
        """Wait for the reply to a posted request, if one is due."""
        if self._posted is not None:
            with self._turn():
                pass

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Earlier replies come first. Those to requests that Ctrl-C abandoned are dropped."""
        if os.getpid() != self._process:
            raise EnclaveError("an Enclave cannot be used after a fork; open one in this process")
        with self._lock:
            while self._unanswered:
                with suppress(MessageDropped):
                    reply = self._receive()
                    if self._posted is not None:
                        self._posted.append(reply)
            self._posted = None
            yield

    def notify(self, message: Message, at_once: bool = False) -> bool:
        """Send a message that has no reply, unless that would mean waiting. Safe in a finalizer."""
        if os.getpid() != self._process or not self._lock.acquire(blocking=False):
            return False
        try:
            pieces = codec.encode(message)
            # Any frame stops the request that is running, which must have been abandoned.
            at_once &= self._posted is None and sum(map(len, pieces)) <= _SMALL_FRAME
            if self._unanswered and not at_once:
                return False
            return self._send_quietly(pieces)
        finally:
            self._lock.release()

    def _send_quietly(self, pieces: list[bytes | memoryview]) -> bool:
        with suppress(EnclaveError), deferred(), self._failing(mid_frame=True):
            self._channel.send(pieces)
            return True
        return False

    def close(self, reason: str = "this Enclave is closed, and its Secrets with it") -> None:
        self._failure = self._failure or reason
        self._channel.close()

    def _receive(self) -> Message:
        while True:
            with self._failing(mid_frame=False):
                self._channel.wait()
            with deferred(), self._failing(mid_frame=True):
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
            except MessageDropped:
                self._unanswered -= 1
                raise
            except MemoryError:
                if mid_frame:
                    self.close("this process ran out of memory mid-message; open a new Enclave")
                raise
            except BaseException:
                if mid_frame:
                    self.close("the connection was interrupted mid-message; open a new Enclave")
                raise
        raise EnclaveError(self._failure)


def connect(
    address: str,
    *,
    trust_key: str | None = None,
    measurement: str | None = None,
    token: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    collateral: str | os.PathLike[str] | None = None,
    min_tcb: str | None = None,
) -> Connection:
    """A connection to the enclave with that key, or with that measurement: never to another."""
    if (trust_key is None) == (measurement is None):
        raise AttestationError(
            "say which enclave to trust with exactly one of trust_key (the fingerprint that it "
            "printed) and measurement (what its hardware must attest)"
        )
    if token is not None and not isinstance(token, str):
        raise EnclaveError(f"the access token must be a str, not {type(token).__name__}")
    if trust_key is not None:
        if collateral is not None or min_tcb is not None:
            raise AttestationError(
                "collateral and a minimum TCB go with a measurement; trusting a key checks no "
                "hardware. Give a measurement instead, or leave them out"
            )
        return Connection(address, trust_key, token, timeout)

    from glovebox.attest.verify import Verifier

    verifier = Verifier(str(measurement), collateral, min_tcb, timeout)
    nonce = os.urandom(NONCE_SIZE)
    evidence, fingerprint, key = _challenge(address, nonce, timeout)
    verifier.check(evidence, report_data(nonce, fingerprint, key))
    # A second connection, pinned to the attested key: none was held while collateral was fetched.
    connection = Connection(address, fingerprint, token, timeout)
    if connection.grant_key != key:
        connection.close()
        raise AttestationError(f"the enclave at {address} offers a key that it did not attest")
    return connection


def welcome(address: str, trust_key: str | None = None, **trust: Any) -> EnclaveWelcome:
    """What an owner needs to know of that enclave for a grant. Takes the options of `connect`."""
    with closing(connect(address, trust_key=trust_key, **trust)) as connection:
        return connection.welcome


def _refuse_leaking(address: str, refusal: str) -> None:
    """An enclave of protocol 1 leaks, and advises using its own version. Replace that advice."""
    if refusal.startswith("this enclave speaks protocol 1;"):
        raise EnclaveError(
            f"the enclave at {address} runs an old Glovebox (protocol 1), from which a host can "
            "take a table's key and cells under any grant. Have its operator upgrade it, and do "
            "not go back to that version. If it has had a grant, see docs/privacy.md"
        ) from None


def _open(address: str, timeout: float) -> tuple[Channel, str]:
    try:
        secure, fingerprint = tls.connect(address, timeout)
    except (OSError, UnicodeError) as error:
        raise EnclaveError(
            f"cannot reach an enclave at {address} ({error}). Check the address, and that "
            "`glovebox serve` is running there"
        ) from None
    return Channel(secure), fingerprint


def _challenge(address: str, nonce: bytes, timeout: float) -> tuple[Evidence, str, bytes]:
    """A peer's evidence, the fingerprint of its TLS key and its key for grants, all unverified."""
    channel, fingerprint = _open(address, timeout)
    with closing(channel):
        try:
            channel.send(codec.encode(Challenge(codec.PROTOCOL, nonce).to_message()))
            reply = channel.receive(_EVIDENCE_CAPS) or {}
        except OSError as error:
            raise EnclaveError(
                f"the enclave at {address} sent no evidence ({str(error) or 'it hung up'}). "
                "Try again, or ask its operator"
            ) from None
    if "error" in reply:
        # Anyone may have written this, so it is quoted and cannot choose the error's class.
        _refuse_leaking(address, said := Refusal.parse(reply).text[:300])
        raise AttestationError(f"the enclave at {address} gave no evidence. It says: {said!r}")
    found = ChallengeReply.parse(reply)
    return Evidence(found.kind, found.report, found.certificates), fingerprint, found.grant_key
