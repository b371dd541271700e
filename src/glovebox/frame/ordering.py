"""Sorts a table's rows, and finds its duplicates, with oblivious sorts."""

from collections.abc import Sequence
from functools import reduce
from numbers import Integral
from operator import or_
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT32, INT64
from glovebox.errors import TableError
from glovebox.frame.options import require_choice
from glovebox.frame.relation import Relation
from glovebox.ops.categories import codes_in, is_missing, is_unseen, order_key
from glovebox.ops.gaps import isna, may_have_gaps
from glovebox.ops.meaning import has_kind
from glovebox.ops.select import where
from glovebox.ops.tokens import refuse_text
from glovebox.rows.segments import compact, segment_starts
from glovebox.rows.sorting import sort_rows
from glovebox.sealed.description import HASH_WORDS, NO_CODE

# Reversing a word's bytes swaps neighbouring bytes, then pairs, then halves: a shift and a mask.
_SWAPS = (1 << 8, 0x00FF00FF00FF00FF), (1 << 16, 0x0000FFFF0000FFFF), (1 << 32, 0xFFFFFFFF)


def sorted_by(relation: Relation, by: Any, ascending: Any, na_position: str) -> Relation:
    """See `Table.sort_values`."""
    require_choice("na_position", na_position, "last", "first")
    names = relation.several(by)
    rising = np.asarray(ascending)
    if rising.dtype.kind not in "bi" or rising.shape not in ((), (len(names),)):
        raise TableError(f"ascending is True or False, or a list with one for each of {names}")
    keys: list[tuple[Secret, bool]] = []
    for name, up in zip(names, np.broadcast_to(rising, len(names)), strict=True):
        column = relation.columns[name]
        refuse_text(name, column, "sorted by")
        if column.ndim != 1 + has_kind(column, "id"):
            raise TableError(
                f"{name!r} has an array in each row. Assign one element, and sort by it"
            )
        # The sort puts NaN last itself.
        if may_have_gaps(column) and (na_position == "first" or column.dtype.kind != "f"):
            keys.append((isna(column), na_position == "first"))
        keys.append((sort_key(column), not up))
    values, descending = zip(*keys, strict=True)
    return relation.with_secrets(sort_rows(relation.runtime, values, relation.secrets, descending))


def sort_key(column: Secret) -> Secret:
    """Numbers that sort as pandas sorts the column's values."""
    if has_kind(column, "category"):
        return order_key(column)
    if not has_kind(column, "id"):
        return column
    # An id's text is in little-endian words. With their bytes reversed, and the sign bit flipped,
    # they compare as the text does.
    text = column[:, HASH_WORDS:]
    for shift, low in _SWAPS:
        text = (text & low) * shift | (text // shift & low)
    return text ^ np.iinfo(INT64).min


def first_rows(relation: Relation, count: Any) -> Relation:
    """See `Table.head`."""
    if not isinstance(count, Integral) or count < 1:
        raise TableError(f"head takes a positive number of rows, not {count!r}")
    secrets = relation.secrets
    if relation.mask is not None:
        secrets = compact(relation.runtime, relation.mask, secrets)
    return relation.with_secrets([secret[:count] for secret in secrets])


def duplicated(relation: Relation, names: Sequence[str], keep: Any) -> Secret:
    """See `Table.duplicated`. Only the keys are sorted, and the answer is sorted back."""
    require_choice("keep", keep, "first", "last", False)
    columns = [relation.columns[name] for name in names]
    runtime, keys = relation.runtime, equality_keys(relation, columns)
    *keys, places = sort_rows(runtime, keys, [*keys, positions(relation.rows)])
    ends = [False, True] if keep is False else [keep == "last"]
    repeats = reduce(or_, [~segment_starts(runtime, keys, reverse) for reverse in ends])
    (repeats,) = sort_rows(runtime, [places], [repeats])
    # Unseen names share a code, though they may differ.
    for column in columns:
        if has_kind(column, "category"):
            repeats &= ~is_unseen(column)
    return repeats


def equality_keys(relation: Relation, columns: Sequence[Secret]) -> list[Secret]:
    """Keys that are equal where the cells are, gaps included, and that put dropped rows last."""

    def key(column: Secret) -> Secret:
        if has_kind(column, "category"):
            return where(is_missing(column), NO_CODE, codes_in(column))
        return column[:, :HASH_WORDS] if has_kind(column, "id") else column

    dropped = [] if relation.mask is None else [~relation.mask]
    return [*dropped, *map(key, columns)]


def positions(rows: int) -> Secret:
    return constant(np.arange(rows, dtype=INT32 if rows < 2**31 else INT64))
