"""Asks the hardware for evidence: through Gramine in SGX, or configfs-tsm in a guest."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from glovebox.attest.evidence import Evidence
from glovebox.errors import AttestationError

GRAMINE = Path("/dev/attestation")
TSM = Path("/sys/kernel/config/tsm/report")
SYS_CLASS = Path("/sys/class")

_PROVIDERS = {b"tdx_guest": "tdx", b"sev_guest": "snp"}
_AZURE_ASSET_TAG = b"7783-7084-3265-9085-8269-3286-77"
# Anyone may ask for evidence. A host throttles SEV-SNP requests, and if that outlasts the driver's
# retries, Linux disables the guest's attestation key until the next boot.
SNP_INTERVAL_SECONDS = 2.0
# The longest wait for the lock. This plus one interval fits in the server's handshake timeout.
_QUEUE_SECONDS = 6.0
# Gramine has one slot for report data, shared by all threads.
_lock = threading.Lock()
_last_snp_request = float("-inf")


def make_evidence(report_data: bytes) -> Evidence:
    """Evidence over exactly 64 bytes. Raises AttestationError if this machine can give none."""
    if len(report_data) != 64:
        raise AttestationError("report data must have 64 bytes")
    if not _lock.acquire(timeout=_QUEUE_SECONDS):
        raise AttestationError("too many others are waiting for evidence; try again shortly")
    try:
        if _in_sgx():
            (GRAMINE / "user_report_data").write_bytes(report_data)
            return Evidence("sgx", (GRAMINE / "quote").read_bytes())
        if TSM.is_dir():
            return _guest_evidence(report_data)
    except OSError as error:
        if GRAMINE.exists() or not _has_azure_vtpm():
            raise AttestationError(
                f"the attestation device failed ({error.strerror}). The operator should check the "
                f"quoting service and, in a guest, that the enclave may write to {TSM}"
            ) from None
    finally:
        _lock.release()
    raise AttestationError(_why_no_device())


def _why_no_device() -> str:
    if _has_azure_vtpm():
        # No file distinguishes a confidential VM from another Azure VM with a vTPM.
        return (
            "this enclave runs in an Azure VM with a vTPM. If it is a confidential VM, it attests "
            "through that vTPM, which Glovebox does not support. Run the enclave under Gramine in "
            "SGX, or in a TDX or SEV-SNP guest that gives reports through configfs-tsm"
        )
    if any((SYS_CLASS / "misc" / name).exists() for name in ("sev-guest", "tdx_guest")):
        return (
            "this enclave runs in a TDX or SEV-SNP guest, but cannot reach configfs-tsm. The guest "
            "needs Linux 6.7 or later, with configfs mounted at /sys/kernel/config"
        )
    return (
        "this enclave has no hardware protection: it runs neither under Gramine in SGX nor in a "
        "TDX or SEV-SNP guest with configfs-tsm. If you trust its machine anyway, use --trust-key"
    )


def _has_azure_vtpm() -> bool:
    try:
        tag = (SYS_CLASS / "dmi" / "id" / "chassis_asset_tag").read_bytes()
    except OSError:
        return False
    return tag.strip() == _AZURE_ASSET_TAG and (SYS_CLASS / "tpm" / "tpm0").exists()


def _in_sgx() -> bool:
    kind = GRAMINE / "attestation_type"
    return kind.exists() and kind.read_bytes().strip(b"\0\n") == b"dcap"


def _guest_evidence(report_data: bytes) -> Evidence:
    entry = TSM / f"glovebox-{secrets.token_hex(8)}"
    entry.mkdir()
    try:
        if not (provider := (entry / "provider").read_bytes().strip()):
            raise AttestationError(_why_no_device())
        if (kind := _PROVIDERS.get(provider)) is None:
            raise AttestationError("this guest is neither TDX nor SEV-SNP")
        before = int((entry / "generation").read_bytes())
        with _rate_limited() if kind == "snp" else contextlib.nullcontext():
            (entry / "inblob").write_bytes(report_data)
            report = (entry / "outblob").read_bytes()
            certificates = (entry / "auxblob").read_bytes() if kind == "snp" else b""
        if int((entry / "generation").read_bytes()) != before + 1:
            raise AttestationError("another process changed the request for evidence; try again")
        return Evidence(kind, report, certificates)
    finally:
        entry.rmdir()


@contextlib.contextmanager
def _rate_limited() -> Iterator[None]:
    """Start a request one interval after the last one ended, even if that one failed."""
    global _last_snp_request
    time.sleep(max(0.0, _last_snp_request + SNP_INTERVAL_SECONDS - time.monotonic()))
    try:
        yield
    finally:
        _last_snp_request = time.monotonic()
