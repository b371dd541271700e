"""Which table a table's statistics and category names came from. Only the owner can read this.

The table that they were computed from is the **origin**: the table itself, or the first in its
chain of `--like`. The origin is encrypted into a table's id, so it goes wherever the file goes.
Without the owner's key, such an id cannot be told from random bytes.
"""

import os
from collections.abc import Sequence

import msgpack
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from glovebox.sealed.keys import derive
from glovebox.sealed.owner_key import OwnerKey

# An origin is identified by this many leading bytes of its id, which are always random.
ORIGIN_SIZE = 8
DIGEST_SIZE = 16
_NONCE_SIZE = 16
# Distinguishes an id that records an origin from a wholly random one.
_ORIGIN_MARKER = bytes(8)


def new_table_id(owner: OwnerKey, origin: bytes | None = None) -> bytes:
    """An id that no table has yet. It records `origin`, or else that the table is its own."""
    nonce = os.urandom(_NONCE_SIZE)
    return nonce + _aes_ctr(owner, nonce, _ORIGIN_MARKER + (origin or nonce[:ORIGIN_SIZE]))


def recorded_origin(owner: OwnerKey, id: bytes) -> bytes | None:
    """The origin that an id records, if any. Use only ids that the key has authenticated."""
    plain = _aes_ctr(owner, id[:_NONCE_SIZE], id[_NONCE_SIZE:])
    return plain.removeprefix(_ORIGIN_MARKER) if plain.startswith(_ORIGIN_MARKER) else None


def is_other_table(origin: bytes | None, id: bytes) -> bool:
    """Whether `origin` is known, and is not the table with this id."""
    return origin not in (None, id[:ORIGIN_SIZE])


def column_digest(
    owner: OwnerKey, name: str, categories: Sequence[str] | None, statistics: Sequence[float]
) -> bytes:
    """Equal for a column and its copies under `--like`. It shows nothing else without the key."""
    mac = HMAC(derive(owner.secret, b"", "column"), SHA256())
    mac.update(msgpack.packb([name, categories, list(statistics)]))
    return mac.finalize()[:DIGEST_SIZE]


def _aes_ctr(owner: OwnerKey, nonce: bytes, data: bytes) -> bytes:
    """Counter mode is its own inverse. The header's MAC authenticates the id."""
    cipher = Cipher(algorithms.AES(derive(owner.secret, b"", "origin")), modes.CTR(nonce))
    return cipher.encryptor().update(data)
