"""The encrypted body of a sealed file: records, each cut into AES-256-GCM chunks.

A chunk's nonce is its record, its place in that record and whether it ends the file, so any record
can be opened alone, and no chunk is valid anywhere else. The key depends on the header's HMAC.
"""

import struct
from collections.abc import Callable, Iterator

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from glovebox.errors import IntegrityError
from glovebox.sealed.fields import malformed
from glovebox.sealed.header import MAC_SIZE, Header, authenticate
from glovebox.sealed.keys import derive

CHUNK_SIZE = 1 << 20
TAG_SIZE = 16


class RecordCipher:
    """Seals and opens the records of one file, in any order. It authenticates the header first."""

    def __init__(self, header: Header, file_key: bytes) -> None:
        authenticate(header, file_key)
        self._header = header
        self._aead = AESGCM(derive(file_key, header.raw[-MAC_SIZE:], "chunks"))

    def sealed_size(self, index: int) -> int:
        return self._header.record_size(index) + TAG_SIZE * self._chunks(index)

    def seal(self, index: int, plain: bytes | memoryview) -> Iterator[bytes]:
        """Yield a record's chunks. Sealing one index twice would reuse its nonces."""
        if index >= self._header.records or len(plain) != self._header.record_size(index):
            raise ValueError(f"record {index} does not match the header")
        view = memoryview(plain)
        for part in range(self._chunks(index)):
            piece = view[part * CHUNK_SIZE : (part + 1) * CHUNK_SIZE]
            yield self._aead.encrypt(self._nonce(index, part), piece, None)

    def open(self, index: int, sealed: bytes | bytearray | memoryview) -> bytes:
        """The plaintext of a record, from its `sealed_size(index)` bytes."""
        view, step = memoryview(sealed), CHUNK_SIZE + TAG_SIZE
        try:
            return b"".join(
                self._aead.decrypt(self._nonce(index, part), view[part * step :][:step], None)
                for part in range(self._chunks(index))
            )
        except InvalidTag:
            raise IntegrityError(
                f"The file was altered or damaged in record {index + 1} of "
                f"{self._header.records}. Get a fresh copy."
            ) from None

    def _chunks(self, index: int) -> int:
        return max(1, -(-self._header.record_size(index) // CHUNK_SIZE))

    def _nonce(self, index: int, part: int) -> bytes:
        last = index == self._header.records - 1 and part == self._chunks(index) - 1
        return struct.pack("<Q", index)[:7] + struct.pack("<I?", part, last)


class RecordReader:
    """Opens records in order, from pieces of any size. It buffers at most one record."""

    def __init__(self, header: Header, file_key: bytes) -> None:
        self._cipher = RecordCipher(header, file_key)
        self._records = header.records
        self._next = 0
        self._buffer = bytearray()
        self._failed = False

    def feed(self, data: bytes | memoryview, accept: Callable[[int, bytes], None]) -> None:
        """Call `accept(index, plaintext)` for each record that `data` completes."""
        self._begin()
        view = memoryview(data).cast("B")
        while view:
            if self._next == self._records:
                raise IntegrityError("The file has bytes after its end. Get a fresh copy.")
            wanted = self._cipher.sealed_size(self._next) - len(self._buffer)
            self._buffer += view[:wanted]
            if len(view) >= wanted:
                sealed, self._buffer = self._buffer, bytearray()
                accept(self._next, self._cipher.open(self._next, sealed))
                self._next += 1
            view = view[wanted:]
        self._failed = False

    def finish(self) -> None:
        self._begin()
        if self._next < self._records:
            raise IntegrityError(
                f"The file is cut short in record {self._next + 1} of {self._records}. "
                "Copy it again."
            )
        self._failed = False

    def _begin(self) -> None:
        if self._failed:
            raise IntegrityError("This file has already failed its checks. Get a fresh copy.")
        # Cleared only on success, so that every exception leaves the reader failed.
        self._failed = True


def encode_array(array: np.ndarray) -> memoryview:
    """An array's elements, little-endian and in C order."""
    if array.dtype == np.bool_:
        array = array.view(np.uint8) != 0  # NumPy takes any nonzero byte for true; we write 1
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    return flat.view(np.uint8).data


def decode_array(data: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """The inverse of `encode_array`: an aligned, writable copy."""
    if dtype == "bool" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise malformed("boolean")
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).reshape(shape).astype(dtype)
