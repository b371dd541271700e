"""Adds up what a ledger's grants disclose of one table, and of its origin.

A table sealed `--like` another is called a copy here. It holds the statistics and category names of
its origin, the first table in its chain of `--like`, and nothing else of any other table. So:

- A copy's revealed bytes and open grants count for its origin too. They do not count for other
  copies, even those in the middle of its chain, and an origin's grants never count for a copy.
- A copy's epsilon does not count for its origin, since a private run cannot read statistics.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from glovebox.sealed.grant import Policy
from glovebox.sealed.ledger import Entry
from glovebox.sealed.lineage import ORIGIN_SIZE, is_other_table, recorded_origin
from glovebox.sealed.owner_key import OwnerKey


def format_dp_parameter(number: float) -> str:
    """An epsilon or a delta, to 12 digits, which hides floating-point error."""
    return f"{number:.12g}"


def _rounded_sum(numbers: Iterable[float]) -> float:
    return float(format_dp_parameter(sum(numbers)))


class UnitTotal(NamedTuple):
    """The sum of the budgets that protect one unit: a row, or a person by the column `person`."""

    person: str
    epsilon: float
    delta: float

    def describe(self, name_rows: bool = False) -> str:
        epsilon, delta = map(format_dp_parameter, (self.epsilon, self.delta))
        unit = f" for each {self.person!r}" if self.person else " for each row" * name_rows
        return f"epsilon {epsilon} and delta {delta}{unit}"


def _unit_totals(policies: Sequence[Policy]) -> tuple[UnitTotal, ...]:
    """Budgets for one column add up whatever their `max_rows`, as each covers a whole person."""
    totals = []
    for person in dict.fromkeys(policy.person for policy in policies if policy.epsilon):
        own = [policy for policy in policies if policy.person == person]
        epsilon, delta = _rounded_sum(x.epsilon for x in own), _rounded_sum(x.delta for x in own)
        totals.append(UnitTotal(person, epsilon, delta))
    return tuple(totals)


@dataclass(frozen=True)
class GrantTotal:
    """The sum of several grants. Sums are rounded, so five of 1e-5 / 5 make exactly 1e-5."""

    # Epsilons for different units are not alike, so they are never added.
    units: tuple[UnitTotal, ...]
    open: bool
    reveal_bytes: int
    # How many of those bytes were granted on this table's copies, and whether one is open.
    bytes_via_copies: int
    open_via_copies: bool
    # Whether a grant of this table, or of a copy, lets the host time kernels that vary.
    timing: bool

    @property
    def privacy(self) -> str:
        return ", and apart from that ".join(x.describe(len(self.units) > 1) for x in self.units)

    def __str__(self) -> str:
        size = f"{self.reveal_bytes:,} bytes"
        if self.units and self.reveal_bytes:
            return f"{size} and {self.privacy}"
        return self.privacy if self.units else size


@dataclass(frozen=True)
class Exposure:
    """What has been granted of a table, `before` a new grant and in `total` with it."""

    before: GrantTotal
    total: GrantTotal
    has_earlier_budget: bool
    # Whether the table is a copy, and its origin's total if that is in the ledger. Several tables
    # can match if the origin has to be recognised by its column digests.
    borrowed: bool
    origins: dict[bytes, GrantTotal]
    # Whether a copy of this table has been granted an epsilon.
    copy_has_epsilon: bool
    # What cannot be determined for tables whose ids record no origin.
    origin_unknown: bool
    origin_may_be_private: bool
    may_have_unknown_copies: bool
    # Version 0.1's enclave could leak a table's key. Whether it sealed this table, and budgeted it.
    sealed_by_0_1: bool
    budgeted_by_0_1: bool


def compute_exposure(earlier: Sequence[Entry], new: Entry, owner: OwnerKey) -> Exposure:
    """Add up `new` and the grants before it."""
    entries, table = [*earlier, new], new.table
    tables = _Lineage(entries, owner)
    origins = {id: tables.total(entries, id) for id in tables.ids if tables.is_copy_of(table, id)}
    borrowed = tables.is_borrowed(table)
    unrecorded = recorded_origin(owner, table) is None
    origin_unknown = borrowed and not origins and unrecorded
    first = next((entry for entry in earlier if entry.table == table), None)
    without_lineage = [entry.policy for entry in earlier if tables.lacks_lineage(entry.table)]
    return Exposure(
        before=tables.total(earlier, table),
        total=tables.total(entries, table),
        has_earlier_budget=any(e.table == table and e.is_budget for e in earlier),
        borrowed=borrowed,
        origins=origins,
        copy_has_epsilon=any(
            e.policy.epsilon and tables.is_copy_of(e.table, table) for e in earlier
        ),
        origin_unknown=origin_unknown,
        origin_may_be_private=origin_unknown and any(policy.epsilon for policy in without_lineage),
        may_have_unknown_copies=not borrowed and any(p.reveal_bytes for p in without_lineage),
        sealed_by_0_1=unrecorded,
        # Versions after 0.1 put the column digests of such a table in its first entry.
        budgeted_by_0_1=unrecorded and first is not None and not first.columns,
    )


class _Lineage:
    """Which of a ledger's tables are copies of which: by their ids, or else by column digests."""

    def __init__(self, entries: Sequence[Entry], owner: OwnerKey) -> None:
        self.ids = list(dict.fromkeys(entry.table for entry in entries))
        self._origins = {id: recorded_origin(owner, id) for id in self.ids}
        # The digests in one entry apply to all entries of that table.
        self._with_digests = {entry.table: entry for entry in entries if entry.columns}

    def lacks_lineage(self, table: bytes) -> bool:
        """Whether neither its id nor the ledger says if the table is a copy."""
        return table not in self._with_digests and not self.is_borrowed(table)

    def is_borrowed(self, table: bytes) -> bool:
        """Whether the table is known to be a copy. The ledger's format calls that `borrowed`."""
        if entry := self._with_digests.get(table):
            return entry.borrowed
        return is_other_table(self._origins[table], table)

    def is_copy_of(self, copy: bytes, origin: bytes) -> bool:
        if not self.is_borrowed(copy) or self.is_borrowed(origin):
            return False
        if copy in self._with_digests and origin in self._with_digests:
            return self._with_digests[copy].columns <= self._with_digests[origin].columns
        return self._origins[copy] == origin[:ORIGIN_SIZE]

    def total(self, entries: Sequence[Entry], table: bytes) -> GrantTotal:
        own = [entry.policy for entry in entries if entry.table == table]
        copies = [entry.policy for entry in entries if self.is_copy_of(entry.table, table)]
        return GrantTotal(
            units=_unit_totals(own),
            open=any(policy.open for policy in own),
            reveal_bytes=sum(policy.reveal_bytes for policy in (*own, *copies)),
            bytes_via_copies=sum(policy.reveal_bytes for policy in copies),
            open_via_copies=any(policy.open for policy in copies),
            timing=any(policy.allow_timing for policy in (*own, *copies)),
        )
