"""Making a grant. `glovebox.sealed.grant` has the format's constants, and opens one."""

import os
from dataclasses import asdict
from typing import Any

import msgpack
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from glovebox.errors import AttestationError
from glovebox.sealed.grant import GRANT_ID_SIZE, HPKE_SUITE, VERSION_LINE, Policy
from glovebox.sealed.keys import TableKey


def seal_grant(table: TableKey, policy: Policy, enclave_key: bytes, id: bytes = b"") -> bytes:
    """A grant file for the enclave with this raw X25519 public key. By default its id is new."""
    id = id or os.urandom(GRANT_ID_SIZE)
    body = {"id": id, "table": table.id, "key": table.key, "policy": encode_policy(policy)}
    try:
        recipient = X25519PublicKey.from_public_bytes(enclave_key)
        return VERSION_LINE + HPKE_SUITE.encrypt(msgpack.packb(body), recipient, info=VERSION_LINE)
    except ValueError:
        raise AttestationError("The enclave's key is not a usable X25519 key.") from None


def encode_policy(policy: Policy) -> dict[str, Any]:
    """A policy as a map. Defaults are omitted, so an older enclave refuses only fields in use."""
    defaults = asdict(Policy())
    return {name: value for name, value in asdict(policy).items() if value != defaults[name]}
