"""The methods of a Table and of a column that give statistics."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from glovebox.core.registry import opaque, stats_module
from glovebox.core.secret import Secret, constant
from glovebox.errors import TableError, UnsupportedError
from glovebox.frame import correlation, summaries
from glovebox.frame.columns import as_column
from glovebox.frame.group_keys import Keys, name_of
from glovebox.frame.groups import GroupBy
from glovebox.frame.measures import Statistic, is_several, quantiles
from glovebox.frame.options import private_options, refuse_options, require_choice
from glovebox.frame.relation import Relation
from glovebox.sealed.header import Column

if TYPE_CHECKING:
    from glovebox.frame.table import Table


@opaque
class SummaryMethods(ABC):
    """Each skips gaps and dropped rows, is computed when it is called, and gives a Table.

    Where pandas gives a Series with an entry for each column, that Table has one row. With
    `privacy=`, the result is a DataFrame of noisy figures and their 95% intervals. Such a call also
    takes `ranges=`, `categories=` and `dry_run=`: see docs/statistics.md.
    """

    _relation: Relation
    _order: Hashable
    _schema: dict[str, Column]

    @abstractmethod
    def _of_new_rows(self, relation: Relation) -> "Table": ...

    def groupby(
        self,
        by: str | Secret | Iterable[str | Secret],
        *,
        as_index: bool = True,
        sort: bool = True,
        dropna: bool = True,
        observed: bool | None = None,
        group_keys: bool = True,
        **options: Any,
    ) -> GroupBy:
        """Group the rows by columns, or by Secrets with a value for each row.

        With categories and booleans, every possible key is a group, unless `observed`. With other
        keys, a result is as long as the table, and its mask keeps one row for each group.
        """
        refuse_options("groupby", options)
        for name, value in {"as_index": as_index, "sort": sort, "dropna": dropna}.items():
            require_choice(name, value, True, False)
        require_choice("observed", observed, True, False, None)
        keys = Keys(self._keys(by), dropna, sort, observed)
        return GroupBy(self._relation, keys, as_index, self._of_new_rows, self._private)

    def count(self, **options: Any) -> "Secret | Any":
        """How many rows are kept, as an int64 scalar."""
        rows, private = self._relation, private_options(options)
        refuse_options("count", options)
        if private:
            size = "count", next(iter(rows.columns)), Statistic("size")
            return self._private(private).one_row([size], "count")
        return constant(rows.rows) if rows.mask is None else rows.mask.sum()

    def value_counts(
        self,
        subset: str | Iterable[str] | None = None,
        normalize: bool = False,
        sort: bool = True,
        ascending: bool = False,
        dropna: bool = True,
        **options: Any,
    ) -> "Table | Any":
        """How many rows have each value of these columns, with the commonest first."""
        rows, private = self._relation, private_options(options)
        refuse_options("value_counts", options)
        keys = Keys(self._keys(rows.values if subset is None else subset), dropna)
        if private:
            return self._private(private, keys).value_counts(normalize, sort, ascending)
        return self._of_new_rows(summaries.value_counts(rows, keys, normalize, sort, ascending))

    def histogram(
        self, column: str | Iterable[str], bins: Any = 10, *, privacy: Any = None, **options: Any
    ) -> Any:
        """A DataFrame of noisy counts: in so many equal `bins`, between edges, or by category.

        Several columns are each counted on their own, and `bins` may then be a dict by column.
        """
        if privacy is None:
            raise UnsupportedError(
                "histogram needs privacy=gb.Privacy(epsilon, delta). For exact counts, use "
                "gb.cut(table[column], bins).value_counts(sort=False)"
            )
        options["privacy"] = privacy
        private, names = private_options(options), self._relation.several(column)
        refuse_options("histogram", options)
        return self._private(private).histogram(names, bins, isinstance(column, str))

    def describe(
        self, percentiles: Any = None, include: Any = None, **options: Any
    ) -> "Table | Any":
        """Count, mean, std, min, quartiles and max of each column of numbers or times.

        A table without any gives the count, the distinct values and the commonest one's count.
        With `privacy=`, there is no min or max.
        """
        private = private_options(options)
        refuse_options("describe", options)
        if private:
            return self._private(private).describe(percentiles, include)
        return self._of_new_rows(summaries.describe(self._relation, percentiles, include))

    def agg(self, func: Any = None, **options: Any) -> "Table | Any":
        """A row for each named statistic, or one row for a dict of a statistic by column.

        With `privacy=`, a dict may also ask for "value_counts", and each figure then has a row.
        """
        rows, private = self._relation, private_options(options)
        refuse_options("agg", options)
        if not isinstance(func, Mapping):
            given = func if isinstance(func, list | tuple) and func else [func]
            return self._summary(list(map(Statistic.named, given)), **private)
        if any(isinstance(how, list | tuple) for how in func.values()):
            raise UnsupportedError(
                "a dict gives each column one statistic. For several, choose the columns and give "
                'a list: table.loc[:, ["age", "pay"]].agg(["min", "max"])'
            )
        if private and "value_counts" in func.values():
            asked = {name: func[name] for name in rows.several(func)}
            return self._private(private).with_counts(
                {n: None if f == "value_counts" else Statistic.named(f) for n, f in asked.items()}
            )
        wanted = [(name, Statistic.named(func[name])) for name in rows.several(func)]
        if private:
            return self._private(private).one_row([(name, name, how) for name, how in wanted], 0)
        columns = dict(zip(func, summaries.measured(rows, wanted), strict=True))
        return self._of_new_rows(Relation(rows.runtime, columns))

    aggregate = agg

    def sum(
        self, axis: Any = 0, *, numeric_only: bool = False, min_count: int = 0, **options: Any
    ) -> "Table | Any":
        """Whole numbers add up exactly, as int64."""
        return self._summary(
            [Statistic("sum", min_count=min_count)], numeric_only, axis=axis, **options
        )

    def mean(self, axis: Any = 0, *, numeric_only: bool = False, **options: Any) -> "Table | Any":
        return self._summary([Statistic("mean")], numeric_only, axis=axis, **options)

    def min(self, axis: Any = 0, *, numeric_only: bool = False, **options: Any) -> "Table | Any":
        return self._summary([Statistic("min")], numeric_only, axis=axis, **options)

    def max(self, axis: Any = 0, *, numeric_only: bool = False, **options: Any) -> "Table | Any":
        return self._summary([Statistic("max")], numeric_only, axis=axis, **options)

    def std(
        self, axis: Any = 0, *, ddof: int = 1, numeric_only: bool = False, **options: Any
    ) -> "Table | Any":
        return self._summary([Statistic("std", ddof=ddof)], numeric_only, axis=axis, **options)

    def var(
        self, axis: Any = 0, *, ddof: int = 1, numeric_only: bool = False, **options: Any
    ) -> "Table | Any":
        return self._summary([Statistic("var", ddof=ddof)], numeric_only, axis=axis, **options)

    def median(self, axis: Any = 0, *, numeric_only: bool = False, **options: Any) -> "Table | Any":
        return self._summary([Statistic("median")], numeric_only, axis=axis, **options)

    def nunique(self, axis: Any = 0, *, dropna: bool = True, **options: Any) -> "Table | Any":
        return self._summary([Statistic("nunique", dropna=dropna)], axis=axis, **options)

    def quantile(
        self,
        columns: Any = None,
        q: Any = None,
        *,
        numeric_only: bool = False,
        interpolation: str = "linear",
        **options: Any,
    ) -> "Table | Any":
        """Quantiles, a row for each: `quantile([0.1, 0.9])`, or `quantile("age", 0.5)`."""
        private = private_options(options)
        refuse_options("quantile", options)
        rows, first = (
            self._relation,
            columns[:1] if isinstance(columns, list | tuple) else [columns],
        )
        if q is None and not any(isinstance(item, str) for item in first):
            columns, q = None, columns
        names = summaries.value_columns(rows, numeric_only) if columns is None else columns
        wanted = quantiles(0.5 if q is None else q, interpolation=interpolation)
        return self._each(rows.several(names), wanted, private)

    def corr(
        self,
        method: str = "pearson",
        min_periods: int = 1,
        numeric_only: bool = False,
        **options: Any,
    ) -> "Table":
        """Pearson's correlation of each pair of columns, over the rows in which both are finite."""
        refuse_options("corr", options)
        found = correlation.correlation(self._relation, method, min_periods, numeric_only)
        return self._of_new_rows(found)

    def cov(
        self,
        min_periods: int | None = None,
        ddof: int = 1,
        numeric_only: bool = False,
        **options: Any,
    ) -> "Table":
        """The covariance of each pair of columns, over the rows in which both are finite."""
        refuse_options("cov", options)
        found = correlation.covariance(self._relation, min_periods, ddof, numeric_only)
        return self._of_new_rows(found)

    def synthesize(self, *, privacy: Any, label: str | None = None, **options: Any) -> Any:
        """A DataFrame of made-up rows that resemble the kept ones. See docs/synthetic.md."""
        return stats_module("synthesis").synthesize(self, privacy=privacy, label=label, **options)

    def _summary(
        self,
        statistics: list[Statistic],
        numeric_only: bool = False,
        **options: Any,
    ) -> "Table | Any":
        private = private_options(options)
        refuse_options(statistics[0].name, options)
        return self._each(
            summaries.value_columns(self._relation, numeric_only), statistics, private
        )

    def _each(
        self, names: list[str], statistics: list[Statistic], private: dict[str, Any]
    ) -> "Table | Any":
        if private:
            return self._private(private).summary(names, statistics)
        return self._of_new_rows(summaries.summary(self._relation, names, statistics))

    def _private(self, options: dict[str, Any], keys: Keys | None = None) -> Any:
        calls = stats_module("calls")
        return calls.PrivateStatistics(self._relation, self._schema, keys, **options)

    def _keys(self, by: Any) -> dict[str, Secret]:
        """A Secret that has no name of its own is "key", "key_2" and so on."""
        rows, keys = self._relation, dict[str, Secret]()
        for key in by if is_several(by) and not isinstance(by, Mapping) else [by]:
            if isinstance(key, Secret):
                name = name_of(key) or (f"key_{len(keys) + 1}" if keys else "key")
                column = as_column(rows, self._order, name, key)
            elif isinstance(key, str):
                name, column = key, rows.columns[rows.known(key)]
            else:
                raise TableError(
                    f"group by the names of columns, or by Secrets, not by a {type(key).__name__}. "
                    "Assign the key as a column first"
                )
            if name in keys:
                raise TableError(f"{name!r} is given twice as a key")
            keys[name] = column
        if not keys:
            raise TableError("name at least one column to group by")
        return keys
