"""The statistics of a column in each group, with pandas's rules for gaps, dtypes and times."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import BOOL, FLOAT32, FLOAT64, INT64
from glovebox.errors import TableError, UnsupportedError
from glovebox.frame.options import require_choice
from glovebox.frame.ordering import sort_key
from glovebox.ops.categories import as_category, names_of, order_key
from glovebox.ops.elementwise import maximum, sqrt
from glovebox.ops.gaps import isna, may_have_gaps, with_gaps, with_misses_as_gaps
from glovebox.ops.meaning import Meaning, has_kind, meaning_of, with_meaning
from glovebox.ops.times import time_kind
from glovebox.rows.grouping import SIZE, Grouping, Term, bare
from glovebox.rows.quantiles import INTERPOLATIONS, Bracket

NAMES = (
    *("count", "size", "sum", "mean", "min", "max", "std", "var", "median", "quantile"),
    *("first", "last", "nunique"),
)
# These take any kind of column. The others take numbers, and some of them times.
_FOR_ANY = ("count", "size", "min", "max", "first", "last", "nunique")
# Functions that give pandas the same answer as a name does.
_FUNCTIONS: dict[Any, str] = {len: "size", np.sum: "sum", np.mean: "mean"}
_FUNCTIONS |= {np.min: "min", np.max: "max"}


@dataclass(frozen=True)
class Statistic:
    """One of NAMES, with pandas's arguments for it."""

    name: str
    q: float = 0.5
    interpolation: str = "linear"
    ddof: int = 1
    min_count: int = 0
    dropna: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.q, bool) or not isinstance(self.q, Real) or not 0 <= self.q <= 1:
            raise TableError(f"a quantile is a plain number from 0 to 1, not {self.q!r}")
        require_choice("interpolation", self.interpolation, *INTERPOLATIONS)
        require_choice("dropna", self.dropna, True, False)
        for name in "ddof", "min_count":
            if not isinstance(value := getattr(self, name), Integral):
                raise TableError(f"{name} must be a whole number, not {value!r}")

    @classmethod
    def named(cls, how: Any) -> "Statistic":
        """From what `agg` takes."""
        name = _FUNCTIONS.get(how, how) if callable(how) else how
        if not isinstance(name, str) or name not in NAMES:
            raise UnsupportedError(
                f"{getattr(how, '__name__', how)!r} is not a statistic that the enclave has, and "
                f"no function of yours can see a cell. Give a name, in quotes: {', '.join(NAMES)}"
            )
        return cls(name)

    @property
    def label(self) -> str:
        return f"{100 * self.q:.10g}%" if self.name == "quantile" else self.name

    def suits(self, column: Secret) -> bool:
        if column.ndim != 1 + has_kind(column, "id"):
            return self.name == "size"
        if _is_text(column) or self.name in _FOR_ANY:
            return self.name in _FOR_ANY
        kind = time_kind(column)
        return not kind or (self.name != "var" and (self.name != "sum" or kind == "duration"))


def is_number(column: Secret) -> bool:
    """Whether `numeric_only` keeps it."""
    return column.ndim == 1 and not _is_text(column) and not time_kind(column)


def is_several(given: Any) -> bool:
    """Whether an argument is a list or the like, and not one name, number or Secret."""
    is_one = isinstance(given, str | Secret) or getattr(given, "ndim", 1) == 0
    return isinstance(given, Iterable) and not is_one


def quantiles(q: Any, **options: Any) -> list[Statistic]:
    """For one number or several."""
    given = list(q) if is_several(q) else [q]
    if not given:
        raise TableError("name at least one quantile")
    return [Statistic("quantile", one, **options) for one in given]


def description(percentiles: Any = None) -> list[Statistic]:
    """The rows of pandas's `describe`."""
    if percentiles is not None and not is_several(percentiles):
        raise TableError(f"percentiles is a list, such as [0.1, 0.9], and not {percentiles!r}")
    shares = (0.25, 0.5, 0.75) if percentiles is None else percentiles
    between = [Statistic("quantile", q) for q in shares]
    named = [Statistic(name) for name in ("count", "mean", "std", "min", "max")]
    return [*named[:-1], *sorted(set(between), key=lambda one: one.q), named[-1]]


