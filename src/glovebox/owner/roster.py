"""The roster: a JSON file that lists a pool's members. The host writes it, and it proves none."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from glovebox.errors import EnclaveError, IntegrityError, TableError, UnsupportedError
from glovebox.owner.paths import errors_with_path
from glovebox.owner.reading.source import format_names
from glovebox.owner.schemas.documents import Properties, read_json
from glovebox.sealed.files import StrPath, atomic_write
from glovebox.sealed.grant import FINGERPRINT
from glovebox.sealed.pool_grant import MAX_MEMBERS
from glovebox.wire.tls import parse_address

ROSTER_FORMAT = "glovebox-roster/1"
_MAX_FILE_SIZE = 1 << 20
_ADDRESS_CHARACTERS = re.compile(r"[\w.:%\[\]-]{1,300}", re.ASCII)
_TOKEN = re.compile("[!-~]{16,1024}")


@dataclass(frozen=True)
class RosterEntry:
    """One member: where it listens, its fingerprint, and its access token if the host gives it."""

    address: str
    key: str
    token: str | None = field(default=None, repr=False)


def pool_fingerprint(keys: Iterable[str]) -> str:
    """One fingerprint for a set of members. It ignores their order and their addresses."""
    lines = [ROSTER_FORMAT, *sorted(keys)]
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()


def write_roster(path: StrPath, members: Sequence[RosterEntry]) -> str:
    """Write a roster, with mode 0600 since it may hold tokens. Returns the pool's fingerprint."""
    listed = [{name: text for name, text in asdict(m).items() if text} for m in members]
    document = {"format": ROSTER_FORMAT, "members": listed}
    checked = _parse_roster(document)
    with atomic_write(path, private=True) as stream:
        stream.write(f"{json.dumps(document, indent=2)}\n".encode())
    return pool_fingerprint(member.key for member in checked)


def read_roster(path: StrPath) -> list[RosterEntry]:
    """A roster's members, all different. Raises IntegrityError, or UnsupportedError if later."""
    with errors_with_path(path):
        try:
            return _parse_roster(read_json(path, "roster", _MAX_FILE_SIZE))
        except TableError as error:
            raise IntegrityError(str(error)) from None


def _parse_roster(document: Any) -> list[RosterEntry]:
    version = document.get("format") if isinstance(document, dict) else None
    if not re.fullmatch("glovebox-roster/[1-9][0-9]{0,4}", str(version)):
        raise IntegrityError(
            f'This is not a roster, which has "format": "{ROSTER_FORMAT}". The host makes one '
            "with pool.write_roster."
        )
    if version != ROSTER_FORMAT:
        raise UnsupportedError("This roster comes from a later Glovebox. Upgrade glovebox-ml.")
    roster = Properties(document, "The roster")
    roster.take("format")
    listed = roster.take("members", list, [])
    _refuse_others(roster, "format and members")
    if not 1 <= len(listed) <= MAX_MEMBERS:
        raise IntegrityError(
            f"A roster lists 1 to {MAX_MEMBERS} members, and this one lists {len(listed):,}."
        )
    members = [_parse_member(item, number) for number, item in enumerate(listed, 1)]
    _refuse_repeats("key", [member.key for member in members])
    _refuse_repeats("address", [member.address.lower() for member in members])
    return members


def _parse_member(item: Any, number: int) -> RosterEntry:
    """No message quotes a value, which could be a token or drive the terminal."""
    member = Properties(item, f"Member {number}")
    address, key, token = (
        member.take(name, str, "").strip() for name in ("address", "key", "token")
    )
    _refuse_others(member, "address, key and token")
    if not _is_address(address):
        raise member.error('address must be HOST:PORT, as in "10.0.0.5:7000".')
    if not FINGERPRINT.fullmatch(key.lower()):
        raise member.error("key must be the 64 hex digits that the enclave printed after `key`.")
    if token and not _TOKEN.fullmatch(token):
        raise member.error("token must have 16 to 1,024 ASCII characters, without spaces.")
    return RosterEntry(address, key.lower(), token or None)


def _is_address(text: str) -> bool:
    try:
        parse_address(text)
    except EnclaveError:
        return False
    return bool(_ADDRESS_CHARACTERS.fullmatch(text))


def _refuse_others(found: Properties, allowed: str) -> None:
    if others := found.left():
        raise found.error(
            f"it may have only {allowed}, and has {format_names([n[:40] for n in others])}. What "
            "to trust and what to allow are said by the owner's flags, never by a roster."
        )


def _refuse_repeats(what: str, values: Sequence[str]) -> None:
    for number, value in enumerate(values, 1):
        if (first := values.index(value) + 1) != number:
            raise IntegrityError(
                f"Members {first} and {number} have the same {what}. List each enclave once."
            )
