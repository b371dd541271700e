"""The owner's key, and the keys derived from it."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from glovebox.errors import IntegrityError, UnsupportedError

KEY_SIZE = 32
SALT_SIZE = 32
KEY_PREFIX = b"glovebox-owner-key/"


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


@dataclass(frozen=True)
class OwnerKey:
    """The secret from which the keys of all of one owner's tables are derived."""

    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> "OwnerKey":
        return cls(os.urandom(KEY_SIZE))

    def encode(self) -> bytes:
        """The contents of the key file."""
        return KEY_PREFIX + b"1 " + self.secret.hex().encode() + b"\n"

    def table_key(self, id: bytes) -> TableKey:
        """The key of the table whose header gives this id."""
        return TableKey(id, derive(self.secret, id, "table"))

    def new_table_key(self) -> TableKey:
        """A key that no table has yet. Seal one file with it, never two."""
        return self.table_key(os.urandom(SALT_SIZE))


def parse_owner_key(data: bytes) -> OwnerKey:
    """Read the contents of a key file. Errors never quote them."""
    line = re.fullmatch(KEY_PREFIX + rb"([0-9]{1,5}) (.*)", data.strip(), re.DOTALL)
    if line is None:
        raise IntegrityError("This is not an owner key. `glovebox keygen` makes one.")
    if line[1] != b"1":
        raise UnsupportedError("This key comes from a later Glovebox. Upgrade glovebox-ml.")
    if not re.fullmatch(rb"[0-9a-f]{64}", line[2]):
        raise IntegrityError("This owner key is damaged. Restore it from a backup.")
    return OwnerKey(bytes.fromhex(line[2].decode()))


def distinct(tables: Iterable[TableKey]) -> list[TableKey]:
    """Sort tables and drop repeats.

    Two keys that claim one id both stay. Were either dropped, a host could get a result sealed
    under its own key alone by giving its table the id of someone else's. Their order is as secret
    as they are, and must not show in a header.
    """
    return sorted(set(tables), key=lambda table: (table.id, table.key))


def combine(tables: Iterable[TableKey], salt: bytes) -> bytes:
    """The key of a file that depends on these tables. Deriving it takes all of their keys."""
    return derive(b"".join(table.id + table.key for table in distinct(tables)), salt, "combined")
