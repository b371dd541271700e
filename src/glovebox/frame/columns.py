"""Adds, chooses, drops and renames a table's columns."""

import datetime as dt
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, as_secret, constant, is_lazy
from glovebox.errors import ShapeError, TableError
from glovebox.frame.alignment import in_order, is_within, require_rows
from glovebox.frame.options import require_choice
from glovebox.frame.relation import Relation
from glovebox.ops.categories import as_name, from_names
from glovebox.ops.gaps import is_plain_gap, with_gaps, with_misses_as_gaps
from glovebox.ops.masks import mask_of, unmasked
from glovebox.ops.meaning import Meaning, has_kind, with_meaning
from glovebox.ops.shape import broadcast_to
from glovebox.ops.times import seconds
from glovebox.sealed.description import NO_CODE

# A datetime is a date too, so it comes first.
_TIME_KINDS = {dt.datetime: "datetime", dt.date: "date", dt.time: "time", dt.timedelta: "duration"}


def as_column(relation: Relation, order: Hashable, name: str, value: Any) -> Secret:
    """A Secret, a plain array or one value for all rows, as a column for this table."""
    what = f"the value for {name!r}"
    try:
        column = as_secret(value) if is_lazy(value) else plain_column(name, value)
    except (ShapeError, TypeError, ValueError) as error:
        raise TableError(f"{what} cannot be a column: {error}") from None
    relation.runtime.require_own([column])
    if column.ndim == has_kind(column, "id"):
        return with_misses_as_gaps(broadcast_to(column, (relation.rows, *column.shape)))
    require_rows(column, relation.rows, order, what)
    mask, column = mask_of(column), with_misses_as_gaps(unmasked(column))
    if column.shape[1:] == (1,):  # As a model with one output gives.
        column = column.reshape(len(column))
    if mask is not None and not is_within(relation.mask, mask):
        column = with_gaps(column, mask)
    return in_order(column, order, name)


def plain_column(name: str, value: Any) -> Secret:
    """Plain numbers, times or texts as a column, in which the texts are categories."""
    cells = np.asanyarray(value)
    if cells.dtype.kind in "biuf":
        return constant(cells)
    if cells.dtype.kind in "Mm":
        is_days = np.datetime_data(cells.dtype)[0] in "YMWD"
        return _times(
            cells, "duration" if cells.dtype.kind == "m" else "date" + "time" * (not is_days)
        )
    cells = np.array(value, object)  # Or the gaps in a list of texts would become texts too.
    gaps = np.array([*map(is_plain_gap, cells.flat)], bool).reshape(cells.shape)
    present = cells[~gaps]
    if any(isinstance(cell, str) for cell in present):
        names, codes = np.unique([*map(as_name, present)], return_inverse=True)
        all_codes = np.full(cells.shape, NO_CODE, np.int32)
        all_codes[~gaps] = codes
        return from_names(constant(all_codes), names.tolist(), name)
    found = np.full(cells.shape, np.nan)
    for kind, text in _TIME_KINDS.items():
        if any(isinstance(cell, kind) for cell in present):
            found[~gaps] = seconds(present, text)
            return with_meaning(constant(found), Meaning(text))
    found[~gaps] = present
    return constant(found if gaps.any() else np.array(cells.tolist()))


def _times(cells: np.ndarray, kind: str) -> Secret:
    return with_meaning(constant(seconds(cells, kind)), Meaning(kind))


def key_columns(relation: Relation, order: Hashable, by: Any) -> list[Secret]:
    """The columns that `by` names, or `by` itself if it is a Secret or an array."""
    if getattr(by, "ndim", 0):
        return [as_column(relation, order, "the split", by)]
    return [relation.columns[name] for name in relation.several(by)]


def listed(relation: Relation, names: Any) -> list[str]:
    """Several names, or a slice of them, which as in pandas includes both its ends."""
    if not isinstance(names, slice):
        return relation.several(names)
    own, ends = list(relation.columns), (names.start, names.stop)
    first, last = (None if end is None else own.index(relation.known(end)) for end in ends)
    return relation.several(own[first : None if last is None else last + 1 : names.step])


def chosen(relation: Relation, names: Iterable[str]) -> Relation:
    """These columns, after the row labels that are not among them."""
    names = list(names)
    _require_distinct(names)
    labels = [name for name in relation.index if name not in names]
    return replace(relation, columns={name: relation.columns[name] for name in labels + names})


def matching(relation: Relation, items: Any, like: str | None, regex: str | None) -> Relation:
    """See `Table.filter`."""
    if sum(given is not None for given in (items, like, regex)) != 1:
        raise TableError("filter takes one of items, like and regex")
    if isinstance(items, Secret):
        raise TableError("filter chooses columns, as in pandas. For rows, write table[condition]")
    if items is not None:
        return chosen(relation, relation.several(items))
    pattern = re.compile(regex if regex is not None else re.escape(str(like)))
    if not (names := list(filter(pattern.search, relation.columns))):
        raise TableError(f"no column's name matches {like or regex!r}")
    return chosen(relation, names)


def dropped(relation: Relation, names: Any, errors: str) -> Relation:
    require_choice("errors", errors, "raise", "ignore")
    given = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    gone = set(map(relation.known, given) if errors == "raise" else given)
    if not (columns := {n: x for n, x in relation.columns.items() if n not in gone}):
        raise TableError("a table needs at least one column")
    return replace(
        relation, columns=columns, index=tuple(n for n in relation.index if n in columns)
    )


def new_names(relation: Relation, mapper: Any, errors: str) -> dict[str, str]:
    """Each column's name after `Table.rename`."""
    require_choice("errors", errors, "raise", "ignore")
    if not isinstance(mapper, Mapping) and not callable(mapper):
        raise TableError('rename takes a dict or a function, as in columns={"old": "new"}')
    if isinstance(mapper, Mapping):
        if errors == "raise":
            mapper = {relation.known(old): new for old, new in mapper.items()}
        names = {old: mapper.get(old, old) for old in relation.columns}
    else:
        names = {old: old if old in relation.index else mapper(old) for old in relation.columns}
    for old, new in names.items():
        if not isinstance(new, str) or (old and not new):
            raise TableError(f"a column's name is text, so {old!r} cannot become {new!r}")
    return names


def renamed(relation: Relation, names: Mapping[str, str]) -> Relation:
    _require_distinct(names.values())
    columns = {names[old]: column for old, column in relation.columns.items()}
    return replace(relation, columns=columns, index=tuple(names[old] for old in relation.index))


def _require_distinct(names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise TableError(f"the table would have two columns named {twice[0]!r}. Rename or drop one")
