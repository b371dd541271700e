"""Keeping count, in a file beside the key, of the budgets that it has granted."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glovebox.errors import PolicyError
from glovebox.owner.paths import naming
from glovebox.sealed import OwnerKey, Policy
from glovebox.sealed.files import StrPath, atomic_write
from glovebox.sealed.ledger import Entry, encode_ledger, parse_ledger


class Ledger:
    """The ledger of one key file. A link to the key shares it."""

    def __init__(self, key: StrPath, owner: OwnerKey) -> None:
        self.path = Path(f"{os.path.realpath(key)}.ledger")
        self._owner = owner

    def check(self, table: bytes, policy: Policy, again: bool) -> None:
        """Raise whatever `record` would, if nothing else is granted meanwhile."""
        _total(self._read(), Entry(table, policy), again)

    def record(self, table: bytes, policy: Policy, again: bool) -> int:
        """Add a budget, and return the bytes granted for that table in all.

        Raises PolicyError if the table already has a budget, unless `again`.
        """
        new = Entry(table, policy)
        with _locked(Path(f"{self.path}.lock")):
            entries = self._read()
            total = _total(entries, new, again)
            with atomic_write(self.path, private=True, ledger=True) as stream:
                stream.write(encode_ledger([*entries, new], self._owner))
        return total

    def _read(self) -> list[Entry]:
        # A link that leads nowhere is a ledger out of reach, not the lack of one.
        if not os.path.lexists(self.path):
            return []
        with naming(self.path):
            return parse_ledger(self.path.read_bytes(), self._owner)


def _total(entries: list[Entry], new: Entry, again: bool) -> int:
    so_far = sum(entry.policy.reveal_bytes for entry in entries if entry.table == new.table)
    total = so_far + new.policy.reveal_bytes
    if so_far and not again:
        raise PolicyError(
            f"Budgets add up, and this table's come to {so_far:,} bytes so far, used or not. "
            f"Pass --again to bring the total to {total:,}."
        )
    return total


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Wait for a lock that ends with the process. Deleting its file would let two hold it."""
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(stream.fileno(), msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.flock(stream, fcntl.LOCK_EX)
        yield
