"""Verifies SEV-SNP reports against AMD's pinned roots."""

import datetime
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import suppress

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.utils import CryptographyDeprecationWarning

from glovebox.attest.claims import Claims, refuse_debug
from glovebox.errors import AttestationError

# Each processor generation, by the SHA-256 of its root certificate.
ROOTS = {
    "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd": "Milan",
    "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1": "Genoa",
    "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a": "Turin",
}

_SIZE, _SIGNED = 1184, 0x2A0
_MIGRATION_AGENT, _DEBUG = 1 << 18, 1 << 19
_AMD = "1.3.6.1.4.1.3704.1"
_CHIP_ID = f"{_AMD}.4"
# For each part of the TCB: its extension in a chip's certificate, and its byte in a report.
_ARCS = {"bootloader": 1, "tee": 2, "snp": 3, "microcode": 8, "fmc": 9}
_BYTES = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
_TURIN_BYTES = {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7}
_TABLE_ENTRY = struct.Struct("<16sII")
_MAX_TABLE_ENTRIES = 8
_MALFORMED = (ValueError, x509.InvalidVersion)


def verify(
    report: bytes, table: bytes, collateral: bytes, min_tcb: str | None, now: float
) -> Claims:
    """The claims of a genuine report, from a production guest on a platform patched enough.

    The certificates come from the platform's `table` and the PEM of `collateral`, in any order.
    """
    if len(report) != _SIZE or int.from_bytes(report[:4], "little") < 2:
        raise AttestationError("the evidence is not a well-formed SEV-SNP report")
    with warnings.catch_warnings():
        # AMD gives every chip's certificate the serial number 0.
        warnings.simplefilter("ignore", CryptographyDeprecationWarning)
        certificates = [*_from_table(table), *_from_pem(collateral)]
        product, chip = _signer(report, certificates, now)
        places = _TURIN_BYTES if product == "Turin" else _BYTES
        tcb = {name: report[0x180 + place] for name, place in places.items()}
        _check_identity(chip, report[0x1A0 : 0x1A8 if product == "Turin" else 0x1E0], tcb)
    policy = int.from_bytes(report[0x08:0x10], "little")
    refuse_debug(policy & _DEBUG)
    if policy & _MIGRATION_AGENT:
        raise AttestationError(
            "the guest allows a migration agent, which could copy its memory out. Its operator "
            "must launch it without one"
        )
    if any(report[0x30:0x34]):
        raise AttestationError("the report was not requested by the guest's top level, VMPL 0")
    _check_floor(tcb, min_tcb)
    return Claims((report[0x90:0xC0],), report[0x50:0x90])


def _from_table(table: bytes) -> Iterator[x509.Certificate]:
    # Entries are named by GUIDs, which nobody signs: a certificate's role comes from its chain.
    count = min(len(table) // _TABLE_ENTRY.size, _MAX_TABLE_ENTRIES)
    for name, start, size in _TABLE_ENTRY.iter_unpack(table[: count * _TABLE_ENTRY.size]):
        if not any(name):
            return
        with suppress(*_MALFORMED):  # The table may hold other things too.
            yield x509.load_der_x509_certificate(table[start : start + size])


def _from_pem(collateral: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(collateral) if collateral else []
    except _MALFORMED:
        raise AttestationError(
            "the collateral is not what an SEV-SNP report needs: AMD's certificates, as PEM"
        ) from None


def _signer(
    report: bytes, certificates: list[x509.Certificate], now: float
) -> tuple[str, x509.Certificate]:
    """The processor generation, and the chip's certificate (VCEK) whose key signed the report."""
    chains = [
        (product, root, middle, chip)
        for root in certificates
        if (product := ROOTS.get(root.fingerprint(hashes.SHA256()).hex()))
        for middle in certificates
        if middle != root and _issued(root, middle)
        for chip in certificates
        if _issued(middle, chip)
    ]
    if not chains:
        raise AttestationError(
            "no chain of certificates leads from the chip to one of AMD's roots. If the platform "
            "supplies none, give its VCEK, ASK and ARK as collateral, in one PEM file"
        )
    signed = [chain for chain in chains if _signed(chain[-1], report)]
    if not signed:
        raise AttestationError(
            "the report's signature is wrong: it was altered, or the certificate (VCEK) is for "
            "another chip or patch level"
        )
    today = datetime.datetime.fromtimestamp(now, datetime.UTC)
    for product, *chain in signed:
        if all(link.not_valid_before_utc <= today <= link.not_valid_after_utc for link in chain):
            return product, chain[-1]
    raise AttestationError(
        "one of AMD's certificates has expired or is not valid yet; fetch them again, and check "
        "your clock"
    )


def _issued(issuer: x509.Certificate, subject: x509.Certificate) -> bool:
    try:
        subject.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _signed(chip: x509.Certificate, report: bytes) -> bool:
    key = chip.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP384R1):
        return False
    r, s = (int.from_bytes(report[at : at + 72], "little") for at in (_SIGNED, _SIGNED + 72))
    try:
        key.verify(encode_dss_signature(r, s), report[:_SIGNED], ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        return False
    return True


def _check_identity(chip: x509.Certificate, chip_id: bytes, tcb: dict[str, int]) -> None:
    """Old firmware holds only old keys, so this is what keeps it from claiming a newer TCB."""
    stated = {
        extension.oid.dotted_string: extension.value.value
        for extension in chip.extensions
        if isinstance(extension.value, x509.UnrecognizedExtension)
    }
    expected = {f"{_AMD}.3.{_ARCS[name]}": _der_integer(level) for name, level in tcb.items()}
    if any(stated.get(oid) != value for oid, value in {_CHIP_ID: chip_id, **expected}.items()):
        raise AttestationError(
            "the report names another chip or patch level than its certificate (VCEK) does"
        )


def _der_integer(byte: int) -> bytes:
    return bytes([2, 1, byte] if byte < 128 else [2, 2, 0, byte])


def _check_floor(tcb: dict[str, int], min_tcb: str | None) -> None:
    levels = ",".join(f"{name}={level}" for name, level in tcb.items())
    parts = [re.fullmatch(r" *([a-z]+)=([0-9]{1,3}) *", p) for p in (min_tcb or "").split(",")]
    floor = {part[1]: int(part[2]) for part in parts if part and part[1] in tcb}
    if len(floor) != len(parts):
        raise AttestationError(
            "AMD does not rate patch levels, so SEV-SNP needs your minimum TCB (--min-tcb), as "
            f"NAME=LEVEL pairs from AMD's security bulletins. This platform has {levels}"
        )
    if low := [name for name in floor if tcb[name] < floor[name]]:
        raise AttestationError(
            f"the platform's patch level (TCB) is too low in {' and '.join(low)}: it has {levels}, "
            f"and your minimum is {min_tcb}. Have its operator update it"
        )
