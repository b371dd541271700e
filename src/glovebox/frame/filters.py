"""Filters. They narrow a table's mask, and move no row."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce
from numbers import Integral
from operator import add, or_
from typing import Any

import numpy as np

from glovebox.core.graph import Node, ancestors
from glovebox.core.secret import Secret, constant, node_of
from glovebox.core.types import BOOL, INT32
from glovebox.errors import TableError
from glovebox.frame.alignment import is_within, require_rows
from glovebox.frame.options import require_choice
from glovebox.frame.relation import Relation
from glovebox.ops.encodings import warn
from glovebox.ops.gaps import isna, may_have_gaps
from glovebox.ops.mask_rules import is_same_expression
from glovebox.ops.masks import mask_of, masked, unmasked


def narrowed(relation: Relation, keep: Secret) -> Relation:
    """`keep` is bool [rows], and carries no mask."""
    return replace(relation, mask=keep if relation.mask is None else relation.mask & keep)


def is_condition(key: Any) -> bool:
    """Whether `table[key]` is meant to choose rows, and not columns."""
    if isinstance(key, list):
        return bool(key) and all(isinstance(item, bool | np.bool_) for item in key)
    return isinstance(key, Secret) or getattr(getattr(key, "dtype", None), "kind", "") == "b"


def filtered(relation: Relation, order: Hashable, condition: Any) -> Relation:
    if not isinstance(condition, Secret):
        if hasattr(condition, "fillna"):  # To pandas, a gap among booleans drops the row.
            condition = np.asarray(condition.fillna(False), BOOL)
        condition = constant(condition)
    if condition.dtype != BOOL or condition.ndim != 1:
        raise TableError(
            f"a condition is one boolean for each row, not {condition.dtype} {condition.shape}. "
            'Compare a column, as in table[table["paid"] == 1]. For rows by position, index a '
            'column: table["age"][rows]'
        )
    require_rows(condition, relation.rows, order, "the condition")
    if not is_within(relation.mask, mask_of(condition)):
        raise TableError(
            "the condition comes from a table that was filtered further, or otherwise, so it "
            "lacks some of this table's rows. Compute it from this table's own columns"
        )
    _warn_of_statistics(relation, condition)
    return narrowed(relation, unmasked(condition))


def _warn_of_statistics(relation: Relation, condition: Secret) -> None:
    """With one gap in x, `x > x.mean()` keeps no row, and nobody would see that."""
    used = set(_nodes(condition))
    if not (scalars := [node for node in used if node.inputs and not node.type.shape]):
        return
    for name, column in relation.columns.items():
        if column.dtype.kind != "f" or node_of(column) not in used:
            continue
        gaps = node_of(isna(column))
        if any(is_same_expression(gaps, node) for node in _nodes(relation.mask)):
            continue
        for method in ("mean", "std", "min", "max", "sum"):
            statistic = node_of(getattr(masked(column, relation.mask), method)())
            if any(is_same_expression(statistic, node) for node in scalars):
                warn(
                    f"The {method}() of {name!r} is NaN if the column has a gap, and this filter "
                    f"then keeps all rows or none. Write table[{name!r}].dropna().{method}()."
                )
                return


def _nodes(value: Secret | None) -> list[Node]:
    return ancestors([] if value is None else [node_of(value)], lambda node: node.inputs)


def without_gaps(relation: Relation, names: Sequence[str], how: Any, thresh: Any) -> Relation:
    """See `Table.dropna`."""
    require_choice("how", how, "any", "all")
    if thresh is not None and (how != "any" or not isinstance(thresh, Integral)):
        raise TableError("thresh is a whole number of cells, and is given in place of how")
    needed = int(thresh) if thresh is not None else len(names) if how == "any" else 1
    allowed, columns = len(names) - needed, [relation.columns[name] for name in names]
    gaps = [_has_gap(column) for column in columns if may_have_gaps(column)]
    if allowed >= len(gaps):
        return relation
    if allowed < 0:
        raise TableError(f"thresh={thresh} would drop every row, as {len(names)} cells count")
    if allowed == 0:
        return narrowed(relation, ~reduce(or_, gaps))
    return narrowed(relation, reduce(add, [gap.astype(INT32) for gap in gaps]) <= allowed)


def _has_gap(column: Secret) -> Secret:
    gaps = isna(column)
    return gaps if gaps.ndim == 1 else gaps.reshape(len(gaps), -1).sum(1) > 0
