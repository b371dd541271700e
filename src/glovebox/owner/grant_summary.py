"""What a grant lets the host learn, in words for an owner."""

import math

from glovebox.owner.grant_totals import Exposure, GrantTotal, UnitTotal, format_dp_parameter
from glovebox.owner.pool_summary import summarize_trust
from glovebox.owner.reading.source import format_names
from glovebox.sealed.grant import Policy
from glovebox.sealed.header import Header

_TRUST_BY_KEY = (
    "You are trusting the enclave by its key alone: whoever controls its machine can read the "
    "table."
)
_TRUST_BY_MEASUREMENT = (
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
_TIMING_ALLOWED = (
    "WARNING: the enclave's time will depend on the cells. A host that times its own programs can "
    "read the whole table, whatever else this grant says, so you are trusting the host not to. "
    "The rest holds only for a host that does not try."
)
_PROCESSOR_TIMING = (
    "The enclave does the same work whatever the cells hold. But some processors' speed varies a "
    "little with the values, which a patient host may be able to use: see docs/constant-time.md."
)
_NO_CONSTANT_TIME = (
    "{} cannot compute in constant time, because it was installed without its C++ core. "
    "So this grant is as with --allow-timing. If you do not trust the host, delete the grant "
    "unsent, and have the operator install Glovebox again with a C++ compiler. The ledger cannot "
    "know that you deleted it, so later grants will recall it, unless you seal the table again."
)
_TIMING_VOIDS = (
    "A grant of this table, or of one sealed --like it, allows timing. So the bound holds only for "
    "a host that does not time the enclave."
)
_TIMING_VOIDS_EARLIER = (
    "This table was granted {}. That bound now holds only for a host that does not time the "
    "enclave."
)
_HOLDS_ORIGIN_STATISTICS = (
    "This table was sealed --like another, and holds that table's exact statistics and category "
    "names, so {}."
)
_ORIGIN_UNKNOWN = (
    "An earlier Glovebox did not record which table that is. If it has a privacy guarantee, this "
    "grant voids it."
)
_UNKNOWN_COPIES = (
    "An earlier Glovebox granted bytes of other tables, and did not record whether they were "
    "sealed --like this one. If one was, this table has no privacy guarantee. This cannot apply to "
    "a table that you have sealed since upgrading."
)
_KEY_AT_RISK = (
    "WARNING: {} A host could take a table's key from an enclave of that version, under any grant. "
    "Whoever has the key can read this file and its results, whatever this grant says. Seal the "
    "table again, and grant the new file: see docs/privacy.md."
)
_NOT_DECLARED = (
    "WARNING: that bound does not cover the types, formats and categories of {}, which `seal` took "
    "from the rows. One rare name shifts other rows' codes, and one gap or one date can change how "
    "a whole column is stored. So the host may learn for certain what one row holds, however small "
    "epsilon is. To prevent that, write a schema with `glovebox schema`, keep in it only what may "
    "be public, seal again with --schema, and send that file and a grant for it instead of these."
)
_SCHEMA_IS_PUBLIC = (
    "The bound does not cover the schema, which is public. A category or a limit that you kept "
    "from a draft shows that some row has it."
)
_CODES_FROM_ORIGIN = (
    "This table's category codes are those of the table that it was sealed --like, so its models "
    "may show which categories that table has. No epsilon bounds that."
)
_MIXED_UNITS = (
    "WARNING: this table's budgets protect different units, so they do not add up to one bound, "
    "and none of them holds alone. A budget for each row costs a person with k rows about k times "
    "its epsilon, whatever --max-rows another grant has. A budget for each value of one column "
    "does the same to whoever has k values in it."
)
_CODES_USED_BY_COPY = (
    "A table sealed --like this one has an epsilon too, and its models may show which categories "
    "this table has. No epsilon bounds that."
)


def summarize_grant(
    table: Header, policy: Policy, exposure: Exposure, *, attested: bool, members: int = 1
) -> str:
    """A few paragraphs. `exposure` sums up the ledger's grants, this one included.

    For a pool of several `members`, `policy` has the whole budget.
    """
    lines = _what_the_host_learns(table, policy, exposure)
    if not (policy.open or policy.allow_timing):
        lines.append(_PROCESSOR_TIMING)
    if members > 1:
        lines.append(summarize_trust(members, attested))
    else:
        trust = _TRUST_BY_MEASUREMENT if attested else _TRUST_BY_KEY
        lines.append(f"{trust} The grant ends when that enclave stops.")
    if policy.allow_timing:
        lines.insert(0, _TIMING_ALLOWED)
        if exposure.total.units and not (policy.epsilon or policy.reveal_bytes):
            lines.append(_TIMING_VOIDS_EARLIER.format(exposure.total.privacy))
        if exposure.borrowed:
            lines.append(_HOLDS_ORIGIN_STATISTICS.format("timing can reveal them too"))
    if policy.workers:
        lines.append(_WORKERS.format(len(policy.workers)))
    if exposure.budgeted_by_0_1:
        lines.append(_KEY_AT_RISK.format("the ledger shows a grant of this table by Glovebox 0.1."))
    elif exposure.sealed_by_0_1:
        lines.append(
            _KEY_AT_RISK.format("Glovebox 0.1 sealed this table, and may have granted it.")
        )
    return "\n".join(lines)


def no_constant_time_warning(lacking: int, members: int) -> str:
    """The warning for a grant that allows timing because so many of its enclaves need that."""
    if members == 1:
        return _NO_CONSTANT_TIME.format("This enclave")
    which = "One" if lacking == 1 else f"Each of {lacking}"
    return _NO_CONSTANT_TIME.format(f"{which} of the {members} enclaves")


def unrecorded_warning(error: Exception) -> str:
    """The warning for a grant without a budget that the ledger could not take."""
    return (
        "WARNING: this grant is not in the ledger. It voids any privacy guarantee of this table, "
        "and of a table that it was sealed --like, and later grants will not say so. Grant it "
        f"again once the ledger can be written. The cause: {error}"
    )


def _what_the_host_learns(table: Header, policy: Policy, exposure: Exposure) -> list[str]:
    total = exposure.total
    if policy.open:
        lines = ["Whoever holds this grant can read everything in the table, every row included."]
        if total.units:
            lines.append(f"This table {_void_notice(total)}")
        return [*lines, *_origin_lines(policy, exposure)]
    public = f"{_what_is_public(table)} A result that you hand back may encode rows."
    if policy.epsilon and not policy.reveal_bytes:
        return [*_privacy_lines(table, policy, exposure), public]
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
        also = ", and those of tables sealed --like it" if total.bytes_via_copies else ""
        lines.append(f"With this table's earlier budgets{also}, that makes {amount}.")
    if total.units:
        lines += _privacy_lines(table, policy, exposure)
    elif total.open:
        lines.append("This table has also had an open grant, whose holder has no such limit.")
    return [*lines, *_origin_lines(policy, exposure), public]


def _what_is_public(table: Header) -> str:
    published = [column.name for column in table.columns if column.category_names]
    secret = any(column.categories and not column.category_names for column in table.columns)
    also = [f"the category names of {format_names(published)}"] if published and secret else []
    if ranged := [column.name for column in table.columns if column.range]:
        also.append(f"the declared range of {format_names(ranged)}")
    if texts := [column.name for column in table.columns if column.kind == "text"]:
        also.append(
            f"the tokenizer and --max-tokens of {format_names(texts)}, but no text's length"
        )
    return (
        "They see the column names and types, the row count, and each column's "
        f"{'category names' if published and not secret else 'number of categories'}."
        + (f" They also see {' and '.join(also)}." if also else "")
    )


def _origin_lines(policy: Policy, exposure: Exposure) -> list[str]:
    """What revealed bytes or an open grant disclose of this table's origin."""
    if not exposure.borrowed:
        return []
    if policy.open:
        lines = [_HOLDS_ORIGIN_STATISTICS.format("this grant reveals them too")]
    else:
        lines = [
            _HOLDS_ORIGIN_STATISTICS.format("these bytes count as revealed from that table too")
        ]
    if several := len(exposure.origins) > 1:
        lines.append(
            f"{len(exposure.origins)} tables in the ledger have those, so it counts for each."
        )
    for id, origin in exposure.origins.items():
        name = f"the one whose id starts with {id.hex()[:8]}" if several else "that table"
        if origin.reveal_bytes > policy.reveal_bytes > 0:
            lines.append(f"That makes {origin.reveal_bytes:,} bytes of {name} in all.")
        if origin.units:
            lines.append(f"{name.capitalize()} {_void_notice(origin)}")
    if exposure.origin_unknown:
        lines.append(_ORIGIN_UNKNOWN)
    return [" ".join(lines)]


def _void_notice(total: GrantTotal) -> str:
    return f"was granted {total.privacy}. That bound is now void: it has no privacy guarantee."


def _privacy_lines(table: Header, policy: Policy, exposure: Exposure) -> list[str]:
    lines, total = [], exposure.total
    inferred = [column for column in table.columns if not column.declared]
    categories = any(column.categories for column in inferred)
    if policy.epsilon:
        budget = UnitTotal(policy.person, policy.epsilon, policy.delta).describe()
        lines.append(
            "Whoever holds this grant can take home statistics, synthetic rows and models that "
            f"have differential privacy, up to {budget} over all their runs. All else leaves only "
            "sealed to you."
        )
        if exposure.before.units:
            lines.append(f"With this table's earlier budgets, that makes {total.privacy}.")
        if categories and exposure.borrowed:
            lines.append(_CODES_FROM_ORIGIN)
    if cause := _why_void(total):
        return [*lines, f"{cause}, so the bound is void: this table has no privacy guarantee."]
    if exposure.budgeted_by_0_1:
        return [*lines, "The bound holds only if no host took this table's key, as warned below."]
    lines.append(_MIXED_UNITS if len(total.units) > 1 else _bound(total.units[0]))
    if total.timing:
        lines.append(_TIMING_VOIDS)
    if inferred:
        whole = len(inferred) == len(table.columns)
        names = "this table's columns" if whole else format_names([c.name for c in inferred])
        lines.append(_NOT_DECLARED.format(names))
    elif any(column.categories or column.range for column in table.columns):
        lines.append(_SCHEMA_IS_PUBLIC)
    if (delta := max(unit.delta for unit in total.units)) * table.rows >= 1:
        lines.append(
            f"A delta of {format_dp_parameter(delta)} is large for {table.rows:,} rows: it "
            "would allow a row to be given away whole. Choose one well below "
            f"{1 / table.rows:.1g}."
        )
    if categories and exposure.copy_has_epsilon:
        lines.append(_CODES_USED_BY_COPY)
    if exposure.may_have_unknown_copies:
        lines.append(_UNKNOWN_COPIES)
    return lines


def _bound(unit: UnitTotal) -> str:
    # The guarantee is for adding or removing a unit. Replacing is both, so epsilon counts twice.
    odds = math.exp(min(unit.epsilon, 100))
    max_accuracy = 1 - (1 - min(unit.delta * (1 + odds), 1)) / (1 + odds * odds)
    limit = (
        f"is right at most {math.ceil(max_accuracy * 100)} times in 100, where a coin is right 50"
    )
    if not unit.person:
        return (
            "Someone who knows all other rows, and guesses from those results which of two things "
            f"one row holds, {limit}. This protects one row, not one person: whoever has several "
            "rows is protected less, unless you pass --person and --max-rows."
        )
    return (
        "Someone who knows everyone else's rows, and guesses from those results which of two "
        f"things one person's rows hold, {limit}. This protects all the rows that have the same "
        f"{unit.person!r} together, however many they are. The table's row count stays public, so "
        "someone who knows everyone else's rows can tell how many that person has."
    )


def _why_void(total: GrantTotal) -> str | None:
    if total.open:
        return "This table has also had an open grant"
    if total.reveal_bytes > total.bytes_via_copies:
        return "This table also has bytes to reveal"
    if total.open_via_copies or total.bytes_via_copies:
        what = "has had an open grant" if total.open_via_copies else "has bytes to reveal"
        return f"A table sealed --like this one holds its exact statistics, and {what}"
    return None


def _amount(size: int, table: Header) -> str:
    rows = size // table.row_size
    if rows >= table.rows:
        portion = "enough for the whole table"
    elif rows:
        portion = f"about {rows:,} of its {table.rows:,} rows"
    else:
        portion = f"part of one row, which takes {table.row_size:,}"
    return f"{size:,} {'byte' if size == 1 else 'bytes'} in all: {portion}"