class Measured:
    """Statistics of named columns in the groups of a Grouping, of which `size` counts the rows.

    Unless `some_empty`, a group without rows is dropped, so whole numbers need no room for gaps.
    """

    def __init__(
        self,
        grouping: Grouping,
        columns: Mapping[str, Secret],
        wanted: Sequence[tuple[str, Statistic]],
        some_empty: bool,
        sized: bool = False,
    ) -> None:
        self._grouping, self._some_empty = grouping, some_empty
        self._columns = {name: with_misses_as_gaps(columns[name]) for name, _ in wanted}
        for name, statistic in wanted:
            _check(name, self._columns[name], statistic)
        terms = [SIZE] * sized + [term for pair in wanted for term in self._terms(*pair)]
        self._totals = grouping.reduce(self._columns, list(dict.fromkeys(terms)))
        self._ranked: dict[tuple[str, Statistic], list[Secret]] = {}
        for name in self._columns:
            own = [s for column, s in dict.fromkeys(wanted) if column == name]
            self._rank(name, [s for s in own if s.name in ("first", "last")], by_value=False)
            self._rank(name, [s for s in own if self._is_ranked(name, s)], by_value=True)
        self.values = [self._value(*pair) for pair in wanted]

    @property
    def size(self) -> Secret:
        """Only if `sized`."""
        return self._totals[SIZE]

    def _count(self, name: str) -> Term:
        return Term("count", name) if may_have_gaps(self._columns[name]) else SIZE

    def _sum_for_mean(self, name: str) -> Term:
        return Term("float sum" if self._columns[name].dtype == INT64 else "sum", name)

    def _is_ranked(self, name: str, statistic: Statistic) -> bool:
        is_extreme = statistic.name in ("min", "max") and _is_text(self._columns[name])
        return is_extreme or statistic.name in ("median", "quantile")

    def _terms(self, name: str, statistic: Statistic) -> list[Term]:
        match statistic.name:
            case "size":
                return [SIZE]
            case "sum":
                return [Term("sum", name), *[self._count(name)] * (statistic.min_count > 0)]
            case "mean":
                return [self._count(name), self._sum_for_mean(name)]
            case "std" | "var":
                return [self._count(name), Term("squares", name)]
            case "min" | "max" as kind if not self._is_ranked(name, statistic):
                return [self._count(name), Term(kind, name)]
        return [self._count(name)]

    def _rank(self, name: str, statistics: list[Statistic], by_value: bool) -> None:
        """One sort finds all that these need."""
        if statistics:
            column, ranks = self._columns[name], functools.partial(_ranks, statistics)
            found = iter(self._grouping.pick(column, sort_key(column) if by_value else None, ranks))
            for statistic in statistics:
                ends = 2 if statistic.name in ("median", "quantile") else 1
                self._ranked[name, statistic] = [next(found) for _ in range(ends)]

    def _value(self, name: str, statistic: Statistic) -> Secret:
        column, totals, kind = self._columns[name], self._totals, statistic.name
        if kind == "size":
            return self.size
        if kind == "nunique":
            key = order_key(column) if has_kind(column, "category") else column
            return self._grouping.distinct(key, ~isna(column) | (not statistic.dropna))
        if kind == "sum":
            found = _like(totals[Term("sum", name)], column, time_kind(column))
            needs = statistic.min_count
            return with_gaps(found, totals[self._count(name)] >= needs) if needs > 0 else found
        count, between = totals[self._count(name)], time_kind(column)
        between = "datetime" if between == "date" else between
        if kind == "count":
            return count
        if kind == "mean":
            return _like(totals[self._sum_for_mean(name)] / count, column, between)
        if kind in ("std", "var"):
            variance = totals[Term("squares", name)] / (count - statistic.ddof)
            found = with_gaps(variance, count > max(statistic.ddof, 0))
            return _like(sqrt(found) if kind == "std" else found, column, between and "duration")
        ends = self._ranked.get((name, statistic)) or [totals[Term(kind, name)]]  # type: ignore[arg-type]
        if len(ends) == 2 and statistic.interpolation in ("linear", "midpoint"):
            found = _like(_bracket(statistic, count).between(*ends), column, between)
            return with_gaps(found, count > 0)
        found = _as_cells(ends[0], column)
        needs = max(statistic.min_count, 1)
        certain = not (self._some_empty or may_have_gaps(column) or needs > 1)
        return found if certain else with_gaps(found, count >= needs)


def _is_text(column: Secret) -> bool:
    return has_kind(column, "id") or has_kind(column, "category")


def _check(name: str, column: Secret, statistic: Statistic) -> None:
    if statistic.suits(column):
        return
    if has_kind(column, "text"):
        holds = "text"
    elif column.ndim != 1 + has_kind(column, "id"):
        holds = "an array in each row"
    else:
        holds = "times" if time_kind(column) else "ids" if column.ndim > 1 else "categories"
    raise TableError(
        f"{name!r} holds {holds}, so it has no {statistic.name}. Choose the columns first, or pass "
        "numeric_only=True"
    )


def _bracket(statistic: Statistic, count: Secret) -> Bracket:
    place = statistic.q * maximum(count - 1, 0).astype(FLOAT64)
    return Bracket.around(place, statistic.interpolation)


def _ranks(statistics: Sequence[Statistic], count: Secret) -> list[Secret]:
    ranks: list[Secret] = []
    for statistic in statistics:
        if statistic.name in ("median", "quantile"):
            bracket = _bracket(statistic, count)
            ranks += [bracket.low, bracket.high]
        else:
            ranks.append(count * 0 if statistic.name in ("first", "min") else count - 1)
    return ranks


def _like(values: Secret, column: Secret, kind: str | None) -> Secret:
    """A computed result, as precise as the column, and as times of that `kind` if there is one."""
    values = values.astype(FLOAT32) if column.dtype == FLOAT32 else values
    return with_meaning(bare(values), Meaning(kind) if kind else None)


def _as_cells(values: Secret, column: Secret) -> Secret:
    """Values that were taken from the column, with its dtype and its meaning."""
    if has_kind(column, "category"):
        return as_category(values, names_of(column))
    if column.dtype == BOOL:
        return values.astype(BOOL)
    meaning = meaning_of(column)
    return with_meaning(bare(values), meaning and Meaning(meaning.kind))
