"""The methods that a column has from pandas's Series, such as `isin` and `fillna`."""

from collections.abc import Iterable
from functools import reduce
from numbers import Integral
from operator import or_
from typing import Any

import numpy as np

from glovebox.core.column_methods import column_method
from glovebox.core.secret import Secret, as_secret, constant, is_lazy, node_of
from glovebox.core.types import BOOL, INT64, require
from glovebox.frame.filling import filled, in_units, refuse_own_statistic, replaced
from glovebox.frame.merge import has_match
from glovebox.frame.options import refuse_options, require_choice
from glovebox.frame.relation import Relation
from glovebox.ops import categories, gaps
from glovebox.ops.elementwise import logical_and, rint
from glovebox.ops.masks import common_mask, mask_of, masked, unmasked
from glovebox.ops.meaning import has_kind, takes_last_axis
from glovebox.ops.shape import broadcast_to
from glovebox.ops.times import time_kind

# The plain values that `isin` compares a column with at a time, which bounds its memory.
_BATCH = 16


@column_method
def isna(column: Secret) -> Secret:
    return masked(gaps.isna(unmasked(column)), mask_of(column))


@column_method
def notna(column: Secret) -> Secret:
    return ~isna(column)


@column_method
def dropna(column: Secret) -> Secret:
    present = notna(column)
    require(present.ndim == 1, f"dropna takes one column, not {column.shape}; use table.dropna")
    return masked(column, present) if gaps.may_have_gaps(column) else column


@column_method
def count(column: Secret) -> Secret:
    return notna(column).sum(0)


@column_method
def between(column: Secret, left: Any, right: Any, inclusive: str = "both") -> Secret:
    require_choice("inclusive", inclusive, "both", "neither", "left", "right")
    above = column >= left if inclusive in ("both", "left") else column > left
    below = column <= right if inclusive in ("both", "right") else column < right
    return logical_and(above, below)


@column_method
def isin(column: Secret, values: Any) -> Secret:
    require(not has_kind(column, "text"), "isin cannot take a column of text, which holds tokens")
    require(
        isinstance(values, Iterable) and not isinstance(values, str | bytes),
        f"isin takes a list or a column, not {values!r}; put one value in a list",
    )
    if isinstance(values, Secret):
        return _is_in_column(column, values)
    values = list(values.flat if isinstance(values, np.ndarray) else values)
    require(not is_lazy(values), "isin takes plain values, or one Secret; join these with gb.stack")
    return masked(_is_among(unmasked(column), values), mask_of(column))


def _is_in_column(column: Secret, values: Secret) -> Secret:
    runtime = node_of(column).runtime or node_of(values).runtime
    require(runtime is not None and len(values) > 0, "isin needs a column of a sealed table")
    runtime.require_own([column, values])
    left = Relation(runtime, {"column": unmasked(column)})
    right = Relation(runtime, {"values": unmasked(values)}, mask_of(values))
    return has_match(left, right, "column", "values") | (isna(column) & (isna(values).sum() > 0))


def _is_among(column: Secret, values: list[Any]) -> Secret:
    if has_kind(column, "category"):
        return categories.is_among(column, values)
    missing, present = gaps.isna(column), [v for v in values if not gaps.is_plain_gap(v)]
    found = [missing if len(present) < len(values) else broadcast_to(False, missing.shape)]
    if has_kind(column, "id"):
        cells, wanted = column[..., None, :], np.array(present, object)
    else:
        cells, wanted = gaps.with_misses_as_gaps(column)[..., None], _numbers(column, present)
    for start in range(0, len(wanted), _BATCH):
        found.append((cells == wanted[start : start + _BATCH]).sum(-1) > 0)
    return reduce(or_, found)


def _numbers(column: Secret, values: list[Any]) -> np.ndarray:
    numbers = [in_units(column, value, "isin") for value in values]
    if column.dtype.kind == "f":
        return np.unique(np.array(numbers, float))
    # As whole numbers, since a float cannot tell large ones apart.
    whole = [int(x) for x in numbers if -(2**63) <= x < 2**63 and x == int(x)]
    return np.unique(np.array(whole, INT64))


@column_method
def fillna(column: Secret, value: Any, **options: Any) -> Secret:
    refuse_options("fillna", options)
    refuse_own_statistic(column, value)
    if isinstance(value, Secret):
        return masked(filled(unmasked(column), unmasked(value)), common_mask([column, value]))
    return masked(filled(unmasked(column), value), mask_of(column))


@column_method
def where(column: Any, cond: Any, other: Any = None, **options: Any) -> Secret:
    """`gb.where` comes here with text, which may then stand for the column too."""
    refuse_options("where", options)
    keep = _condition(column, cond)
    if not isinstance(column, Secret):
        if isinstance(other, Secret):
            return where(other, ~keep, column)
        require(
            all(
                isinstance(side, str) or (np.ndim(side) == 0 and gaps.is_plain_gap(side))
                for side in (column, other)
            ),
            "text goes with text, categories, ids or times, and not with numbers",
        )
        if not isinstance(column, str):
            return where(other, ~keep, column)
        column = categories.from_names(constant(0), [column])
    other = other(column) if callable(other) else other
    rows = common_mask([x for x in (column, keep, other) if isinstance(x, Secret)])
    column, keep = gaps.with_misses_as_gaps(unmasked(column)), unmasked(keep)
    if isinstance(other, Secret):
        other = gaps.with_misses_as_gaps(unmasked(other))
    else:
        require(np.ndim(other) == 0, "where takes one plain value, or a Secret")
        if gaps.is_plain_gap(other):
            return masked(gaps.with_gaps(column, keep), rows)
    return masked(replaced(column, ~keep, other, "where"), rows)


@column_method
def mask(column: Secret, cond: Any, other: Any = None, **options: Any) -> Secret:
    return where(column, ~_condition(column, cond), other, **options)


def _condition(column: Any, cond: Any) -> Secret:
    condition = as_secret(cond(column) if callable(cond) else cond)
    require(condition.dtype == BOOL, f"a condition is boolean, not {condition.dtype}")
    if isinstance(column, Secret):
        cells = column.shape[: column.ndim - takes_last_axis(column)]
        require(
            not cells or condition.shape == cells,
            f"the condition has shape {condition.shape}, and the column has {cells}",
        )
    return condition


@column_method
def round(column: Secret, decimals: int = 0) -> Secret:
    require(
        not has_kind(column, "id") and not has_kind(column, "category") and not time_kind(column),
        "round takes a column of numbers",
    )
    require(isinstance(decimals, Integral) and abs(decimals) < 23, "decimals is from -22 to 22")
    if decimals >= 0 and column.dtype.kind != "f":
        return column
    scale = 10.0 ** abs(decimals)
    rounded = rint(column * scale) / scale if decimals >= 0 else rint(column / scale) * scale
    return rounded.astype(column.dtype)
