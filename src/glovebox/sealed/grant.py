"""Grants: a table's key and its policy, encrypted to one run of one enclave."""

import math
import os
import re
from dataclasses import asdict, dataclass, fields
from typing import Any

import msgpack
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from glovebox.errors import AttestationError, IntegrityError, UnsupportedError
from glovebox.sealed.fields import binary, integer, malformed, record, typed, unpack
from glovebox.sealed.keys import KEY_SIZE, SALT_SIZE, TableKey

GRANT_PREFIX = b"glovebox-grant/"
_FIRST_LINE = GRANT_PREFIX + b"1\n"
_ID_SIZE = 16
_MAX_SIZE = 1 << 16
MAX_REVEAL_BYTES = 2**63 - 1
MAX_WORKERS = 64
FINGERPRINT = re.compile("[0-9a-f]{64}")
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


@dataclass(frozen=True)
class Policy:
    """What replies to the host may contain. Every field's default allows nothing."""

    open: bool = False
    reveal_bytes: int = 0
    epsilon: float = 0.0
    delta: float = 0.0
    # The fingerprints of the workers that may get shares, in increasing order.
    workers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Grant:
    """An opened grant. Anyone can make one for a key that they hold, with any id and policy."""

    id: bytes
    table: TableKey
    policy: Policy


def seal_grant(table: TableKey, policy: Policy, enclave_key: bytes) -> bytes:
    """A grant file for the enclave with this raw X25519 public key."""
    terms = encode_policy(policy)
    body = {"id": os.urandom(_ID_SIZE), "table": table.id, "key": table.key, "policy": terms}
    try:
        recipient = X25519PublicKey.from_public_bytes(enclave_key)
        return _FIRST_LINE + _SUITE.encrypt(msgpack.packb(body), recipient, info=_FIRST_LINE)
    except ValueError:
        raise AttestationError("The enclave's key is not a usable X25519 key.") from None


def open_grant(blob: bytes, private_key: X25519PrivateKey) -> Grant:
    """Decrypt and check a grant file.

    Raises IntegrityError if it is not for this key, and UnsupportedError if it has a version or a
    policy field that this enclave could not honour.
    """
    line = re.match(GRANT_PREFIX + rb"[0-9]{1,5}\n", blob)
    if line is None or len(blob) > _MAX_SIZE:
        raise IntegrityError("This is not a grant. The owner makes one with `glovebox grant`.")
    if line[0] != _FIRST_LINE:
        raise UnsupportedError("This grant comes from a later Glovebox. Upgrade the enclave.")
    try:
        plain = _SUITE.decrypt(blob[len(_FIRST_LINE) :], private_key, info=_FIRST_LINE)
    except (InvalidTag, ValueError):
        raise IntegrityError(
            "This grant was made for another enclave, or was altered. A grant is for one enclave, "
            "and a restart voids it: ask the owner for a new one."
        ) from None
    body = record(unpack(plain, "grant"), "id table key policy", "grant")
    table = TableKey(binary(body["table"], SALT_SIZE, "id"), binary(body["key"], KEY_SIZE, "key"))
    return Grant(binary(body["id"], _ID_SIZE, "grant id"), table, parse_policy(body["policy"]))


def encode_policy(policy: Policy) -> dict[str, Any]:
    """A policy's map. It leaves out defaults, so a reader refuses only fields that matter."""
    defaults = asdict(Policy())
    return {name: value for name, value in asdict(policy).items() if value != defaults[name]}


def parse_policy(value: Any) -> Policy:
    """Check a policy's map. Raises UnsupportedError for a field that this version lacks."""
    terms = typed(value, dict, "policy")
    if not set(terms) <= {field.name for field in fields(Policy)}:
        raise UnsupportedError(
            "This grant's policy has a field that the enclave does not know, and so cannot "
            "enforce. Upgrade the enclave."
        )
    policy = Policy(
        open=typed(terms.get("open", False), bool, "policy"),
        reveal_bytes=integer(terms.get("reveal_bytes", 0), 0, MAX_REVEAL_BYTES, "policy"),
        epsilon=typed(terms.get("epsilon", 0.0), float, "policy"),
        delta=typed(terms.get("delta", 0.0), float, "policy"),
        workers=_parse_workers(terms.get("workers", [])),
    )
    private = 0 < policy.epsilon < math.inf and 0 < policy.delta < 1
    if (policy.open and (policy.reveal_bytes or private)) or (
        not private and (policy.epsilon or policy.delta)
    ):
        raise malformed("policy")
    return policy


def _parse_workers(value: Any) -> tuple[str, ...]:
    keys = [typed(key, str, "policy") for key in typed(value, list, "policy")]
    valid = len(keys) <= MAX_WORKERS and all(map(FINGERPRINT.fullmatch, keys))
    if not valid or keys != sorted(set(keys)):
        raise malformed("policy")
    return tuple(keys)
