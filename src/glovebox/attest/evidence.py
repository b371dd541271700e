"""Attestation evidence, and the report data that binds it to a nonce and the enclave's keys."""

import hashlib
from typing import NamedTuple

from glovebox.errors import AttestationError

NONCE_SIZE = 32
_GRANT_KEY_SIZE = 32


class Evidence(NamedTuple):
    kind: str  # "sgx", "tdx" or "snp".
    report: bytes
    certificates: bytes = b""  # SEV-SNP's certificate table, if the platform supplies one.


def report_data(nonce: bytes, fingerprint: str, grant_key: bytes) -> bytes:
    """The 64 bytes that the hardware signs. Fixed-size parts make the input unambiguous."""
    if len(nonce) != NONCE_SIZE or len(grant_key) != _GRANT_KEY_SIZE:
        raise AttestationError("malformed challenge: the nonce or the key has the wrong size")
    parts = b"glovebox attestation 1\0", nonce, bytes.fromhex(fingerprint), grant_key
    return hashlib.sha512(b"".join(parts)).digest()
