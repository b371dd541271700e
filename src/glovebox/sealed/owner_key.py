"""The owner's key: its file, and the table keys that it derives."""

import os
import re
from dataclasses import dataclass, field

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.keys import KEY_SIZE, SALT_SIZE, TableKey, derive

KEY_PREFIX = b"glovebox-owner-key/"
APPROVAL_PREFIX = b"glovebox-approval/"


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
    if data.startswith(APPROVAL_PREFIX):
        raise IntegrityError("This is an approval, not an owner key. Pass it with --approval.")
    if line is None:
        raise IntegrityError("This is not an owner key. `glovebox keygen` makes one.")
    if line[1] != b"1":
        raise UnsupportedError("This key comes from a later Glovebox. Upgrade glovebox-ml.")
    if not re.fullmatch(rb"[0-9a-f]{64}", line[2]):
        raise IntegrityError("This owner key is damaged. Restore it from a backup.")
    return OwnerKey(bytes.fromhex(line[2].decode()))
