"""A limit on the whole of an exchange with a peer."""

import contextlib
import socket
import ssl
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deadline(secure: ssl.SSLSocket, seconds: float) -> Iterator[None]:
    """Hang up if the block lasts longer. A socket's timeout would start again with each byte."""

    def hang_up() -> None:
        with contextlib.suppress(OSError):
            # SSLSocket.shutdown would also drop the TLS layer, under the thread that is using it.
            socket.socket.shutdown(secure, socket.SHUT_RDWR)

    timer = threading.Timer(seconds, hang_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
