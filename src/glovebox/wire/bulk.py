"""Carries a link to a worker in AES-256-GCM records, under a key that was sent through TLS.

TLS's own records hold 16 KiB, and `ssl` makes system calls for each. These cost a third as much.
"""

import itertools
import socket
import ssl
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from glovebox.wire.codec import LENGTH

RECORD_SIZE, _TAG_SIZE = 1 << 18, 16


class BulkSocket(socket.socket):
    """Takes over the connection of `secure`, on which no TLS record may be unread.

    A record is its length, its ciphertext and its tag. The nonces count up, even ones from the
    enclave and odd ones from the worker, so a record that is altered, moved or reflected raises.
    """

    def __init__(self, secure: ssl.SSLSocket, key: bytes, is_worker: bool) -> None:
        super().__init__(fileno=secure.detach())
        self.settimeout(secure.gettimeout())
        self._cipher, self._unread = AESGCM(key), memoryview(b"")
        self._sent, self._received = (itertools.count(odd, 2) for odd in (is_worker, not is_worker))
        self._outgoing, self._incoming, self._plain = (
            memoryview(bytearray(RECORD_SIZE + _TAG_SIZE)) for _ in range(3)
        )

    def sendall(self, data: Any, flags: int = 0) -> None:
        for start in range(0, len(data), RECORD_SIZE):
            part = data[start : start + RECORD_SIZE]
            record = self._outgoing[: len(part) + _TAG_SIZE]
            self._cipher.encrypt_into(next(self._sent).to_bytes(12), part, None, record)
            super().sendall(LENGTH.pack(len(part)), socket.MSG_MORE)
            super().sendall(record)

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        if not self._unread:
            (size,) = LENGTH.unpack(self._read(LENGTH.size))
            record, self._unread = self._read(size + _TAG_SIZE), self._plain[:size]
            self._cipher.decrypt_into(next(self._received).to_bytes(12), record, None, self._unread)
        part, self._unread = self._unread[:nbytes], self._unread[nbytes:]
        buffer[: len(part)] = part
        return len(part)

    def pending(self) -> int:
        return len(self._unread)

    def _read(self, size: int) -> memoryview:
        rest = data = self._incoming[:size]
        while rest:
            if not (count := super().recv_into(rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return data
