"""The encrypted body of a sealed file: records, each cut into AES-256-GCM chunks.

A chunk's nonce holds its record's index, its index in that record and whether it ends the file. So
any record opens alone, and no chunk is valid elsewhere. The key depends on the header's HMAC.
"""

import io
import struct
from collections.abc import Callable, Iterator

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import AEADEncryptionContext, Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from glovebox.errors import IntegrityError
from glovebox.sealed.fields import malformed
from glovebox.sealed.header import DTYPES, MAC_SIZE, Header, authenticate
from glovebox.sealed.keys import derive

CHUNK_SIZE = 1 << 20
TAG_SIZE = 16

_STORED_DTYPES = {name: np.dtype(name).newbyteorder("<") for name in DTYPES}


def sealed_size(size: int) -> int:
    """The size in the file of a record with `size` bytes of plaintext."""
    return size + TAG_SIZE * max(1, -(-size // CHUNK_SIZE))


class RecordCipher:
    """Seals and opens the records of one file, in any order. It authenticates the header first."""

    def __init__(self, header: Header, file_key: bytes) -> None:
        authenticate(header, file_key)
        self._header = header
        self._key = derive(file_key, header.raw[-MAC_SIZE:], "chunks")
        self._aead = AESGCM(self._key)

    def sealed_size(self, index: int) -> int:
        return sealed_size(self._header.record_size(index))

    def seal(self, index: int, plain: bytes | memoryview) -> Iterator[bytes]:
        """Yield a record's chunks. Sealing one index twice would reuse its nonces."""
        if index >= self._header.records or len(plain) != self._header.record_size(index):
            raise ValueError(f"record {index} does not match the header")
        view = memoryview(plain)
        for part in range(self._chunk_count(index)):
            piece = view[part * CHUNK_SIZE : (part + 1) * CHUNK_SIZE]
            yield self._aead.encrypt(self._nonce(index, part), piece, None)

    def open(self, index: int, sealed: bytes | bytearray | memoryview) -> bytes:
        """The plaintext of a record, from its `sealed_size(index)` bytes."""
        view, step = memoryview(sealed), CHUNK_SIZE + TAG_SIZE
        if self._chunk_count(index) == 1:
            return self.open_chunk(index, 0, view[:step])
        plain = io.BytesIO()  # Joining the chunks would hold each twice.
        for part in range(self._chunk_count(index)):
            plain.write(self.open_chunk(index, part, view[part * step :][:step]))
        return plain.getvalue()

    def open_chunk(self, index: int, part: int, sealed: bytes | bytearray | memoryview) -> bytes:
        try:
            return self._aead.decrypt(self._nonce(index, part), sealed, None)
        except InvalidTag:
            raise IntegrityError(
                f"The file was altered or damaged in record {index + 1} of "
                f"{self._header.records}. Get a fresh copy."
            ) from None

    def encryptor(self, index: int, part: int) -> AEADEncryptionContext:
        """Seals one chunk in pieces. Asking twice for one chunk would reuse its nonce."""
        return Cipher(algorithms.AES(self._key), modes.GCM(self._nonce(index, part))).encryptor()

    def _chunk_count(self, index: int) -> int:
        return -(-self.sealed_size(index) // (CHUNK_SIZE + TAG_SIZE))

    def _nonce(self, index: int, part: int) -> bytes:
        last = index == self._header.records - 1 and part == self._chunk_count(index) - 1
        return struct.pack("<Q", index)[:7] + struct.pack("<I?", part, last)


class RecordSealer:
    """Seals one record from pieces of any size, and buffers none. It only ever moves forward."""

    def __init__(self, cipher: RecordCipher, index: int, size: int) -> None:
        self._cipher, self._index = cipher, index
        self._done, self.left = 0, size
        self._chunk: AEADEncryptionContext | None = cipher.encryptor(index, 0)

    def write(self, plain: memoryview) -> list[bytes]:
        """The record's next bytes in the file. An empty record needs one empty write."""
        if len(plain) > self.left:
            raise ValueError(f"record {self._index} does not match the header")
        pieces = []
        while self._chunk is not None and (plain or not self.left):
            room = CHUNK_SIZE - self._done % CHUNK_SIZE
            piece, plain = plain[:room], plain[room:]
            # Restored only on success, so that no nonce is used again after an exception.
            chunk, self._chunk = self._chunk, None
            self._done += len(piece)
            self.left -= len(piece)
            pieces.append(chunk.update(piece))
            if self.left and len(piece) < room:
                self._chunk = chunk
                continue
            pieces.append(chunk.finalize() + chunk.tag)
            if self.left:
                self._chunk = self._cipher.encryptor(self._index, self._done // CHUNK_SIZE)
        return pieces


class RecordReader:
    """Opens records in order, from pieces of any size. It buffers at most one record."""

    def __init__(self, header: Header, file_key: bytes, first: int = 0) -> None:
        self._cipher = RecordCipher(header, file_key)
        self._records, self._next = header.records, first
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
            sealed: bytearray | memoryview = view[:wanted]
            if self._buffer or len(view) < wanted:
                self._buffer += sealed
                sealed = self._buffer
            if len(view) >= wanted:
                self._buffer = bytearray()
                plain = self._cipher.open(self._next, sealed)
                del sealed  # `accept` may copy it, and memory is reserved for only two copies.
                accept(self._next, plain)
                del plain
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


def view_array(data: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """The inverse of `encode_array`, without a copy: it may be read-only and unaligned."""
    # A maximum would be a Python int, whose address tells its value. Valid cells all compare alike.
    if dtype == "bool" and (np.frombuffer(data, np.uint8) > 1).any():
        raise malformed("boolean")
    return np.frombuffer(data, _STORED_DTYPES[dtype]).reshape(shape)


def decode_array(data: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """The inverse of `encode_array`: an aligned, writable copy."""
    return view_array(data, dtype, shape).astype(dtype)
