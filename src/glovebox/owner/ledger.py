"""The ledger: a file beside the owner's key that records every grant that discloses anything."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from glovebox.errors import Error, PolicyError
from glovebox.owner.grant_totals import Exposure, compute_exposure
from glovebox.owner.paths import errors_with_path
from glovebox.sealed.files import StrPath, atomic_write
from glovebox.sealed.ledger import Entry, encode_ledger, parse_ledger
from glovebox.sealed.owner_key import OwnerKey


class Ledger:
    """The ledger of one key file. A link to the key shares it."""

    def __init__(self, key: StrPath, owner: OwnerKey) -> None:
        self.path = Path(f"{os.path.realpath(key)}.ledger")
        self._owner = owner

    def has_column_digests(self, table: bytes) -> bool:
        """Whether an entry has this table's digests. False for an unusable ledger: see `check`."""
        try:
            return any(entry.table == table and entry.columns for entry in self._read())
        except (Error, OSError):
            return False

    def check(self, new: Entry, again: bool, void_guarantee: bool) -> None:
        """Raise whatever `record` would, if nothing else is granted meanwhile."""
        _require_consent(
            new, compute_exposure(self._read(), new, self._owner), again, void_guarantee
        )

    def record(self, new: Entry, again: bool, void_guarantee: bool) -> Exposure:
        """Add a grant, and return what has been granted of that table in all.

        Raises PolicyError for a table's second budget, unless `again`, and for a budget that gives
        any table both an epsilon and bytes to reveal, unless `void_guarantee`. An open grant
        needs neither flag: asking for one already says that everything may be read.
        """
        with _locked(Path(f"{self.path}.lock")):
            entries = self._read()
            exposure = compute_exposure(entries, new, self._owner)
            _require_consent(new, exposure, again, void_guarantee)
            with atomic_write(self.path, private=True, ledger=True) as stream:
                stream.write(encode_ledger([*entries, new], self._owner))
        return exposure

    def _read(self) -> list[Entry]:
        # A dangling symlink means that the ledger is unreachable, not that there is none.
        if not os.path.lexists(self.path):
            return []
        with errors_with_path(self.path):
            return parse_ledger(self.path.read_bytes(), self._owner)


def _require_consent(new: Entry, exposure: Exposure, again: bool, void_guarantee: bool) -> None:
    if not new.is_budget:
        return
    if not void_guarantee:
        _require_guarantees(new, exposure)
    if exposure.has_earlier_budget and not again:
        raise PolicyError(
            f"Budgets add up, and this table's total is {exposure.before} so far, used or not. "
            f"Pass --again to bring the total to {str(exposure.total).removesuffix(' bytes')}."
            f"{_copies_note(exposure)}{_units_note(exposure)}"
        )


def _require_guarantees(new: Entry, exposure: Exposure) -> None:
    if exposure.total.units and exposure.total.reveal_bytes:
        if new.policy.epsilon and exposure.before.reveal_bytes:
            remedy = (
                "Earlier bytes cannot be taken back. Pass --void-guarantee to grant an epsilon "
                "that promises nothing."
            )
        elif exposure.before.units:
            remedy = "Leave out --reveal-bytes, or pass --void-guarantee."
        else:
            remedy = "Give it either --epsilon or --reveal-bytes, or pass --void-guarantee."
        raise PolicyError(
            f"Revealed bytes may be raw data, so a table with {exposure.total} has no privacy "
            f"guarantee.{_copies_note(exposure)} {remedy}"
        )
    if not new.policy.reveal_bytes:
        return
    for id, origin in exposure.origins.items():
        if origin.units:
            raise PolicyError(
                "This table was sealed --like another, and holds that table's exact statistics and "
                "category names, so its bytes count as revealed from that table too. With "
                f"{origin}, that table has no privacy guarantee. Its id, which `glovebox inspect` "
                f"shows, is {id.hex()}. Leave out --reveal-bytes and open the results yourself, or "
                "pass --void-guarantee."
            )
    if exposure.origin_may_be_private:
        raise PolicyError(
            "This table holds another table's exact statistics or category names, but an earlier "
            "Glovebox did not record whose. They may be those of a table that was granted an "
            "--epsilon, whose privacy guarantee revealed bytes would void. Seal this table again, "
            "--like the table that they first came from, or pass --void-guarantee."
        )


def _units_note(exposure: Exposure) -> str:
    if not 0 < len(exposure.before.units) < len(exposure.total.units):
        return ""
    return (
        " This budget protects another unit than the earlier ones, so no one bound would hold for "
        "a person. Give all of a table's budgets the same --person."
    )


def _copies_note(exposure: Exposure) -> str:
    if not (size := exposure.total.bytes_via_copies):
        return ""
    return f" Of the bytes, {size:,} were granted on tables sealed --like this one."


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a file lock, which dies with the process. The file stays, or two could lock at once."""
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(stream.fileno(), msvcrt.LK_LOCK, 1)
        else:
            import fcntl

            fcntl.flock(stream, fcntl.LOCK_EX)
        yield
