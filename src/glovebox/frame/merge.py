"""Joins two tables as `pandas.merge` does, where each left row has at most one right row."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from glovebox.client.caveats import add_caveat
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import BOOL, FLOAT64, INT32, INT64
from glovebox.errors import EnclaveError, TableError, UnsupportedError
from glovebox.frame.relation import Relation
from glovebox.ops import categories
from glovebox.ops.gaps import isna, with_gaps
from glovebox.ops.meaning import meaning_of
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to
from glovebox.ops.tokens import refuse_text
from glovebox.rows.matching import Side, match
from glovebox.rows.records import key_parts, ordinal, plain

_ONE_TO_MANY = (
    "A join keeps the left table's length, so each left row takes at most one right row. Put the "
    "table with many rows for each key on the left, or summarise it first: "
    'left.merge(right.groupby(key).agg(...), on=key, how="left")'
)
_VALIDATIONS = {"1:1": True, "one_to_one": True, "m:1": False, "many_to_one": False, None: False}
_REFUSED_JOINS = {
    "right": 'swap the tables, and use how="left"',
    "right_anti": 'swap the tables, and use how="left_anti"',
    "outer": 'use gb.concat on a how="left" join and the swapped tables\' how="left_anti"',
    "cross": "it would have a row for every pair",
}
# pandas's other arguments: the value that changes nothing, and the remedy for any other.
_DEFAULTS = {
    "sort": (False, "call sort_values on the result"),
    "left_index": (False, "name the key columns with `on`; a group-by's keys are columns"),
    "right_index": (False, "name the key columns with `on`; a group-by's keys are columns"),
}
_KINDS = {
    "id": "ids",
    "category": "categories",
    "date": "dates",
    "datetime": "dates",
    "time": "times of day",
    "duration": "durations",
}
_INDICATOR_NAMES = ("left_only", "right_only", "both")


def merge(
    left: Relation,
    right: Relation,
    how: str = "inner",
    on: Any = None,
    left_on: Any = None,
    right_on: Any = None,
    *,
    suffixes: Sequence[str | None] = ("_x", "_y"),
    indicator: bool | str = False,
    validate: str | None = None,
    **others: Any,
) -> Relation:
    """The left rows in their order, each with the first right row that has its keys.

    A missing key matches nothing. Duplicate keys are counted for the owners: see `client.caveats`.
    """
    _check_options(how, validate, others)
    if left.runtime is not right.runtime:
        raise EnclaveError("these tables belong to different Enclave objects; load both in one")
    pairs = _key_names(left, right, on, left_on, right_on)
    taken = [name for name in right.columns if (name, name) not in pairs]
    names = _column_names(list(left.columns), taken, suffixes, indicator)
    ours, theirs = _sides(left, right, pairs)

    columns = [right.columns[name] for name in taken]
    matches = match(left.runtime, ours, theirs, columns, count_left=_VALIDATIONS[validate])
    found, results = matches.found, [matches.found, *matches.columns]
    counts = [matches.left_duplicates, matches.right_duplicates]
    for side, count, keys in zip(("left", "right"), counts, zip(*pairs, strict=True), strict=True):
        if count is not None:
            add_caveat(left.runtime, results, count, f"{side} {', '.join(keys)}")

    new = matches.columns if how == "inner" else [with_gaps(x, found) for x in matches.columns]
    if indicator:
        codes = where(found, *map(_INDICATOR_NAMES.index, ("both", "left_only")))
        new.append(categories.from_names(codes, _INDICATOR_NAMES, names[-1]))
    mask = {"inner": found, "left": None, "left_anti": ~found}[how]
    if left.mask is not None:
        mask = left.mask if mask is None else left.mask & mask
    return Relation(
        left.runtime, dict(zip(names, [*left.columns.values(), *new], strict=True)), mask
    )


def has_match(left: Relation, right: Relation, left_on: str, right_on: str) -> Secret:
    """Whether each left row's key is among the right's. Duplicates there do no harm."""
    ours, theirs = _sides(left, right, [(left_on, right_on)])
    return match(left.runtime, ours, theirs, []).found


def _check_options(how: Any, validate: Any, others: dict[str, Any]) -> None:
    if how in _REFUSED_JOINS:
        raise UnsupportedError(
            f"how={how!r} is not supported, as a join keeps the left table's length: "
            f"{_REFUSED_JOINS[how]}"
        )
    if how not in ("inner", "left", "left_anti"):
        raise TableError(f'how must be "inner", "left" or "left_anti", not {how!r}')
    if validate in ("1:m", "one_to_many", "m:m", "many_to_many"):
        raise UnsupportedError(f"validate={validate!r} is not supported. {_ONE_TO_MANY}")
    if validate not in _VALIDATIONS:
        raise TableError(f'validate must be "one_to_one" or "many_to_one", not {validate!r}')
    for name in others.keys() - {"copy"}:
        if name not in _DEFAULTS:
            raise TypeError(f"merge() got an unexpected keyword argument {name!r}")
        if others[name] != _DEFAULTS[name][0]:
            raise UnsupportedError(f"merge has no {name}={others[name]!r}: {_DEFAULTS[name][1]}")


def _key_names(
    left: Relation, right: Relation, on: Any, left_on: Any, right_on: Any
) -> list[tuple[str, str]]:
    if left_on is None and right_on is None:
        if on is None and not (on := [name for name in left.columns if name in right.columns]):
            raise TableError("the tables share no column. Name the keys: left_on=..., right_on=...")
        left_on = right_on = on
    elif on is not None or left_on is None or right_on is None:
        raise TableError("give either `on`, or both `left_on` and `right_on`")
    ours, theirs = _keys_of(left, left_on, "left"), _keys_of(right, right_on, "right")
    if len(ours) != len(theirs):
        raise TableError(f"left_on names {len(ours)} columns, and right_on {len(theirs)}")
    return list(zip(ours, theirs, strict=True))


def _keys_of(table: Relation, names: Any, side: str) -> list[str]:
    if isinstance(names, Secret):
        raise TableError("keys are given by name. Add a computed key with `assign` first")
    try:
        return table.several(names)
    except TableError as error:
        raise TableError(f"on the {side} of the merge: {error}") from None


def _column_names(left: list[str], right: list[str], suffixes: Any, indicator: Any) -> list[str]:
    is_pair = isinstance(suffixes, list | tuple) and len(suffixes) == 2
    if not is_pair or not all(isinstance(suffix, str | None) for suffix in suffixes):
        raise TableError(f'suffixes must be a pair such as ("_x", "_y"), not {suffixes!r}')
    if not isinstance(indicator, bool | str):
        raise TableError(f"indicator must be True, False or a column's name, not {indicator!r}")
    shared = set(left) & set(right)
    names = [
        name + (suffix or "") * (name in shared)
        for side, suffix in zip((left, right), suffixes, strict=True)
        for name in side
    ]
    if indicator:
        names.append("_merge" if indicator is True else indicator)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise TableError(
            f"the result would have two columns called {repeated[0]!r}. Rename one, or choose "
            "other `suffixes`, or another name as `indicator`"
        )
    return names


def _sides(left: Relation, right: Relation, pairs: list[tuple[str, str]]) -> list[Side]:
    keys = [_comparable(a, left.columns[a], b, right.columns[b]) for a, b in pairs]
    sides = []
    for table, own in zip((left, right), zip(*keys, strict=True), strict=True):
        usable = broadcast_to(True, (table.rows,)) if table.mask is None else table.mask
        for key in own:
            usable = usable & key.usable
        sides.append(Side([part for key in own for part in key.keys], usable))
    return sides


def _comparable(left_name: str, left: Secret, right_name: str, right: Secret) -> list[Side]:
    """Each column as integers that are equal where the two columns' values are."""
    ours, theirs = _kind(left_name, left), _kind(right_name, right)
    if {ours, theirs} <= {"ids", "categories"}:
        return _by_text(left, right)
    if ours != theirs:
        remedy = (
            "Ask the owners to seal both with --id"
            if {ours, theirs} & {"ids", "categories"}
            else "Add 0 to a column of times for its seconds"
        )
        raise TableError(
            f"the left key {left_name!r} holds {ours}, and the right key {right_name!r} holds "
            f"{theirs}, so no rows would match. {remedy}"
        )
    dtypes = {left.dtype, right.dtype}
    return [_by_number(column, dtypes) for column in (left, right)]


