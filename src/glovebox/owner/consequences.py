"""What a grant lets the host learn, in words for an owner."""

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


def consequences(table: Header, policy: Policy, total: int, *, attested: bool) -> str:
    """A few paragraphs. `total` is the sum of the table's byte budgets, this one included."""
    lines = _learned(table, policy, total)
    trust = _BY_MEASUREMENT if attested else _BY_KEY
    return "\n".join([*lines, f"{trust} The grant ends when that enclave stops."])


def _learned(table: Header, policy: Policy, total: int) -> list[str]:
    if policy.open:
        return ["Whoever holds this grant can read everything in the table, every row included."]
    published = any(column.category_names for column in table.columns)
    public = (
        "They see the column names and types, the row count, and each column's "
        f"{'category names' if published else 'number of categories'}. They may learn more by "
        "timing the enclave, and a result that you hand back may encode rows."
    )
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
    if total > policy.reveal_bytes:
        lines.append(f"With this table's earlier budgets, that makes {_amount(total, table)}.")
    return [*lines, public]


def _amount(size: int, table: Header) -> str:
    rows = size // table.row_size
    if rows >= table.rows:
        share = "enough for the whole table"
    elif rows:
        share = f"about {rows:,} of its {table.rows:,} rows"
    else:
        share = f"part of one row, which takes {table.row_size:,}"
    return f"{size:,} {'byte' if size == 1 else 'bytes'} in all: {share}"
