"""What is particular to granting a pool: trusting each member, and splitting the budget."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from typing import Any

from glovebox.errors import AttestationError, Error, ShapeError
from glovebox.owner.roster import RosterEntry, pool_fingerprint
from glovebox.sealed.grant import FINGERPRINT, Policy
from glovebox.wire.handshake import EnclaveWelcome


def split_policy(whole: Policy, members: int) -> Policy:
    """Each member's policy. The parts are equal, and rounded down so as never to exceed `whole`."""
    part = dataclasses.replace(
        whole,
        reveal_bytes=whole.reveal_bytes // members,
        epsilon=_equal_part(whole.epsilon, members),
        delta=_equal_part(whole.delta, members),
    )
    if whole.reveal_bytes and not part.reveal_bytes:
        raise ShapeError(
            f"--reveal-bytes is split among the pool's {members} members, and "
            f"{whole.reveal_bytes} leaves each with none. A metric takes 4 or 8 bytes of one "
            "member's part. Give more, or ask for a smaller pool."
        )
    if whole.epsilon and not (part.epsilon and part.delta):
        raise ShapeError(f"--epsilon or --delta is too small to split among {members} members.")
    return part


def _equal_part(whole: float, members: int) -> float:
    """An enclave counts a budget as the decimal that it prints as, so this does too."""
    exact = Fraction(repr(whole)) / members
    part = float(exact)
    while Fraction(repr(part)) > exact:
        part = math.nextafter(part, 0)
    return part


def check_members(
    members: Sequence[RosterEntry], trust_key: str | Iterable[str] | None, trust: Mapping[str, Any]
) -> dict[str, EnclaveWelcome]:
    """Connect to every member, and return their welcomes by fingerprint. One failure raises.

    A key in a roster is only the host's claim. It counts once `trust_key` covers it, or the
    member's hardware has attested it. No member is sent a token before that.
    """
    if (trust_key is None) == (trust.get("measurement") is None):
        raise AttestationError(
            "The host writes the roster, so it cannot vouch for its own members. Give exactly one "
            "of --measurement, which every member's hardware must attest, and --trust-key, with "
            "the pool's fingerprint from an operator whom you trust."
        )
    if trust_key is not None:
        _require_trusted([member.key for member in members], trust_key)
    welcomes = {}
    for number, member in enumerate(members, 1):
        try:
            welcomes[member.key] = _welcome(member, trust)
        except Error as error:
            raise type(error)(
                f"Nothing was granted, because of member {number} of {len(members)}: {error}"
            ) from None
    return welcomes


def _require_trusted(keys: Sequence[str], trust_key: str | Iterable[str]) -> None:
    """No message gives the fingerprint that would pass: it must come from someone trusted."""
    given = [trust_key] if isinstance(trust_key, str) else list(trust_key)
    if not all(isinstance(key, str) for key in given):
        raise TypeError("trust_key must be a fingerprint, or a list of them")
    trusted = {key.strip().lower() for key in given}
    if not trusted or not all(map(FINGERPRINT.fullmatch, trusted)):
        raise AttestationError(
            "--trust-key takes 64 hex digits. Give the pool's fingerprint, or repeat the flag "
            "with each member's."
        )
    untrusted = [number for number, key in enumerate(keys, 1) if key not in trusted]
    if not untrusted or pool_fingerprint(keys) in trusted:
        return
    if len(trusted) == 1 and len(untrusted) == len(keys):
        raise AttestationError(
            "The roster does not list the pool that you trust: a member was added, removed, "
            "replaced or restarted. Get the roster and the pool's fingerprint again, and take the "
            "fingerprint only from an operator whom you trust."
        )
    raise AttestationError(
        f"Member {untrusted[0]} of the roster has a key that you did not give. Repeat --trust-key "
        f"for all {len(keys)} members, or give the pool's fingerprint. Take those from an operator "
        "whom you trust, not from the roster."
    )


def _welcome(member: RosterEntry, trust: Mapping[str, Any]) -> EnclaveWelcome:
    from glovebox.client.connection import connect

    options = dict(trust)
    if trust.get("measurement") is None:
        options["trust_key"] = member.key
    if member.token:
        options["token"] = member.token
    with closing(connect(member.address, **options)) as connection:
        # Without this, one attested enclave could be listed under several made-up keys.
        if connection.fingerprint != member.key:
            raise AttestationError(
                f"the enclave at {member.address} does not have the key that the roster lists. An "
                "enclave makes a new key at each start: ask the host for a new roster"
            )
        return connection.welcome
