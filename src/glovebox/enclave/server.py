"""Accepts connections, and gives each a session on a thread of its own."""

import contextlib
import hmac
import resource
import socket
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from glovebox.attest.devices import make_evidence
from glovebox.attest.evidence import report_data
from glovebox.core import native
from glovebox.enclave.memory import Memory, default_limit, keep_freed_memory, out_of_memory
from glovebox.enclave.session import EnclaveSession
from glovebox.enclave.state import EnclaveState
from glovebox.errors import EnclaveError, Error
from glovebox.wire import codec, handshake, tls
from glovebox.wire.channel import Channel, MessageDropped
from glovebox.wire.records import Record

if TYPE_CHECKING:
    from glovebox.enclave.handler import RequestHandler
    from glovebox.enclave.shares.links import Workers

MAX_CONNECTIONS = 32
# Peers that have not authenticated yet. They are counted apart, and so displace no client.
MAX_HANDSHAKES = 32
_GREETING_SECONDS = 10.0
_HEARTBEAT_SECONDS = 0.25


class Listener:
    """What an enclave and a worker have in common: a fresh key, a token, limits and heartbeats."""

    role: str
    token_variable: str

    def __init__(self, address: str, token: str | None) -> None:
        host, port = tls.parse_address(address)
        host = "127.0.0.1" if host == "localhost" else host
        if not token and not tls.is_loopback(host):
            raise EnclaveError(
                f"{host} is not a loopback address, so the {self.role} needs an access token. Give "
                f"one with --token-file or in {self.token_variable}, or listen on 127.0.0.1"
            )
        _forbid_core_dumps()
        self._token = token
        self._context, self.fingerprint = tls.server_context()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family)
        except (OSError, TypeError) as error:
            raise EnclaveError(
                f"cannot listen on {address} ({error}); choose another address with --listen"
            ) from None
        self.address = tls.format_address(*self._listener.getsockname()[:2])
        self._clients = threading.Semaphore(MAX_CONNECTIONS)
        self._handshakes = threading.Semaphore(MAX_HANDSHAKES)

    def welcome(self) -> Record:
        """The reply to a peer that has authenticated."""
        raise NotImplementedError

    def evidence(self, nonce: bytes) -> handshake.ChallengeReply:
        raise EnclaveError(f"this is a {self.role}, which has no evidence to give")

    def session(self) -> "RequestHandler":
        raise NotImplementedError

    def serve(self) -> NoReturn:
        keep_freed_memory()
        print(f"listening on {self.address} key {self.fingerprint}", flush=True)
        # A signal that reaches another thread is handled only once this one wakes.
        self._listener.settimeout(1)
        while True:
            self._handshakes.acquire()  # Meanwhile, newcomers wait in the listener's backlog.
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._handle, args=(connection,), daemon=True).start()
            except TimeoutError:
                self._handshakes.release()
            except (OSError, RuntimeError):  # Out of files or threads. Exiting would void grants.
                self._handshakes.release()
                time.sleep(0.1)

    def _handle(self, connection: socket.socket) -> None:
        # Nothing is logged: a traceback could hold plaintext.
        with contextlib.suppress(Exception), contextlib.ExitStack() as cleanup:
            try:
                cleanup.enter_context(connection)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                secure = self._context.wrap_socket(
                    connection, server_side=True, do_handshake_on_connect=False
                )
                channel = Channel(cleanup.enter_context(secure))
                admitted = False
                with tls.deadline(secure, _GREETING_SECONDS), _sending_refusal(channel):
                    secure.do_handshake()
                    admitted = self.greet(channel, cleanup)
            finally:
                self._handshakes.release()
            if admitted:
                with _sending_refusal(channel), contextlib.closing(self.session()) as session:
                    _serve_requests(channel, session)

    def greet(self, channel: Channel, cleanup: contextlib.ExitStack) -> bool:
        """Answer the first message. True if the peer now has a slot, which `cleanup` frees."""
        hello = channel.receive(codec.GREETING_CAPS) or {}
        if handshake.Greeting.parse(hello).protocol != codec.PROTOCOL:
            raise EnclaveError(
                f"this {self.role} speaks protocol {codec.PROTOCOL}; "
                "use the same Glovebox version on both sides"
            )
        if "nonce" in hello:
            evidence = self.evidence(handshake.Challenge.parse(hello).nonce)
            channel.send(codec.encode(evidence.to_message()))
            return False
        token = handshake.Hello.parse(hello).token.encode()
        if self._token and not hmac.compare_digest(token, self._token.encode()):
            raise EnclaveError(
                f"the access token is missing or wrong; ask the {self.role}'s operator"
            )
        if not self._clients.acquire(blocking=False):
            raise EnclaveError(
                f"the {self.role} is at its limit of {MAX_CONNECTIONS} connections; close an "
                "Enclave that you no longer need, or try again later"
            )
        cleanup.callback(self._clients.release)
        channel.send(codec.encode(self.welcome().to_message()))
        return True


