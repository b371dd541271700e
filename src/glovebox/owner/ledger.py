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

    def check(self, table: bytes, policy: Policy, again: bool, void: bool = False) -> None:
        """Raise whatever `record` would, if nothing else is granted meanwhile."""
        _total(self._read(), Entry(table, policy), again, void)

    def record(self, table: bytes, policy: Policy, again: bool, void: bool = False) -> Policy:
        """Add a budget, and return what has been granted for that table in all.

        Raises PolicyError if the table already has a budget, unless `again`, and if it would have
        both an epsilon and bytes to reveal, unless the owner agrees to `void` the guarantee.
        """
        new = Entry(table, policy)
        with _locked(Path(f"{self.path}.lock")):
            entries = self._read()
            total = _total(entries, new, again, void)
            with atomic_write(self.path, private=True, ledger=True) as stream:
                stream.write(encode_ledger([*entries, new], self._owner))
        return total

    def _read(self) -> list[Entry]:
        # A link that leads nowhere is a ledger out of reach, not the lack of one.
        if not os.path.lexists(self.path):
            return []
        with naming(self.path):
            return parse_ledger(self.path.read_bytes(), self._owner)


def _total(entries: list[Entry], new: Entry, again: bool, void: bool) -> Policy:
    earlier = [entry.policy for entry in entries if entry.table == new.table]
    so_far, total = _sum(earlier), _sum([*earlier, new.policy])
    if total.epsilon and total.reveal_bytes and not void:
        raise PolicyError(
            f"Revealed bytes may be raw data, so a table with {_words(total)} has no privacy "
            "guarantee. Give it either --epsilon or --reveal-bytes, or pass --void-guarantee."
        )
    if earlier and not again:
        raise PolicyError(
            f"Budgets add up, and this table's come to {_words(so_far)} so far, used or not. "
            f"Pass --again to bring the total to {_words(total).removesuffix(' bytes')}."
        )
    return total


def _sum(policies: list[Policy]) -> Policy:
    return Policy(
        reveal_bytes=sum(policy.reveal_bytes for policy in policies),
        epsilon=sum(policy.epsilon for policy in policies),
        delta=sum(policy.delta for policy in policies),
    )


def _words(policy: Policy) -> str:
    private = f"epsilon {policy.epsilon:g} and delta {policy.delta:g}"
    size = f"{policy.reveal_bytes:,} bytes"
    if policy.epsilon and policy.reveal_bytes:
        return f"{size} and {private}"
    return private if policy.epsilon else size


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
