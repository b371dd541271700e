"""What every way of grouping rows can compute. `slots.py` and `runs.py` are the two ways."""

from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple, Protocol

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import BOOL, FLOAT64, INT32, INT64
from glovebox.ops.gaps import isna
from glovebox.ops.meaning import with_meaning
from glovebox.ops.select import where
from glovebox.ops.shape import stop_gradient


class Term(NamedTuple):
    """A reduction of a named column over each group, which skips its gaps.

    A "count" is int64, and a "sum" is int64 unless the column has floats. A "float sum" is always
    float64, as are the "squares" of the deviations from the group's mean. The "min" and "max" of a
    group without values may be anything. Those of booleans are int32.
    """

    kind: Literal["count", "sum", "float sum", "squares", "min", "max"]
    column: str


# Counts every row of a group.
SIZE = Term("count", "\0")
# Given how many values each group has, the ranks that are wanted of it, from 0.
Ranks = Callable[[Secret], list[Secret]]


class Grouping(Protocol):
    """Each result has a row for each group, and has no Meaning. Call `reduce` first."""

    def reduce(self, columns: Mapping[str, Secret], terms: Collection[Term]) -> dict[Term, Secret]:
        """All the `terms`, in one pass or one sort."""

    def pick(self, column: Secret, key: Secret | None, ranks: Ranks) -> list[Secret]:
        """Values at those ranks, among those that are no gaps, by `key` or else in row order."""

    def distinct(self, key: Secret, counted: Secret) -> Secret:
        """How many different keys the `counted` rows have. Equal keys are counted alike."""


def bare(column: Secret) -> Secret:
    """The numbers that stand for ids, categories or times."""
    return with_meaning(stop_gradient(column), None)


def operand_of(kind: str, column: Secret) -> Secret:
    """What each row adds to a term of that kind. A gap changes nothing. For "squares" it is NaN."""
    if kind == "count":
        return ~isna(column)
    values = bare(column)
    if kind == "squares":
        return values.astype(FLOAT64)
    if values.dtype.kind != "f":
        if kind in ("min", "max"):
            return values.astype(INT32) if values.dtype == BOOL else values
        return values.astype(INT64 if kind == "sum" else FLOAT64)
    if kind in ("min", "max"):
        return where(values == values, values, worst(kind, values))
    return where(values == values, values, 0).astype(FLOAT64)


def worst(kind: str, values: Secret) -> float:
    """What leaves the "min" or the "max" of such values as it is."""
    if values.dtype.kind == "f":
        return np.inf if kind == "min" else -np.inf
    limits = np.iinfo(values.dtype)
    return limits.max if kind == "min" else limits.min