class Server(Listener):
    """One enclave. Its keys are made here and never stored, so a restart voids every grant."""

    role = "enclave"
    token_variable = "GLOVEBOX_TOKEN"

    def __init__(
        self,
        address: str,
        token: str | None = None,
        memory: int | None = None,
        workers: "Workers | None" = None,
    ) -> None:
        super().__init__(address, token)
        self._state = EnclaveState(Memory(memory or default_limit()), workers)

    def welcome(self) -> handshake.EnclaveWelcome:
        key = self._state.grant_key.public_key().public_bytes_raw()
        return handshake.EnclaveWelcome(key, native.kernels() is not None)

    def evidence(self, nonce: bytes) -> handshake.ChallengeReply:
        grant_key = self.welcome().grant_key
        evidence = make_evidence(report_data(nonce, self.fingerprint, grant_key))
        return handshake.ChallengeReply(grant_key, *evidence)

    def session(self) -> EnclaveSession:
        return EnclaveSession(self._state)


def _forbid_core_dumps() -> None:
    """Best effort. Gramine has no `coredump_filter`, but its memory is encrypted."""
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Linux ignores that limit when it pipes dumps to a program. This leaves the memory out of them.
    with contextlib.suppress(OSError), open("/proc/self/coredump_filter", "r+b", 0) as file:
        file.write(b"0")


@contextlib.contextmanager
def _sending_refusal(channel: Channel) -> Iterator[None]:
    """Send the peer any Error that ends the block."""
    try:
        yield
    except Error as error:
        channel.send(codec.encode(codec.encode_error(error)))


def _serve_requests(channel: Channel, session: "RequestHandler") -> None:
    """Answer requests. While one takes long, heartbeats tell the host that we are still alive.

    A host that hangs up or sends anything meanwhile has given up on it, so it is stopped.
    """
    lock, ended, busy = threading.Lock(), threading.Event(), False
    if native.module():  # For this thread, and for the threads that it hands work to.
        native.module().flush_denormals()

    def beat() -> None:
        with contextlib.suppress(OSError):
            while not ended.wait(_HEARTBEAT_SECONDS):
                with lock:
                    if busy and channel.has_input():
                        session.stop()
                    elif busy:
                        channel.send([codec.HEARTBEAT])
        session.stop()

    threading.Thread(target=beat, daemon=True).start()
    try:
        while True:
            channel.wait()
            try:
                if (request := channel.receive(admit=session.admit)) is None:
                    continue
                # No host is reading after a `free`, so a heartbeat would only sit in its buffer.
                busy = request.get("type") != "free"
                reply = session.answer(request)
            except MessageDropped:
                reply = codec.encode_error(out_of_memory())
            with lock:
                busy = False
            if reply is not None:
                channel.send(codec.encode(reply))
            request = reply = None
            session.end_request()
    finally:
        ended.set()
