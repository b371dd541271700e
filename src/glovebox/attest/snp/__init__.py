"""Verifies SEV-SNP reports against AMD's pinned roots."""

from glovebox.attest.claims import Claims, refuse_debug
from glovebox.attest.snp.certificates import find_signer
from glovebox.attest.snp.min_tcb import check_minimum
from glovebox.attest.snp.report import Report, check_format
from glovebox.errors import AttestationError

# Each processor generation, by the SHA-256 of its root certificate.
ROOTS = {
    "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd": "Milan",
    "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1": "Genoa",
    "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a": "Turin",
}

_MIGRATION_AGENT, _DEBUG = 1 << 18, 1 << 19


def verify(data: bytes, table: bytes, collateral: bytes, min_tcb: str | None, now: float) -> Claims:
    """The claims of a genuine report, from a production guest on a platform patched enough.

    The certificates come from the platform's `table` and the PEM of `collateral`, in any order.
    """
    check_format(data)
    report = Report(data, find_signer(data, table, collateral, ROOTS, now))
    report.check_consistency()
    refuse_debug(report.policy & _DEBUG)
    if report.policy & _MIGRATION_AGENT:
        raise AttestationError(
            "the guest allows a migration agent, which could copy its memory out. Its operator "
            "must launch it without one"
        )
    if report.vmpl:
        raise AttestationError("the report was not requested by the guest's top level, VMPL 0")
    check_minimum(report, min_tcb)
    return Claims((report.measurement,), report.report_data)
