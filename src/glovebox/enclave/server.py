"""Accepts connections, and gives each a session on a thread of its own."""

import contextlib
import hmac
import socket
import threading
from typing import NoReturn

from glovebox.enclave.memory import Memory, default_limit
from glovebox.enclave.session import Session, Shared
from glovebox.errors import EnclaveError, Error
from glovebox.wire import codec, tls
from glovebox.wire.channel import Channel

MAX_CONNECTIONS = 32
_GREETING_SECONDS = 10.0
_HEARTBEAT_SECONDS = 0.25


class Server:
    """One enclave. Its keys are made here and never stored, so a restart voids every grant."""

    def __init__(self, address: str, token: str | None = None, memory: int | None = None) -> None:
        self._token = token
        self._shared = Shared(Memory(memory or default_limit()))
        self._context, self.fingerprint = tls.server_context()
        host, port = tls.parse_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, port), family=family)
        self.address = tls.format_address(*self._listener.getsockname()[:2])
        self._slots = threading.Semaphore(MAX_CONNECTIONS)

    def serve(self) -> NoReturn:
        print(f"listening on {self.address} key {self.fingerprint}", flush=True)
        while True:
            with contextlib.suppress(ConnectionError):
                connection, _ = self._listener.accept()
                if self._slots.acquire(blocking=False):
                    threading.Thread(target=self._attend, args=(connection,), daemon=True).start()
                else:
                    connection.close()

    def _attend(self, connection: socket.socket) -> None:
        # Nothing is logged: a traceback could hold plaintext.
        try:
            with contextlib.suppress(Exception), connection:
                connection.settimeout(_GREETING_SECONDS)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._context.wrap_socket(connection, server_side=True) as secure:
                    channel = Channel(secure)
                    try:
                        self._greet(channel)
                        secure.settimeout(None)
                        _converse(channel, Session(self._shared))
                    except Error as error:
                        channel.send(codec.encode(codec.encode_error(error)))
        finally:
            self._slots.release()

    def _greet(self, channel: Channel) -> None:
        hello = channel.receive(codec.GREETING_CAPS) or {}
        if codec.field(hello, "protocol", int) != codec.PROTOCOL:
            raise EnclaveError(
                f"this enclave speaks protocol {codec.PROTOCOL}; "
                "use the same Glovebox version on both sides"
            )
        token = codec.field(hello, "token", str).encode()
        if self._token is not None and not hmac.compare_digest(token, self._token.encode()):
            raise EnclaveError("the access token is missing or wrong; ask the enclave's operator")
        key = self._shared.grant_key.public_key().public_bytes_raw()
        channel.send(codec.encode({"grant_key": key}))


def _converse(channel: Channel, session: Session) -> None:
    """Answer requests. While one takes long, heartbeats tell the host that we are still alive."""
    lock, ended, busy = threading.Lock(), threading.Event(), False

    def beat() -> None:
        with contextlib.suppress(OSError):
            while not ended.wait(_HEARTBEAT_SECONDS):
                with lock:
                    if busy:
                        channel.send([codec.HEARTBEAT])

    threading.Thread(target=beat, daemon=True).start()
    try:
        while True:
            if (request := channel.receive()) is None:
                continue
            # No host is reading after a `free`, so a heartbeat then would only sit in its buffer.
            busy = request.get("type") != "free"
            reply = session.answer(request)
            with lock:
                busy = False
            if reply is not None:
                channel.send(codec.encode(reply))
            del request, reply
    finally:
        ended.set()
