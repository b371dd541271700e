"""Adding up what a ledger's grants give away of one table, and of its origin.

A table sealed `--like` another holds its origin's statistics and category names, and nothing else
of any other table. So its bytes and open grants count for the origin, but not for a sibling or for
the middle of a chain, and never the other way. Its epsilon does not count for the origin, since a
private run cannot read statistics.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from glovebox.sealed.ledger import Entry
from glovebox.sealed.lineage import ORIGIN_SIZE, names_another, recorded_origin
from glovebox.sealed.owner_key import OwnerKey


def figure(number: float) -> str:
    """An epsilon or a delta, without the digits that rounding can spoil."""
    return f"{number:.12g}"


def _sum(numbers: Iterable[float]) -> float:
    return float(figure(sum(numbers)))


@dataclass(frozen=True)
class Total:
    """Several grants as one. Sums are rounded, so five of 1e-5 / 5 make exactly 1e-5."""

    epsilon: float
    delta: float
    open: bool
    reveal_bytes: int
    # How many of those bytes were granted on tables sealed like this one, and whether one is open.
    through_like: int
    open_through_like: bool

    @property
    def privacy(self) -> str:
        return f"epsilon {figure(self.epsilon)} and delta {figure(self.delta)}"

    def __str__(self) -> str:
        size = f"{self.reveal_bytes:,} bytes"
        if self.epsilon and self.reveal_bytes:
            return f"{size} and {self.privacy}"
        return self.privacy if self.epsilon else size


@dataclass(frozen=True)
class Exposure:
    """Where a new grant leaves its table."""

    before: Total
    total: Total
    has_earlier_budget: bool
    # Whether the table holds another's statistics, and that table's total if it is in the ledger.
    # Several tables can match where the origin is recognised by its columns.
    borrowed: bool
    origins: dict[bytes, Total]
    # Whether a table sealed like this one has an epsilon.
    lent_to_private: bool
    # What stays in doubt where ids record no origin.
    origin_unknown: bool
    origin_may_be_private: bool
    may_have_unknown_copies: bool
    # Whether version 0.1, whose enclaves leaked, sealed the table, and gave it a budget.
    sealed_by_0_1: bool
    budgeted_by_0_1: bool


def exposure(earlier: Sequence[Entry], new: Entry, owner: OwnerKey) -> Exposure:
    """What `new` and the grants before it come to."""
    entries, table = [*earlier, new], new.table
    tables = _Lineage(entries, owner)
    origins = {id: tables.total(entries, id) for id in tables.ids if tables.holds(table, id)}
    borrowed = tables.is_borrowed(table)
    unrecorded = recorded_origin(owner, table) is None
    origin_unknown = borrowed and not origins and unrecorded
    first = next((entry for entry in earlier if entry.table == table), None)
    undescribed = [entry.policy for entry in earlier if tables.is_undescribed(entry.table)]
    return Exposure(
        before=tables.total(earlier, table),
        total=tables.total(entries, table),
        has_earlier_budget=any(e.table == table and not e.policy.open for e in earlier),
        borrowed=borrowed,
        origins=origins,
        lent_to_private=any(e.policy.epsilon and tables.holds(e.table, table) for e in earlier),
        origin_unknown=origin_unknown,
        origin_may_be_private=origin_unknown and any(policy.epsilon for policy in undescribed),
        may_have_unknown_copies=not borrowed and any(p.reveal_bytes for p in undescribed),
        sealed_by_0_1=unrecorded,
        # Later versions describe such a table's columns in its first entry.
        budgeted_by_0_1=unrecorded and first is not None and not first.columns,
    )


class _Lineage:
    """Which of a ledger's tables hold whose statistics: by their ids, or else by their columns."""

    def __init__(self, entries: Sequence[Entry], owner: OwnerKey) -> None:
        self.ids = list(dict.fromkeys(entry.table for entry in entries))
        self._origins = {id: recorded_origin(owner, id) for id in self.ids}
        # One entry's columns describe its table in all its other entries too.
        self._described = {entry.table: entry for entry in entries if entry.columns}

    def is_undescribed(self, table: bytes) -> bool:
        return table not in self._described and not self.is_borrowed(table)

    def is_borrowed(self, table: bytes) -> bool:
        if entry := self._described.get(table):
            return entry.borrowed
        return names_another(self._origins[table], table)

    def holds(self, copy: bytes, origin: bytes) -> bool:
        if not self.is_borrowed(copy) or self.is_borrowed(origin):
            return False
        if copy in self._described and origin in self._described:
            return self._described[copy].columns <= self._described[origin].columns
        return self._origins[copy] == origin[:ORIGIN_SIZE]

    def total(self, entries: Sequence[Entry], table: bytes) -> Total:
        own = [entry.policy for entry in entries if entry.table == table]
        copies = [entry.policy for entry in entries if self.holds(entry.table, table)]
        return Total(
            epsilon=_sum(policy.epsilon for policy in own),
            delta=_sum(policy.delta for policy in own),
            open=any(policy.open for policy in own),
            reveal_bytes=sum(policy.reveal_bytes for policy in (*own, *copies)),
            through_like=sum(policy.reveal_bytes for policy in copies),
            open_through_like=any(policy.open for policy in copies),
        )
