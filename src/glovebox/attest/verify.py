"""Decides whether evidence shows the enclave that the verifier asked for."""

import itertools
import os
import re
import time

from glovebox.attest import intel, snp
from glovebox.attest.claims import Claims
from glovebox.attest.evidence import Evidence
from glovebox.errors import AttestationError

_MAX_COLLATERAL_SIZE = 1 << 20


class Verifier:
    """One party's requirements. A malformed measurement or a missing file is refused at once."""

    def __init__(
        self,
        measurement: str,
        collateral: str | os.PathLike[str] | None = None,
        min_tcb: str | None = None,
        timeout: float = 60.0,
    ) -> None:
        if not re.fullmatch(r"[0-9a-fA-F]{64}|(?:[0-9a-fA-F]{96}){1,5}", measurement.strip()):
            raise AttestationError(
                "a measurement is 64 hex digits for SGX, or 96 for SEV-SNP and for each register "
                "of TDX; give it in full"
            )
        self._measurement = bytes.fromhex(measurement)
        self._min_tcb = None if min_tcb is None else str(min_tcb)
        self._timeout = timeout
        self._url, self._collateral = "", b""
        if isinstance(collateral, str) and re.match("https?://", collateral):
            self._url = collateral
        elif collateral is not None:
            self._collateral = _read(collateral)

    def check(self, evidence: Evidence, report_data: bytes, now: float | None = None) -> None:
        """Raises AttestationError unless the evidence meets every requirement."""
        claims = self._claims(evidence, time.time() if now is None else now)
        allowed = list(itertools.accumulate(claims.measurements))
        if self._measurement not in allowed:
            found = allowed[-1][: max(len(self._measurement), len(allowed[0]))]
            raise AttestationError(
                f"the enclave runs other software than you expect: its measurement is "
                f"{found.hex()}, not {self._measurement.hex()}. Trust only a measurement that "
                "you, or someone you trust, computed from the software"
            )
        if claims.report_data != report_data:
            raise AttestationError(
                "the evidence was not made for this connection: it is a replay, or vouches for "
                "other keys. Someone may be between you and the enclave"
            )

    def _claims(self, evidence: Evidence, now: float) -> Claims:
        kind, report, certificates = evidence
        if kind == "snp":
            if self._url:
                raise AttestationError("for SEV-SNP the collateral must be a PEM file, not a URL")
            return snp.verify(report, certificates, self._collateral, self._min_tcb, now)
        if kind not in ("sgx", "tdx"):
            raise AttestationError("the evidence is from none of SGX, TDX and SEV-SNP")
        if self._url:
            collateral = intel.fetch_collateral(self._url, report, self._timeout)
        elif not (collateral := self._collateral):
            raise AttestationError(
                "an Intel quote is checked against collateral, and no source is assumed. Name a "
                "file, or the URL of a collateral service (PCCS), with --collateral"
            )
        return intel.verify(report, collateral, self._min_tcb, now)


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(os.fspath(path), "rb") as file:
            return file.read(_MAX_COLLATERAL_SIZE)
    except OSError as error:
        raise AttestationError(
            f"cannot read the collateral {os.fspath(path)} ({error.strerror}); check the path"
        ) from None
