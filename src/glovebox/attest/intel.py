"""Verifies SGX and TDX quotes with dcap-qvl."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from glovebox.attest.claims import Claims, refuse_debug
from glovebox.errors import AttestationError

_HARDENING = "software mitigations are needed"
_CONFIGURATION = "firmware settings are unsafe"
_UPDATES = "security updates are missing"
# A status is accepted if it has no flaw beyond those of the owner's minimum. Others never are.
FLAWS: dict[str, set[str]] = {
    "UpToDate": set(),
    "SWHardeningNeeded": {_HARDENING},
    "ConfigurationNeeded": {_CONFIGURATION},
    "ConfigurationAndSWHardeningNeeded": {_CONFIGURATION, _HARDENING},
    "OutOfDate": {_UPDATES, _HARDENING},
    "OutOfDateConfigurationNeeded": {_UPDATES, _CONFIGURATION, _HARDENING},
}
_SGX_DEBUG, _TDX_DEBUG = 0b10, 0b01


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

    async def fetch() -> bytes:
        found = await asyncio.wait_for(_library().get_collateral(url, quote), timeout)
        return str(found.to_json()).encode()

    try:
        # On a thread of its own, because a notebook's already has an event loop.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, fetch()).result()
    except (ValueError, RuntimeError, TimeoutError) as error:
        raise AttestationError(
            f"cannot fetch collateral from {url} ({_one_line(error) or 'no answer in time'}); "
            "check the URL, or give a file"
        ) from None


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


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
