"""What a grant lets the host learn, in words for an owner."""

import math

from glovebox.sealed import Header, Policy

_BY_KEY = (
    "You are trusting the enclave by its key alone: whoever controls its machine can read the "
    "table."
)
_BY_MEASUREMENT = (
    "The enclave's hardware attested the measurement that you gave, so you are trusting that "
    "hardware and whoever told you the measurement. In SGX it covers the enclave's program. In a "
    "TDX or SEV-SNP guest it covers the launch image, not Glovebox: unless that image fixes what "
    "runs and admits no login, whoever controls the guest can read the table."
)
_WORKERS = (
    "The enclave may hand random shares of the table to the {} workers that you named. One alone "
    "learns only sizes and timing. Any two that pool what they get can read the table, whatever "
    "else this grant says, and so can anyone who controls two of their machines."
)


def consequences(table: Header, policy: Policy, total: Policy, *, attested: bool) -> str:
    """A few paragraphs. `total` is the sum of the table's budgets, this one included."""
    lines = _learned(table, policy, total)
    trust = _BY_MEASUREMENT if attested else _BY_KEY
    lines.append(f"{trust} The grant ends when that enclave stops.")
    if policy.workers:
        lines.append(_WORKERS.format(len(policy.workers)))
    return "\n".join(lines)


def _learned(table: Header, policy: Policy, total: Policy) -> list[str]:
    if policy.open:
        return ["Whoever holds this grant can read everything in the table, every row included."]
    published = any(column.category_names for column in table.columns)
    public = (
        "They see the column names and types, the row count, and each column's "
        f"{'category names' if published else 'number of categories'}. They may learn more by "
        "timing the enclave, and a result that you hand back may encode rows."
    )
    if policy.epsilon and not policy.reveal_bytes:
        return [*_private(table, policy, total), public]
    if not policy.reveal_bytes:
        return [
            "Whoever holds this grant can compute on the table, but the enclave gives them no "
            "value from it: results leave only sealed to you.",
            public,
        ]
    lines = [
        "Whoever holds this grant can compute on the table, and read "
        f"{_amount(policy.reveal_bytes, table)}. They choose those bytes, which may be raw data "
        "rather than metrics; by packing them or picking columns, they can reach more rows. "
        "All else leaves only sealed to you."
    ]
    if total.reveal_bytes > policy.reveal_bytes:
        amount = _amount(total.reveal_bytes, table)
        lines.append(f"With this table's earlier budgets, that makes {amount}.")
    if total.epsilon:
        lines += _private(table, policy, total)
    return [*lines, public]


def _private(table: Header, policy: Policy, total: Policy) -> list[str]:
    lines = []
    if policy.epsilon:
        lines.append(
            "Whoever holds this grant can take home models that the enclave trains with "
            f"differential privacy, up to epsilon {policy.epsilon:g} and delta {policy.delta:g} "
            "over all their runs. All else leaves only sealed to you."
        )
    if total.epsilon > policy.epsilon > 0:
        lines.append(
            f"With this table's earlier budgets, that makes epsilon {total.epsilon:g} and delta "
            f"{total.delta:g}."
        )
    if total.reveal_bytes:
        return [*lines, "This table also has bytes to reveal, so it has no privacy guarantee."]
    # Changing a row into another is two steps: taking one out, and putting the other in.
    odds = math.exp(min(total.epsilon, 100))
    right = 1 - (1 - min(total.delta * (1 + odds), 1)) / (1 + odds * odds)
    lines.append(
        "Someone who knows all other rows, and guesses from those models which of two things one "
        f"row holds, is right at most {math.ceil(right * 100)} times in 100, where a coin is right "
        "50. This protects one row, not one person: whoever has several rows is protected less."
    )
    if total.delta * table.rows >= 1:
        lines.append(
            f"A delta of {total.delta:g} is large for {table.rows:,} rows: it would allow a row to "
            f"be given away whole. Choose one well below {1 / table.rows:.1g}."
        )
    return lines


def _amount(size: int, table: Header) -> str:
    rows = size // table.row_size
    if rows >= table.rows:
        share = "enough for the whole table"
    elif rows:
        share = f"about {rows:,} of its {table.rows:,} rows"
    else:
        share = f"part of one row, which takes {table.row_size:,}"
    return f"{size:,} {'byte' if size == 1 else 'bytes'} in all: {share}"
