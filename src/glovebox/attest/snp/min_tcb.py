"""The owner's minimum for an SEV-SNP platform (--min-tcb): levels, mitigations and protections."""

import re
from collections.abc import Callable
from typing import NamedTuple

from glovebox.attest.snp.report import Report, describe
from glovebox.errors import AttestationError


class _Protection(NamedTuple):
    present: Callable[[Report], int]
    flaw: str
    by_default: bool = False


# Except for the first, these are read from the guest's policy, which holds for the guest's whole
# life and which the measurement does not cover.
_PROTECTIONS = {
    "alias_check": _Protection(
        lambda report: report.platform_info & 1 << 5,
        "the platform has not passed AMD's check for aliased memory (AMD-SB-3015), without which "
        "a tampered memory module can forge the measurement",
        by_default=True,
    ),
    "cxl_disabled": _Protection(
        lambda report: ~report.policy & 1 << 21,
        "the guest's policy allows CXL devices and memory",
        by_default=True,
    ),
    "smt_disabled": _Protection(
        lambda report: ~report.policy & 1 << 16,
        "the guest's policy allows simultaneous multithreading (SMT)",
    ),
    "rapl_disabled": _Protection(
        lambda report: report.policy & 1 << 23,
        "the guest's policy lets the host read the power meter (RAPL)",
    ),
    "ciphertext_hiding": _Protection(
        lambda report: report.policy & 1 << 24,
        "the guest's policy lets the host read the ciphertext of its memory",
    ),
    "page_swap_disabled": _Protection(
        lambda report: report.policy & 1 << 25,
        "the guest's policy lets the host move and swap its pages",
    ),
}
# Each TCB that must meet the minimum. The current one is never below the reported one.
_TCB_MESSAGES = {
    "reported": ("it has", "Have its operator update it"),
    "committed": ("it can be rolled back to", "Have its operator commit the update"),
    "launch": ("the guest was launched under", "Have its operator launch the guest again"),
}


def check_minimum(report: Report, min_tcb: str | None) -> None:
    minimum = _parse(min_tcb or "", report.tcbs["reported"])
    for kind, (state, remedy) in _TCB_MESSAGES.items():
        tcb = report.tcbs[kind]
        if low := [name for name, level in tcb.items() if level < minimum.get(name, 0)]:
            raise AttestationError(
                f"the platform's patch level (TCB) is too low in {' and '.join(low)}: {state} "
                f"{describe(tcb)}, and your minimum is {min_tcb}. {remedy}"
            )
    for kind, vector in report.mitigations.items():
        if missing := minimum.get("mitigations", 0) & ~vector:
            found = f"its {kind} mitigation vector is {vector:#x}"
            if report.version < 5:
                found = f"a report of version {report.version} shows none"
            raise AttestationError(
                f"the platform lacks the mitigations {missing:#x} of your minimum: {found}. Have "
                "its operator update it, and then launch the guest again"
            )
    for name, protection in _PROTECTIONS.items():
        if minimum.get(name, protection.by_default) and not protection.present(report):
            raise AttestationError(
                f"{protection.flaw}. Have its operator change that, or accept the risk with "
                f"{name}=0 in your minimum TCB"
            )


def _parse(text: str, tcb: dict[str, int]) -> dict[str, int]:
    patterns = {
        **dict.fromkeys(tcb, "[0-9]{1,3}"),
        "mitigations": "0x[0-9a-fA-F]{1,16}|[0-9]{1,20}",
        **dict.fromkeys(_PROTECTIONS, "[01]"),
    }
    pairs = [part.strip().partition("=") for part in text.split(",")]
    minimum = {
        name: int(value, 16 if value.startswith("0x") else 10)
        for name, _, value in pairs
        if name in patterns and re.fullmatch(patterns[name], value)
    }
    if len(minimum) != len(pairs) or minimum.keys().isdisjoint(tcb):
        unparsed = ["".join(pair) for pair in pairs if pair[0] not in minimum and any(pair)]
        cause = f"{unparsed[0]!r} is no setting for this platform. " if unparsed else ""
        raise AttestationError(
            f"{cause}"
            "AMD does not rate patch levels, so SEV-SNP needs your minimum TCB (--min-tcb), as "
            f"NAME=LEVEL pairs from AMD's security bulletins. This platform has {describe(tcb)}. "
            f"You may add mitigations=MASK, and 0 or 1 for each of {', '.join(_PROTECTIONS)}"
        )
    return minimum
