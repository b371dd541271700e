"""Verifies an SEV-SNP report's signature, and the chain of certificates behind it.

AMD's root key (ARK) certifies its signing key (ASK), which certifies each chip's key (VCEK).
"""

import datetime
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificateIssuerPublicKeyTypes
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.utils import CryptographyDeprecationWarning

from glovebox.attest.snp.report import SIGNED_SIZE, Report
from glovebox.errors import AttestationError

_AMD_OID = "1.3.6.1.4.1.3704.1"
_CHIP_ID_OID = f"{_AMD_OID}.4"
# The extension that holds each part of the TCB in a chip's certificate.
_TCB_OID_ARCS = {"bootloader": 1, "tee": 2, "snp": 3, "microcode": 8, "fmc": 9}
_TABLE_ENTRY = struct.Struct("<16sII")
_MAX_TABLE_ENTRIES = 8
_MALFORMED = (ValueError, x509.InvalidVersion)
_CRL = re.compile(rb"-----BEGIN X509 CRL-----.*?-----END X509 CRL-----", re.DOTALL)


def find_signer(
    report: bytes, table: bytes, collateral: bytes, roots: dict[str, str], now: float
) -> str:
    """The processor generation of the chip that signed the report, at the TCB that it states."""
    today = datetime.datetime.fromtimestamp(now, datetime.UTC)
    with warnings.catch_warnings():
        # AMD gives every chip's certificate the serial number 0.
        warnings.simplefilter("ignore", CryptographyDeprecationWarning)
        given, crls = _from_pem(collateral)
        product, ark, ask, vcek = _find_chain(report, [*_from_table(table), *given], roots, today)
        _check_revocation(ark, ask, crls, today)
        _check_identity(vcek, Report(report, product))
    return product


def _from_table(table: bytes) -> Iterator[x509.Certificate]:
    # Entries are named by GUIDs, which nobody signs: a certificate's role comes from its chain.
    count = min(len(table) // _TABLE_ENTRY.size, _MAX_TABLE_ENTRIES)
    for name, start, size in _TABLE_ENTRY.iter_unpack(table[: count * _TABLE_ENTRY.size]):
        if not any(name):
            return
        with suppress(*_MALFORMED):  # The table may hold other things too.
            yield x509.load_der_x509_certificate(table[start : start + size])


def _from_pem(
    collateral: bytes,
) -> tuple[list[x509.Certificate], list[x509.CertificateRevocationList]]:
    try:
        crls = [x509.load_pem_x509_crl(block) for block in _CRL.findall(collateral)]
        rest = _CRL.sub(b"", collateral).strip()
        return x509.load_pem_x509_certificates(rest) if rest else [], crls
    except _MALFORMED:
        raise AttestationError(
            "the collateral is not what an SEV-SNP report needs: AMD's certificates, as PEM"
        ) from None


def _find_chain(
    report: bytes,
    certificates: list[x509.Certificate],
    roots: dict[str, str],
    today: datetime.datetime,
) -> tuple[str, x509.Certificate, x509.Certificate, x509.Certificate]:
    """The processor generation, its ARK and ASK, and the VCEK whose key signed the report."""
    chains = [
        (product, ark, ask, vcek)
        for ark in certificates
        if (product := roots.get(ark.fingerprint(hashes.SHA256()).hex()))
        for ask in certificates
        if ask != ark and _issued(ark, ask)
        for vcek in certificates
        if _issued(ask, vcek)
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
    for chain in signed:
        links = chain[1:]
        if all(link.not_valid_before_utc <= today <= link.not_valid_after_utc for link in links):
            return chain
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


def _signed(vcek: x509.Certificate, report: bytes) -> bool:
    key = vcek.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP384R1):
        return False
    body, signature = report[:SIGNED_SIZE], report[SIGNED_SIZE:]
    r, s = (int.from_bytes(signature[at : at + 72], "little") for at in (0, 72))
    try:
        key.verify(encode_dss_signature(r, s), body, ec.ECDSA(hashes.SHA384()))
    except InvalidSignature:
        return False
    return True


def _check_revocation(
    ark: x509.Certificate,
    ask: x509.Certificate,
    crls: list[x509.CertificateRevocationList],
    today: datetime.datetime,
) -> None:
    """Only an ASK can be listed. A VCEK is retired by raising the minimum TCB."""
    if not crls:
        return
    key = cast(CertificateIssuerPublicKeyTypes, ark.public_key())
    signed = [crl for crl in crls if crl.issuer == ark.subject and crl.is_signature_valid(key)]
    if any(entry.serial_number == ask.serial_number for crl in signed for entry in crl):
        raise AttestationError(
            "AMD has revoked the key (ASK) that certified this chip. Get the chip's certificates "
            "from AMD again"
        )
    if not any(crl.next_update_utc and today <= crl.next_update_utc for crl in signed):
        raise AttestationError(
            "the revocation list in the collateral has expired, or is not from this chip's root "
            "(ARK); fetch it again, and check your clock"
        )


def _check_identity(vcek: x509.Certificate, report: Report) -> None:
    """The report's chip id and TCB must be those in the VCEK certificate.

    Old firmware holds only old keys, so this check keeps it from claiming a newer TCB.
    """
    tcb, chip_id = report.tcbs["reported"], report.chip_id
    if not any(chip_id):
        raise AttestationError(
            "the host hides the chip's id, so the report cannot be matched with its certificate "
            "(VCEK). The host's operator must stop masking the id"
        )
    stated = {
        extension.oid.dotted_string: extension.value.value
        for extension in vcek.extensions
        if isinstance(extension.value, x509.UnrecognizedExtension)
    }
    expected = {
        f"{_AMD_OID}.3.{_TCB_OID_ARCS[name]}": _der_integer(level) for name, level in tcb.items()
    }
    if any(stated.get(oid) != value for oid, value in {_CHIP_ID_OID: chip_id, **expected}.items()):
        raise AttestationError(
            "the report names another chip or patch level than its certificate (VCEK) does"
        )


def _der_integer(byte: int) -> bytes:
    return bytes([2, 1, byte] if byte < 128 else [2, 2, 0, byte])
