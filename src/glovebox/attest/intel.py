"""Verifies SGX and TDX quotes with dcap-qvl."""

import os
import subprocess
import sys
from typing import Any

from glovebox.attest.claims import Claims, refuse_debug
from glovebox.errors import AttestationError

_HARDENING = "software mitigations are needed"
_CONFIGURATION = "firmware settings are unsafe"
_UPDATES = "security updates are missing"
# The flaws of each TCB status. A status is accepted if it has no flaw that the owner's minimum
# lacks. A status that is not listed is never accepted.
FLAWS: dict[str, set[str]] = {
    "UpToDate": set(),
    "SWHardeningNeeded": {_HARDENING},
    "ConfigurationNeeded": {_CONFIGURATION},
    "ConfigurationAndSWHardeningNeeded": {_CONFIGURATION, _HARDENING},
    "OutOfDate": {_UPDATES, _HARDENING},
    "OutOfDateConfigurationNeeded": {_UPDATES, _CONFIGURATION, _HARDENING},
}
_SGX_DEBUG, _TDX_DEBUG = 0b10, 0b01
# dcap-qvl downloads on threads that cannot be joined or stopped, and that crash the interpreter if
# they call into it while it shuts down. So it runs in a child that exits without shutdown.
_FETCH_SCRIPT = """
import asyncio, os, sys, dcap_qvl

async def fetch():
    try:
        found = await dcap_qvl.get_collateral(sys.argv[1], sys.stdin.buffer.read())
        print(chr(0) + found.to_json(), flush=True)
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)

asyncio.run(fetch())
"""


def verify(quote: bytes, collateral: bytes, min_tcb: str | None, now: float) -> Claims:
    """The claims of a genuine quote, from a production enclave on a platform patched enough."""
    min_tcb = min_tcb or "UpToDate"
    if min_tcb not in FLAWS:
        raise AttestationError(
            f"this is an Intel platform, so the minimum TCB must be one of {', '.join(FLAWS)}"
        )
    library, parsed = _library(), _parse(quote)
    body = parsed.report
    measurements: tuple[bytes, ...]
    if parsed.is_tdx():
        refuse_debug(body.td_attributes[0] & _TDX_DEBUG)
        measurements = body.mr_td, body.rt_mr0, body.rt_mr1, body.rt_mr2, body.rt_mr3
    else:
        refuse_debug(body.attributes[0] & _SGX_DEBUG)
        measurements = (body.mr_enclave,)
    try:
        endorsements = library.QuoteCollateralV3.from_json(collateral.decode("utf-8-sig"))
    except ValueError:
        raise AttestationError(
            "the collateral is not what an Intel quote needs: JSON, as dcap-qvl writes it"
        ) from None
    try:
        verdict = library.verify(quote, endorsements, int(now))
    except ValueError as error:
        raise AttestationError(_explain(error)) from None
    _check_status(verdict.status, verdict.advisory_ids, min_tcb)
    return Claims(measurements, body.report_data)


def fetch_collateral(url: str, quote: bytes, timeout: float) -> bytes:
    """The collateral for a quote's platform, from the service that the user named."""
    _parse(quote)
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-X", "utf8", "-c", _FETCH_SCRIPT, url],
            input=quote,
            capture_output=True,
            timeout=timeout,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    except subprocess.TimeoutExpired:
        reason = "no answer in time"
    except (OSError, ValueError) as error:
        reason = _one_line(error)
    else:
        if not child.returncode:
            # Start-up hooks of the user's Python may have printed before it.
            return child.stdout[child.stdout.rfind(b"\0") + 1 :]
        reason = _one_line(child.stderr.decode(errors="replace")) or "the download was killed"
    raise AttestationError(
        f"cannot fetch collateral from {url} ({reason}); check the URL, or give a file"
    )


def _library() -> Any:
    try:
        import dcap_qvl
    except ImportError:
        raise AttestationError(
            "verifying SGX and TDX needs dcap-qvl: pip install 'glovebox-ml[dcap]'"
        ) from None
    return dcap_qvl


def _parse(quote: bytes) -> Any:
    try:
        return _library().parse_quote(quote)
    except ValueError:
        raise AttestationError("the evidence is not a well-formed SGX or TDX quote") from None


def _check_status(status: str, advisories: list[str], min_tcb: str) -> None:
    if flaws := FLAWS.get(status, {"it cannot be accepted"}) - FLAWS[min_tcb]:
        listed = f" ({', '.join(advisories)})" if advisories else ""
        remedy = f", or accept the risk with a minimum TCB of {status}" if status in FLAWS else ""
        raise AttestationError(
            f"the platform's patch level (TCB) is too low. Intel rates it {status}: "
            f"{' and '.join(sorted(flaws))}{listed}. Have its operator update it{remedy}"
        )


def _explain(error: ValueError) -> str:
    reason = _one_line(error)
    if "no matching tcb level" in reason.lower():
        return (
            "the platform's patch level (TCB) is too low: it matches none that Intel lists. Have "
            "its operator update it"
        )
    if "expired" in reason.lower():
        return f"the collateral has expired ({reason}); fetch it again, and check your clock"
    return (
        f"the quote does not verify ({reason}). It was altered or is not Intel's, or the "
        "collateral is for another platform or date"
    )


def _one_line(error: Exception | str) -> str:
    return " ".join(str(error).split())[:300]
