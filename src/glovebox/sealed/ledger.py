"""The ledger: the grants of one owner key that disclose anything, under a MAC that shows damage."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.fields import binary, record, typed, unpack
from glovebox.sealed.grant import Policy, parse_policy
from glovebox.sealed.header import MAC_SIZE
from glovebox.sealed.keys import SALT_SIZE, derive
from glovebox.sealed.lineage import DIGEST_SIZE
from glovebox.sealed.owner_grant import encode_policy
from glovebox.sealed.owner_key import OwnerKey

LEDGER_PREFIX = b"glovebox-ledger/"
_VERSION_LINE = LEDGER_PREFIX + b"1\n"

_LATER_VERSION = "This ledger comes from a later Glovebox. Upgrade glovebox-ml."
_DAMAGED = (
    "This ledger is damaged or belongs to another key, so the budgets granted so far are unknown. "
    "Restore it from a backup. Moving it away starts every count again from zero."
)


@dataclass(frozen=True)
class Entry:
    """One grant: its table's id, and what it allowed.

    Unless the id names another table as its origin (see `glovebox.sealed.lineage`), `columns` has
    each column's digest, and `borrowed` tells whether the table's statistics and category names
    were copied from another table.
    """

    table: bytes
    policy: Policy
    columns: frozenset[bytes] = frozenset()
    borrowed: bool = False

    @property
    def is_budget(self) -> bool:
        return bool(self.policy.reveal_bytes or self.policy.epsilon)


def encode_ledger(entries: Sequence[Entry], owner: OwnerKey) -> bytes:
    """The contents of a ledger file."""
    grants = list(map(_encode_entry, entries))
    signed: bytes = _VERSION_LINE + msgpack.packb({"grants": grants})
    return signed + _mac(signed, owner).finalize()


def parse_ledger(data: bytes, owner: OwnerKey) -> list[Entry]:
    """Check and read a ledger file. Raises IntegrityError, or UnsupportedError for a later one."""
    line = re.match(LEDGER_PREFIX + rb"[1-9][0-9]{0,4}\n", data)
    if line and line[0] != _VERSION_LINE:
        raise UnsupportedError(_LATER_VERSION)
    if line is None:
        raise IntegrityError(_DAMAGED)
    signed = data[:-MAC_SIZE]
    try:
        _mac(signed, owner).verify(data[-MAC_SIZE:])
        body = record(unpack(signed[len(_VERSION_LINE) :], "ledger"), "grants", "ledger")
        return [_parse_entry(item) for item in typed(body["grants"], list, "ledger")]
    except (InvalidSignature, IntegrityError):
        raise IntegrityError(_DAMAGED) from None
    except UnsupportedError:
        raise UnsupportedError(_LATER_VERSION) from None


def _encode_entry(entry: Entry) -> dict[str, Any]:
    policy = encode_policy(entry.policy)
    if entry.columns:
        # This goes inside the policy, where an older Glovebox reports an unknown field as a later
        # version. Anywhere else it would report a damaged ledger.
        policy["lineage"] = {"columns": sorted(entry.columns), "borrowed": entry.borrowed}
    return {"table": entry.table, "policy": policy}


def _parse_entry(value: Any) -> Entry:
    item = record(value, "table policy", "ledger")
    policy = dict(typed(item["policy"], dict, "policy"))
    lineage = policy.pop("lineage", {"columns": [], "borrowed": False})
    digests = typed(record(lineage, "columns borrowed", "ledger")["columns"], list, "ledger")
    return Entry(
        binary(item["table"], SALT_SIZE, "table id"),
        parse_policy(policy),
        frozenset(binary(digest, DIGEST_SIZE, "ledger") for digest in digests),
        typed(lineage["borrowed"], bool, "ledger"),
    )


def _mac(signed: bytes, owner: OwnerKey) -> HMAC:
    mac = HMAC(derive(owner.secret, b"", "ledger"), SHA256())
    mac.update(signed)
    return mac
