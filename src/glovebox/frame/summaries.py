"""Statistics of a whole Relation. Each is a row of the result, so columns keep their kinds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import BOOL, FLOAT64, INT32, Array
from glovebox.errors import TableError, UnsupportedError
from glovebox.frame.group_keys import Keys
from glovebox.frame.measures import Measured, Statistic, description, is_number
from glovebox.frame.relation import Relation
from glovebox.ops.categories import from_names
from glovebox.ops.meaning import Meaning, meaning_of, with_meaning
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, concatenate
from glovebox.ops.times import time_kind
from glovebox.rows.slots import Slots
from glovebox.rows.sorting import sort_rows

# The name of a column of row labels that has none in pandas.
UNNAMED = ""


def measured(rows: Relation, wanted: Sequence[tuple[str, Statistic]]) -> list[Secret]:
    """Each statistic of a column over all the kept rows, with one row."""
    zero = constant(0, INT32)
    ids = broadcast_to(zero, rows.rows) if rows.mask is None else where(rows.mask, zero, -1)
    return Measured(Slots(rows.runtime, ids, 1), rows.columns, wanted, rows.mask is not None).values


def labelled(
    rows: Relation, labels: Sequence[str] | Secret, columns: dict[str, Secret]
) -> Relation:
    if not isinstance(labels, Secret):
        labels = from_names(constant(np.arange(len(labels))), labels)
    if UNNAMED in columns:
        raise TableError("a summary's row labels take the empty name. Rename that column first")
    return Relation(rows.runtime, {UNNAMED: labels, **columns}, index=(UNNAMED,))


def value_columns(rows: Relation, numeric_only: bool = False) -> list[str]:
    names = [n for n in rows.values if not numeric_only or is_number(rows.columns[n])]
    if not names:
        raise TableError("the table has no column of numbers")
    return names


def summary(rows: Relation, names: Sequence[str], statistics: Sequence[Statistic]) -> Relation:
    """A row for each statistic."""
    found = iter(measured(rows, [(name, one) for name in names for one in statistics]))
    columns = {name: _column(name, [next(found) for _ in statistics]) for name in names}
    labels = row_labels(statistics)
    return labelled(rows, labels if isinstance(labels, list) else constant(labels), columns)


def row_labels(statistics: Sequence[Statistic]) -> list[str] | Array:
    """Quantiles are labelled by their numbers, as in pandas."""
    if all(one.name == "quantile" for one in statistics):
        return np.array([one.q for one in statistics], FLOAT64)
    if len(set(statistics)) < len(statistics):
        raise TableError("each statistic labels a row, so name it only once")
    return [one.label for one in statistics]


def described_columns(rows: Relation, include: Any) -> list[str]:
    """The columns of numbers or times that `describe` takes."""
    columns, mean = {name: rows.columns[name] for name in rows.values}, Statistic("mean")
    names = [name for name, x in columns.items() if mean.suits(x) and x.dtype != BOOL]
    if include in ("number", ["number"], np.number, [np.number]):
        names = [name for name in value_columns(rows, True) if name in names]
    elif include is not None:
        raise UnsupportedError(
            'describe takes only include="number". For categories, ids and booleans, call it on '
            "a table of those alone, as in table.loc[:, [...]].describe(), or use value_counts"
        )
    return names


def describe(rows: Relation, percentiles: Any, include: Any) -> Relation:
    """See `Table.describe`."""
    statistics, names = description(percentiles), described_columns(rows, include)
    columns = {n: rows.columns[n] for n in rows.values if Statistic("count").suits(rows.columns[n])}
    if not names:
        return _describe_labels(rows, list(columns))
    dated = {name for name in names if time_kind(columns[name]) not in (None, "duration")}
    if dated:  # As in pandas.
        statistics.append(statistics.pop(2))
    # A column has one kind, so one of times has gaps where its statistics are of another.
    gaps = {(name, "count") for name in names if time_kind(columns[name])}
    gaps |= {(name, "std") for name in dated}
    wanted = [(name, one) for name in names for one in statistics if (name, one.name) not in gaps]
    found = dict(zip(wanted, measured(rows, wanted), strict=True))
    described = {name: _column(name, [found.get((name, s)) for s in statistics]) for name in names}
    return labelled(rows, [one.label for one in statistics], described)


def value_counts(
    rows: Relation, keys: Keys, normalize: bool, sort: bool, ascending: bool
) -> Relation:
    """See `Table.value_counts`."""
    name = "proportion" if normalize else "count"
    if name in keys.columns:
        raise TableError(f"the result has a column named {name!r}. Rename the table's own first")
    counts = _sizes(rows, keys, name)
    if sort:
        key = counts.columns[name]
        counts = counts.with_secrets(sort_rows(rows.runtime, [key], counts.secrets, not ascending))
    if normalize:
        (total,) = measured(counts, [(name, Statistic("sum"))])
        counts = replace(counts, columns={**counts.columns, name: counts.columns[name] / total[0]})
    return counts


def _sizes(rows: Relation, keys: Keys, name: str) -> Relation:
    return keys.summary(rows, {name: (next(iter(rows.columns)), Statistic("size"))})


def _describe_labels(rows: Relation, names: Sequence[str]) -> Relation:
    """For categories, ids and booleans. pandas's "top" would not fit in a column of counts."""
    if not names:
        raise TableError(
            "every column has text or an array in each row. Assign numbers, and describe those"
        )
    columns = {}
    for name in names:
        counts = _sizes(rows, Keys({"key": rows.columns[name]}, observed=True), "size")
        wanted = [("size", Statistic(how)) for how in ("sum", "count", "max")]
        columns[name] = _column(name, measured(counts, wanted))
    return labelled(rows, ["count", "unique", "freq"], columns)


def _column(name: str, cells: Sequence[Secret | None]) -> Secret:
    """One-row results end to end. None is a gap."""
    known = [cell for cell in cells if cell is not None]
    kinds = {meaning.kind if (meaning := meaning_of(cell)) else "number" for cell in known}
    kinds -= {"date"} if "datetime" in kinds else set()
    if len(kinds) > 1:
        raise TableError(
            f"these statistics of {name!r} are of different kinds ({', '.join(sorted(kinds))}), "
            "and a column holds one. Ask for them separately"
        )
    joined = concatenate([constant([np.nan]) if cell is None else cell for cell in cells])
    return with_meaning(joined, Meaning(kinds.pop())) if len(known) < len(cells) else joined
