"""The statistics that a column has from pandas's Series. They skip gaps and dropped rows."""

from dataclasses import replace
from typing import Any

from glovebox.core.column_methods import column_method
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import require
from glovebox.frame import summaries
from glovebox.frame.correlation import correlation
from glovebox.frame.group_keys import name_of
from glovebox.frame.measures import Statistic, is_several, quantiles
from glovebox.frame.options import private_options, refuse_options
from glovebox.frame.relation import Relation
from glovebox.frame.table import Table, table_of
from glovebox.ops.masks import common_mask, unmasked
from glovebox.ops.meaning import has_kind
from glovebox.ops.shape import concatenate
from glovebox.ops.tokens import refuse_text


@column_method
def value_counts(column: Secret, *args: Any, **options: Any) -> Table | Any:
    return table_of(_rows("value_counts", column)).value_counts(None, *args, **options)


@column_method
def describe(column: Secret, percentiles: Any = None, **options: Any) -> Table | Any:
    return table_of(_rows("describe", column)).describe(percentiles, **options)


@column_method
def quantile(
    column: Secret, q: Any = 0.5, interpolation: str = "linear", **options: Any
) -> Secret | Any:
    if private := private_options(options):
        table = table_of(_rows("quantile", column))
        return table.quantile(table.columns, q, interpolation=interpolation, **private, **options)
    found = _measured(column, quantiles(q, interpolation=interpolation), options)
    return found if is_several(q) else found[0]


@column_method
def median(column: Secret, **options: Any) -> Secret | Any:
    if private := private_options(options):
        return as_table_method("median", column, **private, **options)
    return _measured(column, [Statistic("median")], options)[0]


@column_method
def as_table_method(name: str, column: Secret, *args: Any, **options: Any) -> Any:
    """That statistic of a table of this one column, which is what takes `privacy=`."""
    table = table_of(_rows(name, column))
    if name == "count":
        return table.agg("count", *args, **options)
    return getattr(table, name)(*args, **options)


@column_method
def nunique(column: Secret, dropna: bool = True, **options: Any) -> Secret:
    return _measured(column, [Statistic("nunique", dropna=dropna)], options)[0]


@column_method
def corr(
    column: Secret, other: Secret, method: str = "pearson", min_periods: int | None = None
) -> Secret:
    same = isinstance(other, Secret) and other.shape == column.shape
    require(same, f"corr takes another column of the same table, with shape {column.shape}")
    columns = {"the column": unmasked(column), "the other column": unmasked(other)}
    rows = replace(_rows("corr", column), columns=columns, mask=common_mask([column, other]))
    return correlation(rows, method, min_periods, False).columns["the column"][1]


def _measured(column: Secret, statistics: list[Statistic], options: dict[str, Any]) -> Secret:
    refuse_options(statistics[0].name, options)
    rows = _rows(statistics[0].name, column)
    (name,) = rows.columns
    return concatenate(summaries.measured(rows, [(name, one) for one in statistics]))


def _rows(method: str, column: Secret) -> Relation:
    refuse_text(name_of(column) or "value", column, f"given to {method}")
    require(
        column.ndim == 1 + has_kind(column, "id") and len(column),
        f"{method} takes one column with some rows, not shape {column.shape}. For several, call it "
        'on a table: table.loc[:, ["a", "b"]]',
    )
    runtime = node_of(column).runtime
    require(runtime is not None, f"{method} needs a value in an enclave; use box.encrypt")
    return Relation(runtime, {name_of(column) or "value": unmasked(column)}, common_mask([column]))
