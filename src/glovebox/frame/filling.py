"""Fills the gaps of a column or of a table, and replaces other cells in the same way."""

from collections.abc import Hashable
from dataclasses import replace
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from glovebox.core.secret import Secret, constant, is_lazy, node_of
from glovebox.core.types import require
from glovebox.errors import ShapeError, TableError
from glovebox.frame.columns import as_column
from glovebox.frame.relation import Relation
from glovebox.ops import categories, gaps
from glovebox.ops.mask_rules import is_same_expression
from glovebox.ops.masks import masked, unmasked
from glovebox.ops.meaning import Meaning, has_kind, meaning_of, takes_last_axis, with_meaning
from glovebox.ops.select import where
from glovebox.ops.times import is_time, seconds, time_kind
from glovebox.owner.ids import encode_ids, id_column

_DAY = 86400


def filled_table(
    relation: Relation, order: Hashable, value: Any
) -> tuple[Relation, dict[str, Any]]:
    """See `Table.fillna`. Also gives each column that has changed, with its filling."""
    columns = dict(relation.columns)
    if hasattr(value, "items"):
        given = {relation.known(name): own for name, own in value.items()}
    elif (is_lazy(value) and np.ndim(value) == 0) or np.isscalar(value) or is_time(value):
        given = {name: value for name in relation.values if _can_hold(columns[name], value)}
    else:
        raise TableError(
            'fillna takes one value, or a dict with a value for each column, as in {"pay": 0}, '
            "or a table of one row, as in table.mean(numeric_only=True)"
        )
    fillings = {}
    for name, own in given.items():
        if isinstance(own, Secret) and own.ndim > has_kind(own, "id"):
            own = as_column(relation, order, name, own)
        try:
            refuse_own_statistic(masked(columns[name], relation.mask), own)
            columns[name] = filled(columns[name], own)
        except ShapeError as error:
            raise TableError(f"cannot fill {name!r}: {error}") from None
        if columns[name] is not relation.columns[name]:
            fillings[name] = own
    return replace(relation, columns=columns), fillings


def refuse_own_statistic(column: Secret, value: Any) -> None:
    """`x.fillna(x.mean())` could never fill a gap, and nobody would see that it had not."""
    if not isinstance(value, Secret) or value.ndim or column.dtype.kind != "f" or not column.size:
        return
    for rows, name in product((column, unmasked(column)), ("mean", "min", "max")):
        require(
            not is_same_expression(node_of(value), node_of(getattr(rows, name)())),
            f"a column's {name}() is NaN if it has a gap, so this would fill nothing. Write "
            f"column.dropna().{name}()",
        )


def filled(column: Secret, value: Any) -> Secret:
    """`fillna` for values that carry no mask."""
    column = gaps.with_misses_as_gaps(column)
    if not isinstance(value, Secret):
        require(
            value is not None and np.ndim(value) == 0 and not isinstance(value, dict),
            "a column's gaps are filled with one value, or from a Secret",
        )
        if gaps.is_plain_gap(value):
            return column
        if has_kind(column, "category"):
            return categories.filled(column, value)
    result = replaced(column, gaps.isna(column), value, "fillna")
    return result if gaps.may_have_gaps(column) else column


def replaced(column: Secret, places: Secret, value: Any, method: str) -> Secret:
    """The column, with a value of its own kind where `places` holds. None carries a mask."""
    require(
        has_kind(column, "text") == has_kind(value, "text"),
        f"{method} can put text only from one column of text into another, as only the owner "
        "tokenizes",
    )
    if not isinstance(value, Secret):
        if has_kind(column, "category"):
            column, value = categories.with_name(column, value)
            return where(places, value, column)
        value = _plain_id(value) if has_kind(column, "id") else in_units(column, value, method)
    for kind, cells in ("id", "ids"), ("category", "categories"):
        require(
            has_kind(column, kind) == has_kind(value, kind),
            f"only one of the column and its filling holds {cells}. Fill it with its own kind",
        )
    if has_kind(column, "category"):
        column, value = categories.unified([column, value])
    result = where(places, value, column)
    if (own := time_kind(column)) is None or meaning_of(result):
        return result
    is_whole_day = not isinstance(value, Secret) and value % _DAY == 0
    return with_meaning(result, Meaning("datetime" if own == "date" and not is_whole_day else own))


def _plain_id(value: Any) -> Secret:
    require(
        isinstance(value, str | int | np.integer) and type(value) is not bool,
        f"an id is text or a whole number, not {value!r}",
    )
    text = str(value).strip()
    (words,) = encode_ids(pa.array([text]), id_column("", len(text.encode())))
    return with_meaning(constant(words), Meaning("id"))


def _can_hold(column: Secret, value: Any) -> bool:
    """Whether one value for a whole table is of this column's kind."""
    if isinstance(value, str):
        return has_kind(column, "category")
    if has_kind(column, "category") or takes_last_axis(column):
        return False
    return is_time(value) == (time_kind(column) is not None)


def in_units(column: Secret, value: Any, method: str) -> Any:
    """A plain number or time, as the number that this column would hold."""
    if (kind := time_kind(column)) and is_time(value):
        return seconds(value, kind).item()
    require(
        isinstance(value, Real | np.bool_),
        f"the column holds {'times' if kind else 'numbers'}, so {method} cannot take {value!r}",
    )
    return value.item() if isinstance(value, np.generic) else value
