"""The claims of verified evidence: what the hardware vendor's signature vouches for."""

from typing import NamedTuple

from glovebox.errors import AttestationError


class Claims(NamedTuple):
    # The launch measurement and then, for TDX, the registers that the boot chain extends.
    measurements: tuple[bytes, ...]
    report_data: bytes


def refuse_debug(debug: int) -> None:
    if debug:
        raise AttestationError(
            "the enclave runs in debug mode, in which its host can read its memory. Its operator "
            "must start it with debugging off"
        )
