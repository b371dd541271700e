"""Carries a link to a worker in AES-256-GCM records, under a key that was sent through TLS.

TLS's own records hold 16 KiB, and the system calls for each would be most of a product's cost.
"""

import itertools
import socket
import ssl
from typing import Any

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from glovebox.wire.codec import LENGTH

RECORD_SIZE, _TAG_SIZE = 1 << 20, 16
_LONGEST = LENGTH.size + RECORD_SIZE + _TAG_SIZE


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
        self._outgoing, self._incoming = (memoryview(bytearray(_LONGEST)) for _ in range(2))

    def sendall(self, data: Any, flags: int = 0) -> None:
        for start in range(0, len(data), RECORD_SIZE):
            part, nonce = data[start : start + RECORD_SIZE], next(self._sent).to_bytes(12)
            record = self._outgoing[: LENGTH.size + len(part) + _TAG_SIZE]
            LENGTH.pack_into(record, 0, len(part))
            self._cipher.encrypt_into(nonce, part, None, record[LENGTH.size :])
            super().sendall(record)

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        if not self._unread:
            (size,) = LENGTH.unpack(self._read(LENGTH.size))
            record, nonce = self._read(size + _TAG_SIZE), next(self._received).to_bytes(12)
            if size <= nbytes:
                return self._cipher.decrypt_into(nonce, record, None, buffer[:size])
            self._unread = memoryview(self._cipher.decrypt(nonce, record, None))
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
