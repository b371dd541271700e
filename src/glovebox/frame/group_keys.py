"""Groups a Relation's rows by its keys: in a slot for each possible key, or else by sorting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from glovebox.core.graph import Alias, Stored, Streamed
from glovebox.core.secret import Secret, constant, node_of
from glovebox.core.types import BOOL, INT32
from glovebox.errors import TableError
from glovebox.frame.alignment import InOrder
from glovebox.frame.measures import Measured, Statistic
from glovebox.frame.ordering import positions, sort_key
from glovebox.frame.relation import Relation
from glovebox.ops.categories import all_categories, as_category, codes_in, is_missing, names_of
from glovebox.ops.gaps import isna, may_have_gaps, with_misses_as_gaps
from glovebox.ops.meaning import has_kind, meaning_of, with_meaning
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate
from glovebox.ops.tokens import refuse_text
from glovebox.primitives.index import Gather, Slice, gather
from glovebox.rows.runs import Runs
from glovebox.rows.slots import Slots
from glovebox.rows.sorting import sort_rows
from glovebox.sealed.description import NO_CODE, sealed_like
from glovebox.sealed.header import Column, Header
from glovebox.sealed.table import UNSEEN
from glovebox.wire.codec import NoRoomError

# Several keys with more combinations than this are sorted, unless all of those are asked for.
MANY_GROUPS = 1 << 16
_MOST_GROUPS = 1 << 24
# About what the results take for each slot, in bytes.
_SLOT_BYTES = 256
# No column has this name.
_POSITION = "\0position"


class _Level(NamedTuple):
    """One key's possible values in order, which are `shown` always and which `rare` ones if seen.

    Each value and each row has a digit from 0 to `base`. None stands for all, or for none.
    """

    base: int
    row_digits: Secret
    values: Secret
    digits: Secret
    shown: Secret | None = None
    rare: Secret | None = None


@dataclass(frozen=True, eq=False)
class Keys:
    """The columns to group by, with pandas's arguments. `observed` is None unless it was given."""

    columns: Mapping[str, Secret]
    dropna: bool = True
    sort: bool = True
    observed: bool | None = None

    def __post_init__(self) -> None:
        for name, column in self.columns.items():
            refuse_text(name, column, "grouped by")
            if column.ndim != 1 + has_kind(column, "id"):
                raise TableError(
                    f"{name!r} has an array in each row. Assign one element, and group by it"
                )
        if self.observed is False and self._combinations > _MOST_GROUPS:
            raise TableError(
                "observed=False asks for a row for every possible key, so the keys must be "
                f"categories or booleans with at most {_MOST_GROUPS:,} combinations. Leave it out"
            )

    def summary(self, rows: Relation, wanted: Mapping[str, tuple[str, Statistic]]) -> Relation:
        """A row for each group: its keys, and under each new name a statistic of a column."""
        columns, pairs = dict(rows.columns), list(wanted.values())
        if not self.sort:
            columns[_POSITION] = positions(rows.rows)
            pairs.append((_POSITION, Statistic("min")))
        group = self._in_slots if self._has_slots(rows) else self._in_runs
        labels, values, mask = group(replace(rows, columns=columns), pairs)
        named = dict(zip([*self.columns, *wanted], [*labels, *values], strict=False))
        result = Relation(rows.runtime, named, mask, tuple(self.columns))
        if self.sort:
            return result
        return result.with_secrets(sort_rows(rows.runtime, [values[-1]], result.secrets))

    @property
    def _combinations(self) -> float:
        return math.prod(
            names_of(key).count if has_kind(key, "category") else 2 if key.dtype == BOOL else np.inf
            for key in self.columns.values()
        )

    def _has_slots(self, rows: Relation) -> bool:
        count = self._combinations
        if self.observed:  # Both ways give the same groups.
            return count <= min(MANY_GROUPS, rows.runtime.session.sizes.limit // _SLOT_BYTES)
        alone = len(self.columns) == 1 and count < np.inf
        return alone or count <= MANY_GROUPS or self.observed is False

    def _in_slots(
        self, rows: Relation, wanted: Sequence[tuple[str, Statistic]]
    ) -> tuple[list[Secret], list[Secret], Secret | None]:
        levels = [_level(key, self.dropna) for key in self.columns.values()]
        bases, lengths = [level.base for level in levels], [len(level.values) for level in levels]
        ids = _number([level.row_digits for level in levels], bases)
        ids = ids if rows.mask is None else where(rows.mask, ids, -1)
        slots = Slots(rows.runtime, ids, math.prod(bases))
        sized = bool(self.observed) or any(level.rare is not None for level in levels)
        try:
            measured = Measured(slots, rows.columns, wanted, not self.observed, sized)
        except NoRoomError as error:
            raise NoRoomError(
                f"the enclave has no room for all {math.prod(lengths):,} possible groups. Pass "
                f"observed=True, or raise `serve --memory`. In detail: {error}"
            ) from None

        grid = [constant(own.ravel()) for own in np.indices(lengths, INT32)]

        def each(part: str) -> list[Secret]:
            """That part of each level that has it, with an entry for each combination."""
            pairs = zip((getattr(level, part) for level in levels), grid, strict=True)
            return [gather(x, at) if len(grid) > 1 else x for x, at in pairs if x is not None]

        places, shown = _number(each("digits"), bases), each("shown")
        if sized:
            seen = gather(measured.size, places) > 0
            shown += [seen] if self.observed else [seen | ~rare for rare in each("rare")]
        values = [_taken(value, places) for value in measured.values]
        return each("values"), values, reduce(and_, shown) if shown else None

    def _in_runs(
        self, rows: Relation, wanted: Sequence[tuple[str, Statistic]]
    ) -> tuple[list[Secret], list[Secret], Secret]:
        labels, order = list(map(_with_one_gap, self.columns.values())), list[Secret]()
        keep = [] if rows.mask is None else [rows.mask]
        for label in labels:
            if self.dropna and may_have_gaps(label):
                keep.append(~isna(label))
            if not has_kind(label, "id"):
                order.append(sort_key(label))
            else:  # Two ids whose texts were cut alike differ in their hashes.
                order += [isna(label)] * (not self.dropna)
                order += [sort_key(label), label] if self.sort else [label]
        runs = Runs(rows.runtime, labels, order, reduce(and_, keep) if keep else None)
        measured = Measured(runs, rows.columns, wanted, some_empty=False)
        return runs.labels, measured.values, runs.mask


def _level(key: Secret, dropna: bool) -> _Level:
    if key.dtype == BOOL:
        return _Level(2, key.astype(INT32), constant([False, True]), constant([0, 1], INT32))
    names, (values, shown) = names_of(key), all_categories(key)
    if names.public is None or "" in names.public:
        shown = ~is_missing(values) if shown is None else shown & ~is_missing(values)
    codes, rare = codes_in(values), None
    if extra := [UNSEEN] * _may_be_unseen(key) + [NO_CODE] * (not dropna):
        rare = constant(np.arange(names.count + len(extra)) >= names.count)
        codes = concatenate([codes, constant(extra, INT32)])
        shown = None if shown is None else concatenate([shown, rare[names.count :]])
    row_codes = codes_in(key if dropna else _with_one_gap(key))
    values = as_category(codes, names)
    if not extra and node_of(key).meaning.found is None:  # No code is negative.
        return _Level(names.count, row_codes, values, codes, shown)
    return _Level(names.count - NO_CODE, row_codes - NO_CODE, values, codes - NO_CODE, shown, rare)


def name_of(column: Secret) -> str | None:
    """Its name in the table that it was taken from, if its values have only been moved."""
    node = node_of(column)
    while isinstance(node.op, Alias | Gather | Slice):
        if isinstance(node.op, InOrder):
            return node.op.name
        node = node.inputs[0]
    if sealed := _sealed_column(column):
        return sealed[1].name
    return names_of(column).encoding.column or None if has_kind(column, "category") else None


def _may_be_unseen(key: Secret) -> bool:
    """False if this is a sealed column whose names were all read from its own cells."""
    if (sealed := _sealed_column(key)) is None:
        return True
    header, column = sealed
    return header.version == 1 or column.declared or bool(sealed_like(header))


def _sealed_column(values: Secret) -> tuple[Header, Column] | None:
    node = node_of(values)
    while isinstance(node.op, Alias | Gather | Slice):
        node = node.inputs[0]
    if not isinstance(op := node.op, Stored | Streamed) or op.column is None:
        return None
    if op.source is None or op.source.is_spool:
        return None
    return op.source.header, op.source.header.columns[op.column]


def _with_one_gap(key: Secret) -> Secret:
    """The key, with the same number in all its gaps."""
    if not has_kind(key, "category"):
        return with_misses_as_gaps(key)
    return as_category(where(is_missing(key), NO_CODE, codes_in(key)), names_of(key))


def _number(digits: Sequence[Secret], bases: Sequence[int]) -> Secret:
    number = digits[0]
    for digit, base in zip(digits[1:], bases[1:], strict=True):
        number = number * base + digit
    return number


def _taken(values: Secret, places: Secret) -> Secret:
    """values[places], for places that are all in range."""
    return with_meaning(gather(values, places), meaning_of(values))
