"""The file of a grant that protects persons: an ordinary grant file, then each row's person.

No enclave reads this container. The host sends it the two parts.
"""

import os
import struct
from typing import BinaryIO, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from glovebox.sealed.fields import malformed
from glovebox.sealed.grant import GRANT_ID_SIZE
from glovebox.sealed.keys import TableKey, derive
from glovebox.sealed.records import encode_array

# One message of AES-GCM holds less than 2^31 bytes, and a row takes four.
MAX_TABLE_ROWS = 500_000_000
_LENGTH = struct.Struct("<I")
_VERSION_LINES = (b"glovebox-grant/2\n", b"glovebox-pool-grant/2\n")


class SealedPersons(NamedTuple):
    """Encrypted person numbers. They open only under a grant with this id."""

    grant_id: bytes
    data: bytes


def seal_persons(table: TableKey, numbers: np.ndarray) -> SealedPersons:
    """`numbers` is int32 [rows]. The id is new, so the key encrypts one message only."""
    id = os.urandom(GRANT_ID_SIZE)
    cipher = AESGCM(derive(table.key, id, "persons"))
    return SealedPersons(id, cipher.encrypt(bytes(12), encode_array(numbers), None))


def encode_grant_file(grant: bytes, persons: bytes) -> list[bytes]:
    """The pieces of the file for one enclave's or a pool's `grant`, and the persons if any."""
    if not persons:
        return [grant]
    prefix, _, _ = grant.partition(b"/")
    return [prefix + b"/2\n", _LENGTH.pack(len(grant)), grant, persons]


def read_grant_file(stream: BinaryIO, limit: int) -> tuple[bytes, bytes]:
    """The grant, of which at most `limit` bytes are read, and the encrypted persons if any."""
    line = stream.readline(max(map(len, _VERSION_LINES)))
    if line not in _VERSION_LINES:
        return line + stream.read(limit - len(line)), b""
    size = int.from_bytes(stream.read(_LENGTH.size), "little")
    grant = stream.read(min(size, limit))
    if size > limit or not (persons := stream.read()):
        raise malformed("grant")
    return grant, persons