def _kind(name: str, column: Secret) -> str:
    refuse_text(name, column, "matched with other values")
    meaning = meaning_of(column)
    kind = _KINDS.get(meaning.kind if meaning else "", "numbers")
    if column.ndim != 1 + (kind == "ids"):
        raise TableError(f"the key {name!r} has an array in each row. A key needs one value")
    return kind


def _by_text(left: Secret, right: Secret) -> list[Side]:
    ours, theirs = node_of(left).meaning, node_of(right).meaning
    same_codes = ours.kind == theirs.kind == "category" and ours.names is theirs.names

    def side(column: Secret) -> Side:
        if node_of(column).meaning.kind == "id":
            return Side(key_parts(column), ~isna(column))
        key = categories.codes_in(column) if same_codes else categories.name_key(column)
        return Side(key_parts(key), categories.has_name(column))

    return [side(left), side(right)]


def _by_number(column: Secret, dtypes: set[Any]) -> Side:
    values, meaning = plain(column), meaning_of(column)
    usable = Secret(meaning.found) & ~isna(values) if meaning and meaning.found else ~isna(values)
    if INT64 not in dtypes:
        common = INT32 if dtypes <= {BOOL, INT32} else values.dtype if len(dtypes) == 1 else FLOAT64
        return Side([ordinal(values.astype(common))], usable)
    whole = values.astype(INT64)
    if values.dtype.kind == "f":  # No float holds every int64, so the floats are converted.
        usable = usable & (whole.astype(values.dtype) == values) & (values < 2.0**63)
    return Side([whole], usable)
