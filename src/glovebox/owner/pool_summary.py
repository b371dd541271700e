"""What a grant's summary adds for a pool of several enclaves."""

from glovebox.owner.grant_totals import format_dp_parameter
from glovebox.sealed.grant import Policy

_WIDEST_NUMBER = 8
_TRUST_BY_KEY = (
    "You are trusting {} enclaves by their keys alone: whoever controls the machine of any one of "
    "them can read the whole table."
)
_TRUST_BY_MEASUREMENT = (
    "The hardware of all {} enclaves attested the measurement that you gave, so you are trusting "
    "every one of those machines and whoever told you the measurement. In SGX it covers the "
    "enclave's program. In a TDX or SEV-SNP guest it covers the launch image, not Glovebox: unless "
    "that image fixes what runs and admits no login, whoever controls any one guest can read the "
    "whole table."
)


def summarize_trust(members: int, attested: bool) -> str:
    trust = (_TRUST_BY_MEASUREMENT if attested else _TRUST_BY_KEY).format(members)
    return f"{trust} Each one's grant ends when it stops."


def summarize_split(whole: Policy, part: Policy, members: int) -> list[str]:
    """A paragraph on each member's part of the budget, or none if nothing is split."""
    if members == 1 or not (part.reveal_bytes or part.epsilon):
        return []
    amounts, remarks = [], []
    if size := part.reveal_bytes:
        amounts.append(f"{size:,} {'byte' if size == 1 else 'bytes'}")
        if size * members < whole.reveal_bytes:
            remarks.append(
                f"That makes {size * members:,} bytes, and the ledger counts all "
                f"{whole.reveal_bytes:,}."
            )
        if size < _WIDEST_NUMBER:
            remarks.append(
                "An enclave cannot release part of a number, so no count or float64 could come "
                f"back. For that, grant at least {_WIDEST_NUMBER * members:,} bytes."
            )
    if part.epsilon:
        epsilon, delta = map(format_dp_parameter, (part.epsilon, part.delta))
        amounts.append(f"epsilon {epsilon} and delta {delta}")
        remarks.append(
            "A private run stays on one enclave, so it can spend only one part. For one run with "
            "the whole budget, grant a single enclave instead."
        )
    split = f"The budget is split among the {members} enclaves: each has {', and '.join(amounts)}."
    return [" ".join([split, *remarks, "An enclave that stops loses what is left of its part."])]
