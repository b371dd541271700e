"""Pearson's correlation and the covariance, each pair over the rows in which both are finite."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT64
from glovebox.errors import TableError, UnsupportedError
from glovebox.frame.measures import is_number
from glovebox.frame.relation import Relation
from glovebox.frame.summaries import labelled, value_columns
from glovebox.ops.elementwise import clip, isfinite, maximum, sqrt
from glovebox.ops.select import where
from glovebox.ops.shape import stack
from glovebox.rows.aggregate import Aggregate, aggregate
from glovebox.rows.moments import GroupMoments, moments_of

# About the bytes that one row takes for each pair of columns.
_PAIR_BYTES = 40


class _Comoments(NamedTuple):
    """At [i, j]: the moments of column i where j has a value too, and their deviations' product."""

    own: GroupMoments
    products: Secret

    def merged(self, other: "_Comoments") -> "_Comoments":
        own, shift = self.own.merged(other.own), other.own.mean - self.own.mean
        weight = self.own.size * other.own.size / maximum(own.size, 1)
        return _Comoments(own, self.products + other.products + weight * shift * shift.T)


def correlation(rows: Relation, method: Any, min_periods: Any, numeric_only: bool) -> Relation:
    if method != "pearson":
        raise UnsupportedError(f'corr has only method="pearson", not {method!r}')
    names, (own, products) = _comoments(rows, numeric_only)
    spread = sqrt(own.squares) * sqrt(own.squares.T)
    valid = (own.size >= _whole("min_periods", min_periods)) & (spread > 0)
    ratio = where(np.eye(len(names), dtype=bool), 1.0, clip(products / spread, -1, 1))
    return _matrix(rows, names, where(valid, ratio, np.nan))


def covariance(rows: Relation, min_periods: Any, ddof: Any, numeric_only: bool) -> Relation:
    names, (own, products) = _comoments(rows, numeric_only)
    least = max(_whole("min_periods", min_periods), _whole("ddof", ddof) + 1, 1)
    return _matrix(rows, names, where(own.size >= least, products / (own.size - ddof), np.nan))


def _whole(name: str, value: Any) -> int:
    if value is not None and not isinstance(value, Integral):
        raise TableError(f"{name} must be a whole number, not {value!r}")
    return int(value or 0)


def _matrix(rows: Relation, names: list[str], values: Secret) -> Relation:
    return labelled(rows, names, dict(zip(names, values.T, strict=True)))


def _comoments(rows: Relation, numeric_only: bool) -> tuple[list[str], _Comoments]:
    names = value_columns(rows, numeric_only)
    if others := [name for name in names if not is_number(rows.columns[name])]:
        raise TableError(
            f"{others[0]!r} is not a column of numbers. Choose the columns first, or pass "
            "numeric_only=True"
        )
    columns = [rows.columns[name].astype(FLOAT64) for name in names]
    if rows.mask is not None:
        columns = [where(rows.mask, column, np.nan) for column in columns]
    pairs = Aggregate(columns, _partial, _Comoments.merged, lambda total: total)
    return names, aggregate(rows.runtime, [pairs], _PAIR_BYTES * len(names) ** 2)[0]


def _partial(*columns: Secret) -> _Comoments:
    """Each pair has means of its own. Sums about a column's mean would cancel if those differ."""
    values = stack(columns)[:, None]
    both = isfinite(values) & isfinite(values).swapaxes(0, 1)
    own = moments_of(values, both, lambda *xs: [x.sum(2) for x in xs], lambda x: x[..., None])
    centred = values - own.mean[..., None], values.swapaxes(0, 1) - own.mean.T[..., None]
    return _Comoments(own, where(both, centred[0] * centred[1], 0).sum(2))
