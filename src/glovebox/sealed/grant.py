"""Grants: a table's key and its policy, encrypted to one run of one enclave."""

import math
import re
from dataclasses import dataclass, fields
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from glovebox.errors import IntegrityError, UnsupportedError
from glovebox.sealed.fields import binary, integer, malformed, record, typed, unpack
from glovebox.sealed.keys import KEY_SIZE, SALT_SIZE, TableKey

GRANT_PREFIX = b"glovebox-grant/"
VERSION_LINE = GRANT_PREFIX + b"1\n"
GRANT_ID_SIZE = 16
_MAX_SIZE = 1 << 16
MAX_REVEAL_BYTES = 2**63 - 1
MAX_WORKERS = 64
FINGERPRINT = re.compile("[0-9a-f]{64}")
HPKE_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


@dataclass(frozen=True)
class Policy:
    """What replies to the host may contain. Every field's default allows nothing."""

    open: bool = False
    reveal_bytes: int = 0
    epsilon: float = 0.0
    delta: float = 0.0
    # The fingerprints of the workers that may get secret shares, in increasing order.
    workers: tuple[str, ...] = ()
    # Whether kernels may take a time that depends on cells.
    allow_timing: bool = False
    # The column whose values epsilon protects, if not rows, and the most rows that count for each.
    person: str = ""
    max_rows: int = 1


@dataclass(frozen=True)
class Grant:
    """An opened grant. Anyone can make one for a key that they hold, with any id and policy."""

    id: bytes
    table: TableKey
    policy: Policy


def open_grant(blob: bytes, private_key: X25519PrivateKey) -> Grant:
    """Decrypt and check a grant file.

    Raises IntegrityError if it is not for this key, and UnsupportedError if it has a version or a
    policy field that this enclave could not honour.
    """
    line = re.match(GRANT_PREFIX + rb"[0-9]{1,5}\n", blob)
    if line is None or len(blob) > _MAX_SIZE:
        raise IntegrityError("This is not a grant. The owner makes one with `glovebox grant`.")
    if line[0] != VERSION_LINE:
        raise UnsupportedError("This grant comes from a later Glovebox. Upgrade the enclave.")
    try:
        plain = HPKE_SUITE.decrypt(blob[len(VERSION_LINE) :], private_key, info=VERSION_LINE)
    except (InvalidTag, ValueError):
        raise IntegrityError(
            "This grant was made for another enclave, or was altered. A grant is for one enclave, "
            "and a restart voids it: ask the owner for a new one."
        ) from None
    body = record(unpack(plain, "grant"), "id table key policy", "grant")
    table = TableKey(binary(body["table"], SALT_SIZE, "id"), binary(body["key"], KEY_SIZE, "key"))
    return Grant(binary(body["id"], GRANT_ID_SIZE, "grant id"), table, parse_policy(body["policy"]))


def parse_policy(value: Any) -> Policy:
    """Check a policy's map. Raises UnsupportedError for a field that this version lacks."""
    encoded = typed(value, dict, "policy")
    if not set(encoded) <= {field.name for field in fields(Policy)}:
        raise UnsupportedError(
            "This grant's policy has a field that the enclave does not know, and so cannot "
            "enforce. Upgrade the enclave."
        )
    policy = Policy(
        open=typed(encoded.get("open", False), bool, "policy"),
        reveal_bytes=integer(encoded.get("reveal_bytes", 0), 0, MAX_REVEAL_BYTES, "policy"),
        epsilon=typed(encoded.get("epsilon", 0.0), float, "policy"),
        delta=typed(encoded.get("delta", 0.0), float, "policy"),
        workers=_parse_workers(encoded.get("workers", [])),
        allow_timing=typed(encoded.get("allow_timing", False), bool, "policy"),
        person=typed(encoded.get("person", ""), str, "policy"),
        max_rows=integer(encoded.get("max_rows", 1), 1, 2**31 - 1, "policy"),
    )
    private = 0 < policy.epsilon < math.inf and 0 < policy.delta < 1
    if (policy.open and (policy.reveal_bytes or private)) or (
        not private and (policy.epsilon or policy.delta or policy.person)
    ):
        raise malformed("policy")
    return policy


def _parse_workers(value: Any) -> tuple[str, ...]:
    keys = [typed(key, str, "policy") for key in typed(value, list, "policy")]
    valid = len(keys) <= MAX_WORKERS and all(map(FINGERPRINT.fullmatch, keys))
    if not valid or keys != sorted(set(keys)):
        raise malformed("policy")
    return tuple(keys)
