"""Keeping count, in a file beside the key, of the budgets and open grants that it has given."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glovebox.errors import Error, PolicyError
from glovebox.owner.exposure import Exposure, exposure
from glovebox.owner.paths import naming
from glovebox.sealed.files import StrPath, atomic_write
from glovebox.sealed.ledger import Entry, encode_ledger, parse_ledger
from glovebox.sealed.owner_key import OwnerKey


class Ledger:
    """The ledger of one key file. A link to the key shares it."""

    def __init__(self, key: StrPath, owner: OwnerKey) -> None:
        self.path = Path(f"{os.path.realpath(key)}.ledger")
        self._owner = owner

    def describes(self, table: bytes) -> bool:
        """Whether it has the table's columns already. `check` reports a ledger that is unusable."""
        try:
            return any(entry.table == table and entry.columns for entry in self._read())
        except (Error, OSError):
            return False

    def check(self, new: Entry, again: bool, void: bool) -> None:
        """Raise whatever `record` would, if nothing else is granted meanwhile."""
        _require_consent(new, exposure(self._read(), new, self._owner), again, void)

    def record(self, new: Entry, again: bool, void: bool) -> Exposure:
        """Add a grant, and return what has been granted of that table in all.

        Raises PolicyError for a table's second budget, unless `again`, and for a budget that gives
        any table both an epsilon and bytes to reveal, unless the owner agrees to `void` the
        guarantee. An open grant needs neither: it says for itself that it gives everything.
        """
        with _locked(Path(f"{self.path}.lock")):
            entries = self._read()
            found = exposure(entries, new, self._owner)
            _require_consent(new, found, again, void)
            with atomic_write(self.path, private=True, ledger=True) as stream:
                stream.write(encode_ledger([*entries, new], self._owner))
        return found

    def _read(self) -> list[Entry]:
        # A link that leads nowhere is a ledger out of reach, not the lack of one.
        if not os.path.lexists(self.path):
            return []
        with naming(self.path):
            return parse_ledger(self.path.read_bytes(), self._owner)


def _require_consent(new: Entry, found: Exposure, again: bool, void: bool) -> None:
    if new.policy.open:
        return
    if not void:
        _require_guarantees(new, found)
    if found.has_earlier_budget and not again:
        raise PolicyError(
            f"Budgets add up, and this table's come to {found.before} so far, used or not. "
            f"Pass --again to bring the total to {str(found.total).removesuffix(' bytes')}."
            f"{_through_like(found)}"
        )


def _require_guarantees(new: Entry, found: Exposure) -> None:
    if found.total.epsilon and found.total.reveal_bytes:
        if new.policy.epsilon and found.before.reveal_bytes:
            remedy = (
                "Earlier bytes cannot be taken back. Pass --void-guarantee to grant an epsilon "
                "that promises nothing."
            )
        elif found.before.epsilon:
            remedy = "Leave out --reveal-bytes, or pass --void-guarantee."
        else:
            remedy = "Give it either --epsilon or --reveal-bytes, or pass --void-guarantee."
        raise PolicyError(
            f"Revealed bytes may be raw data, so a table with {found.total} has no privacy "
            f"guarantee.{_through_like(found)} {remedy}"
        )
    if not new.policy.reveal_bytes:
        return
    for id, origin in found.origins.items():
        if origin.epsilon:
            raise PolicyError(
                "This table was sealed --like another, and holds that table's exact statistics and "
                "category names, so its bytes count as revealed from that table too. With "
                f"{origin}, that table has no privacy guarantee. Its id, which `glovebox inspect` "
                f"shows, is {id.hex()}. Leave out --reveal-bytes and open the results yourself, or "
                "pass --void-guarantee."
            )
    if found.origin_may_be_private:
        raise PolicyError(
            "This table holds another table's exact statistics or category names, but an earlier "
            "Glovebox did not record whose. They may be those of a table that was granted an "
            "--epsilon, whose privacy guarantee revealed bytes would void. Seal this table again, "
            "--like the table that they first came from, or pass --void-guarantee."
        )


def _through_like(found: Exposure) -> str:
    if not (size := found.total.through_like):
        return ""
    return f" Of the bytes, {size:,} were granted on tables sealed --like this one."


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
