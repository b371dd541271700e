"""`groupby`: pandas's ways to ask for statistics by group. Each gives a Table or a DataFrame."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

from glovebox.core.column_methods import by_each_name
from glovebox.core.registry import opaque
from glovebox.core.secret import NotPlainError
from glovebox.errors import TableError, UnsupportedError
from glovebox.frame.group_keys import Keys
from glovebox.frame.measures import Statistic, description, is_number, is_several, quantiles
from glovebox.frame.options import private_options, refuse_options
from glovebox.frame.relation import Relation

if TYPE_CHECKING:
    from glovebox.frame.table import Table

# Each column of a result: its name, and the column and the statistic that it is made of.
Outputs = list[tuple[str, str, Statistic]]

_REMEDIES = by_each_name(
    {
        "transform filter": "Aggregate, and merge the result back on the keys",
        "apply pipe": "Assign what you need of each row, and give agg the names of statistics",
        "head tail nth idxmin idxmax": "Use sort_values and drop_duplicates",
        "get_group groups indices": 'Filter the table, as in table[table["job"] == "nurse"]',
        "ngroups": "Use size().count()",
        "value_counts": "Group by that column too, and use size",
        "any all": "Use max or min of a column of booleans",
    }
)


@opaque
@dataclass(frozen=True, eq=False, repr=False)
class GroupBy:
    """Made by `Table.groupby`. Index it to choose columns, and call a statistic or `agg`.

    A statistic skips gaps, and is computed when it is called. With `privacy=`, it gives a DataFrame
    of noisy figures and their 95% intervals: see docs/statistics.md.
    """

    _rows: Relation
    _keys: Keys
    _as_index: bool
    _wrap: Callable[[Relation], "Table"]
    # Starts a private call, from its options and its keys.
    _private: Callable[[dict[str, Any], Keys], Any]
    # One column, which makes this pandas's SeriesGroupBy; or several; or None for all.
    _chosen: str | list[str] | None = None

    def __getitem__(self, names: str | Iterable[str]) -> "GroupBy":
        found = self._rows.several(names)
        return replace(self, _chosen=names if isinstance(names, str) else found)

    def __repr__(self) -> str:
        return f"GroupBy({', '.join(map(repr, self._keys.columns))})"

    def __iter__(self) -> NoReturn:
        raise NotPlainError(
            "which rows are in a group is secret, so groups cannot be listed. Call a statistic, "
            'such as mean(), or filter the table: table[table["job"] == "nurse"]'
        )

    if not TYPE_CHECKING:  # Or a type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> "GroupBy":
            if not name.startswith("_") and name in self._rows.columns:
                return self[name]
            remedy = _REMEDIES.get(name, "docs/groups.md lists what it has")
            raise AttributeError(f"a GroupBy has no {name!r}. {remedy}")

    def agg(self, func: Any = None, **named: Any) -> "Table | Any":
        """Statistics by name: one, a list, a dict by column, or `new=(column, statistic)`.

        Where a column has a list of several, the results are named as in "pay_mean".
        """
        private = private_options(named)
        if (func is None) == (not named):
            raise TableError(
                'agg takes statistics or named ones, as in agg("mean") or agg(n=("pay", "count"))'
            )
        if named:
            outputs = [(new, *self._pair(new, how)) for new, how in named.items()]
        elif isinstance(func, list | tuple):
            outputs = self._listed(dict.fromkeys(self._columns(), func))
        elif not isinstance(func, Mapping):
            return self._each(Statistic.named(func), options=private)
        elif isinstance(self._chosen, str):
            raise TableError('for one column, name the results by keywords: agg(low="min")')
        elif any(isinstance(how, list | tuple) for how in func.values()):
            outputs = self._listed(func)
        else:
            outputs = [(c, self._known(c), Statistic.named(how)) for c, how in func.items()]
        return self._table(outputs, private)

    aggregate = agg

    def size(self, **options: Any) -> "Table | Any":
        """The rows of each group, gaps included, in a column named "size"."""
        return self._each(Statistic("size"), options=options)

    def count(self, **options: Any) -> "Table | Any":
        """The values that are not missing."""
        return self._each(Statistic("count"), options=options)

    def sum(self, numeric_only: bool = False, min_count: int = 0, **options: Any) -> "Table | Any":
        """Whole numbers add up exactly, as int64."""
        return self._each(Statistic("sum", min_count=min_count), numeric_only, options)

    def mean(self, numeric_only: bool = False, **options: Any) -> "Table | Any":
        return self._each(Statistic("mean"), numeric_only, options)

    def min(self, numeric_only: bool = False, min_count: int = -1, **options: Any) -> "Table | Any":
        return self._each(Statistic("min", min_count=min_count), numeric_only, options)

    def max(self, numeric_only: bool = False, min_count: int = -1, **options: Any) -> "Table | Any":
        return self._each(Statistic("max", min_count=min_count), numeric_only, options)

    def first(
        self, numeric_only: bool = False, min_count: int = -1, **options: Any
    ) -> "Table | Any":
        """The first value that is not missing."""
        return self._each(Statistic("first", min_count=min_count), numeric_only, options)

    def last(
        self, numeric_only: bool = False, min_count: int = -1, **options: Any
    ) -> "Table | Any":
        """The last value that is not missing."""
        return self._each(Statistic("last", min_count=min_count), numeric_only, options)

    def std(self, ddof: int = 1, *, numeric_only: bool = False, **options: Any) -> "Table | Any":
        return self._each(Statistic("std", ddof=ddof), numeric_only, options)

    def var(self, ddof: int = 1, *, numeric_only: bool = False, **options: Any) -> "Table | Any":
        return self._each(Statistic("var", ddof=ddof), numeric_only, options)

    def median(self, numeric_only: bool = False, **options: Any) -> "Table | Any":
        return self._each(Statistic("median"), numeric_only, options)

    def nunique(self, dropna: bool = True, **options: Any) -> "Table | Any":
        return self._each(Statistic("nunique", dropna=dropna), options=options)

    def quantile(
        self,
        q: Any = 0.5,
        interpolation: str = "linear",
        numeric_only: bool = False,
        **options: Any,
    ) -> "Table | Any":
        """Exact quantiles. A list of them gives columns that are named as in "pay_25%"."""
        refuse_options("a group's quantile", options)
        wanted = quantiles(q, interpolation=interpolation)
        if not is_several(q):
            return self._each(wanted[0], numeric_only)
        return self._table(self._several(dict.fromkeys(self._columns(numeric_only), wanted)))

    def describe(self, percentiles: Any = None, **options: Any) -> "Table | Any":
        """Count, mean, std, min, quartiles and max of each column of numbers or times."""
        if private_options(options):
            raise UnsupportedError(
                'groups have no private describe. Use agg(["count", "mean", "std"], privacy=...)'
            )
        refuse_options("describe", options)
        names, mean = self._columns(), Statistic("mean")
        if self._chosen is None:
            columns = self._rows.columns
            names = [n for n in names if mean.suits(columns[n]) and columns[n].dtype != bool]
        return self._table(self._several(dict.fromkeys(names, description(percentiles))))

    def _columns(self, numeric_only: bool = False) -> list[str]:
        if isinstance(self._chosen, str):
            return [self._chosen]
        names = self._chosen or [n for n in self._rows.values if n not in self._keys.columns]
        return [n for n in names if not numeric_only or is_number(self._rows.columns[n])]

    def _known(self, name: Any) -> str:
        if self._chosen is not None and self._rows.known(name) not in self._columns():
            raise TableError(f"{name!r} is not among the columns that were chosen")
        return self._rows.known(name)

    def _pair(self, new: str, how: Any) -> tuple[str, Statistic]:
        """What `new=how` asks for. `how` may be pandas's NamedAgg."""
        if isinstance(self._chosen, str) and not isinstance(how, tuple):
            return self._chosen, Statistic.named(how)
        if hasattr(how, "aggfunc"):
            if getattr(how, "args", None) or getattr(how, "kwargs", None):
                raise UnsupportedError("a NamedAgg takes no arguments here. Call the statistic")
            how = how.column, how.aggfunc
        if not isinstance(how, tuple) or len(how) != 2:
            raise TableError(f'give a column and a statistic, as in {new}=("pay", "mean")')
        return self._known(how[0]), Statistic.named(how[1])

    def _listed(self, wanted: Mapping[Any, Any]) -> Outputs:
        lists = {c: how if isinstance(how, list | tuple) else [how] for c, how in wanted.items()}
        return self._several(
            {self._known(c): list(map(Statistic.named, own)) for c, own in lists.items()}
        )

    def _several(self, wanted: Mapping[str, Sequence[Statistic]]) -> Outputs:
        alone = isinstance(self._chosen, str)
        return [
            (statistic.label if alone else f"{name}_{statistic.label}", name, statistic)
            for name, statistics in wanted.items()
            for statistic in statistics
        ]

    def _each(
        self, statistic: Statistic, numeric_only: bool = False, options: Mapping[str, Any] = {}
    ) -> "Table | Any":
        private = private_options(options := dict(options))
        refuse_options(statistic.name, options)
        if statistic.name == "size":
            return self._table([("size", next(iter(self._rows.columns)), statistic)], private)
        # A key keeps its name, so a statistic of that column takes its own.
        names = {
            statistic.name if name in self._keys.columns else name: name
            for name in self._columns(numeric_only)
        }
        return self._table([(new, name, statistic) for new, name in names.items()], private)

    def _table(self, outputs: Outputs, private: dict[str, Any] | None = None) -> "Table | Any":
        if not outputs:
            raise TableError("that leaves no column to compute on. To count the rows, use size()")
        names = [*self._keys.columns, *(new for new, *_ in outputs)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise TableError(
                f"the result would have two columns named {twice[0]!r}. Name each result "
                'yourself, as in agg(n=("pay", "count"))'
            )
        if private:
            frame = self._private(private, self._keys).by_group(outputs)
            return frame if self._as_index else frame.reset_index()
        found = self._keys.summary(self._rows, {new: (c, how) for new, c, how in outputs})
        return self._wrap(found if self._as_index else replace(found, index=()))
