"""Asks the hardware for evidence: through Gramine in SGX, or configfs-tsm in a guest."""

import secrets
import threading
from pathlib import Path

from glovebox.attest.evidence import Evidence
from glovebox.errors import AttestationError

GRAMINE = Path("/dev/attestation")
TSM = Path("/sys/kernel/config/tsm/report")

_PROVIDERS = {b"tdx_guest": "tdx", b"sev_guest": "snp"}
# Gramine has one slot for report data, shared by all threads.
_lock = threading.Lock()


def make_evidence(report_data: bytes) -> Evidence:
    """Evidence over exactly 64 bytes. Raises AttestationError if this machine can give none."""
    if len(report_data) != 64:
        raise AttestationError("report data must have 64 bytes")
    try:
        with _lock:
            if _in_sgx():
                (GRAMINE / "user_report_data").write_bytes(report_data)
                return Evidence("sgx", (GRAMINE / "quote").read_bytes())
            if TSM.is_dir():
                return _guest_evidence(report_data)
    except OSError as error:
        raise AttestationError(
            f"the attestation device failed ({error.strerror}). The operator should check the "
            f"quoting service and, in a guest, that the enclave may write to {TSM}"
        ) from None
    raise AttestationError(
        "this enclave has no hardware protection: it runs neither under Gramine in SGX nor in a "
        "TDX or SEV-SNP guest with configfs-tsm. If you trust its machine anyway, use --trust-key"
    )


def _in_sgx() -> bool:
    kind = GRAMINE / "attestation_type"
    return kind.exists() and kind.read_bytes().strip(b"\0\n") == b"dcap"


def _guest_evidence(report_data: bytes) -> Evidence:
    entry = TSM / f"glovebox-{secrets.token_hex(8)}"
    entry.mkdir()
    try:
        kind = _PROVIDERS.get((entry / "provider").read_bytes().strip())
        if kind is None:
            raise AttestationError("this guest is neither TDX nor SEV-SNP")
        before = int((entry / "generation").read_bytes())
        (entry / "inblob").write_bytes(report_data)
        report = (entry / "outblob").read_bytes()
        certificates = (entry / "auxblob").read_bytes() if kind == "snp" else b""
        if int((entry / "generation").read_bytes()) != before + 1:
            raise AttestationError("another process changed the request for evidence; try again")
        return Evidence(kind, report, certificates)
    finally:
        entry.rmdir()
