"""Table keys, and the derivation of other keys from them."""

import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from glovebox.errors import IntegrityError

KEY_SIZE = 32
SALT_SIZE = 32


def derive(secret: bytes, salt: bytes, purpose: str) -> bytes:
    """HKDF-SHA-256. Keys for different purposes are independent of each other."""
    return HKDF(SHA256(), KEY_SIZE, salt, f"glovebox/1 {purpose}".encode()).derive(secret)


@dataclass(frozen=True)
class TableKey:
    """One table's public id and secret key. Anyone can copy an id, so it proves nothing alone."""

    id: bytes
    key: bytes = field(repr=False)

    def __post_init__(self) -> None:
        # `combine` joins these without separators, which is unambiguous only at fixed sizes.
        if len(self.id) != SALT_SIZE or len(self.key) != KEY_SIZE:
            raise IntegrityError("A table's id and key must have 32 bytes each.")

    @classmethod
    def generate(cls) -> "TableKey":
        """A random id and key, which no owner's key derives. The enclave's spools use these."""
        return cls(os.urandom(SALT_SIZE), secrets.token_bytes(KEY_SIZE))


def distinct(tables: Iterable[TableKey]) -> list[TableKey]:
    """Sort tables and drop repeats.

    Two different keys with the same id are both kept. Otherwise a host could get a result sealed
    under its own key alone, by giving its table the id of someone else's. The order of such keys
    depends on their secret bytes, so it must not show in a header.
    """
    return sorted(set(tables), key=lambda table: (table.id, table.key))


def combine(tables: Iterable[TableKey], salt: bytes) -> bytes:
    """The key of a file of format 1 or 2. Deriving it takes all of its tables' keys."""
    return derive(b"".join(table.id + table.key for table in distinct(tables)), salt, "combined")


def share_of(table: TableKey, digest: bytes) -> bytes:
    """A table's part of the key of the joint file whose header has this digest, and of no other."""
    return derive(table.id + table.key, digest, "share")


def tag_of(share: bytes) -> bytes:
    """Public. It tells a share from any other, and gives nothing of it away."""
    return derive(share, b"", "tag")


def combine_shares(shares: Iterable[bytes], salt: bytes) -> bytes:
    """The key of a joint file. The order is that of the public tags, so no secrets are compared."""
    return derive(b"".join(sorted(shares, key=tag_of)), salt, "joint")
