"""The values that a column may take: its public range or categories, never found from its cells."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from operator import add
from typing import Any

import numpy as np

from glovebox.core.graph import Stored, Streamed, ancestors
from glovebox.core.secret import Secret, constant, node_of
from glovebox.core.types import BOOL, FLOAT64, INT32, Array
from glovebox.errors import TableError
from glovebox.frame.features import given_range
from glovebox.frame.measures import is_several
from glovebox.frame.relation import Relation
from glovebox.ops.categories import as_name, codes_in, names_of
from glovebox.ops.elementwise import clip, floor, isnan
from glovebox.ops.gaps import with_misses_as_gaps
from glovebox.ops.origins import origins
from glovebox.ops.select import where
from glovebox.ops.times import is_time, seconds
from glovebox.owner.decoding import decode_times
from glovebox.primitives.index import gather
from glovebox.rows.row_rules import operands
from glovebox.sealed.header import Column
from glovebox.sealed.names import ranks_of

# The code of a gap, and of any value that is not listed.
NO_LEVEL = -1
MAX_LEVELS = 1 << 16
# Each row is compared with every listed number, and with every edge of a bin.
MAX_COMPARISONS = 1000
_DAY = 86400


@dataclass(frozen=True, eq=False)
class Range:
    """A column of numbers or times, as float64 `values` clipped to [low, high]. A gap is NaN.

    If `spacing` is not 0, every value is known to be a whole multiple of it.
    """

    values: Secret
    low: float
    high: float
    spacing: int
    has_gaps: bool
    temporal: str | None

    def bin_codes(self, edges: Array) -> Secret:
        """int32 [rows]: i where edges[i] <= value < edges[i + 1], or NO_LEVEL for a gap.

        The first and the last bin also take all that lies beyond them.
        """
        passed = [(self.values >= float(edge)).astype(INT32) for edge in edges[1:-1]]
        codes = reduce(add, passed, -isnan(self.values).astype(INT32))
        return codes


@dataclass(frozen=True, eq=False)
class Levels:
    """A column as int32 `codes`: each row's place among the `labels`, or NO_LEVEL.

    It is `complete` if every row is known to have a label.
    """

    codes: Secret
    labels: Sequence[Any]
    complete: bool = False


class Domains:
    """The ranges and categories of a table's columns, from a call's arguments or else its schema.

    The Secrets that it gives carry no mask. Every refusal is a TableError.
    """

    def __init__(
        self,
        rows: Relation,
        schema: Mapping[str, Column],
        ranges: Any = None,
        categories: Any = None,
    ) -> None:
        self._rows, self._schema = rows, schema
        is_declared = isinstance(ranges, str) and ranges == "schema"
        self._ranges = self._by_column("ranges", None if is_declared else ranges, "(0, 100)")
        self._categories = self._by_column("categories", categories, '["a", "b"]')

    def of(self, rows: Relation, schema: Mapping[str, Column]) -> "Domains":
        """The same arguments, for other columns under some of the same names."""
        other = copy.copy(self)
        other._rows, other._schema = rows, schema
        return other

    def is_categorical(self, name: str) -> bool:
        """Whether the column holds categories or booleans, or the call lists its values."""
        column = self._schema[name]
        return column.kind == "category" or column.dtype == "bool" or name in self._categories

    def ranges(self, names: Iterable[str]) -> dict[str, Range]:
        """One refusal names all the columns that have no range."""
        bounds = {name: self._bounds(name) for name in names}
        if lacking := [name for name, pair in bounds.items() if pair is None]:
            shown = ", ".join(map(repr, lacking[:8])) + ", ..." * (len(lacking) > 8)
            raise TableError(
                f"noise is scaled to a public range, and there is none for {shown}. Give one, as "
                f"in ranges={{{lacking[0]!r}: (low, high)}}, or leave the column out. For a sealed "
                "column, you can ask the owner to declare it, with `seal --schema` or `--range`"
            )
        return {name: self.between(name, *pair) for name, pair in bounds.items() if pair}

    def between(self, name: str, low: float, high: float) -> Range:
        """The column with these bounds, whatever range it has."""
        self._require_numbers(name)
        column, temporal = (
            with_misses_as_gaps(self._rows.columns[name]),
            self._schema[name].temporal,
        )
        has_gaps = column.dtype.kind == "f"
        spacing = _DAY if temporal == "date" else int(not has_gaps or _is_time_field(column))
        if spacing and not (low % spacing == high % spacing == 0):
            spacing = 0
        values = clip(column.astype(FLOAT64), low, high)
        return Range(values, low, high, spacing, has_gaps, temporal)

    def levels(self, name: str) -> Levels:
        """The listed or declared categories, both booleans, or the whole numbers of a range."""
        column, schema = self._rows.columns[name], self._schema[name]
        if schema.kind == "category":
            return _named_levels(name, column, self._listed(name))
        if schema.kind == "id":
            raise TableError(
                f"{name!r} holds ids, and the groups of a private statistic must be public, so it "
                "cannot count or group by them. Use a column of declared categories"
            )
        self._require_numbers(name)
        column = with_misses_as_gaps(column)
        if (listed := self._listed(name)) is not None:
            return _listed_levels(schema, column, listed)
        if column.dtype == BOOL:
            return Levels(column.astype(INT32), [False, True], complete=True)
        bounds, is_whole = self._bounds(name), column.dtype.kind == "i" or _is_time_field(column)
        if bounds is None or schema.temporal or not is_whole:
            # A boolean that may be missing is sealed as a float from 0 to 1.
            example = [False, True] if bounds == (0, 1) else [0, 1, 2]
            raise TableError(
                f"the groups must be public, and the possible values of {name!r} are not. List "
                f"them, as in categories={{{name!r}: {example}}}, or bin the column with gb.cut "
                "and your own edges. Or ask the owner to declare its categories with "
                "`seal --schema`"
            )
        return _whole_levels(name, column, math.ceil(bounds[0]), math.floor(bounds[1]))

    def _by_column(self, argument: str, given: Any, example: str) -> dict[str, Any]:
        if given is None:
            return {}
        if isinstance(given, Mapping):
            return {self._rows.known(name): value for name, value in given.items()}
        if len(self._rows.columns) > 1 or not is_several(given):
            raise TableError(
                f'{argument} is a dict by column, as in {argument}={{"name": {example}}}, and not '
                f"{given!r}"
            )
        return dict.fromkeys(self._rows.columns, given)

    def _bounds(self, name: str) -> tuple[float, float] | None:
        self._require_numbers(name)
        column = self._schema[name]
        if name in self._ranges:
            return given_range(name, self._ranges[name], {name: column})
        declared = (0, 1) if column.dtype == "bool" else column.range
        return None if declared is None else (float(declared[0]), float(declared[1]))

    def _listed(self, name: str) -> list[Any] | None:
        if name not in self._categories:
            return None
        given = self._categories[name]
        if not is_several(given) or not (listed := list(given)):
            raise TableError(f"the categories of {name!r} must be a list of values, not {given!r}")
        return listed

    def _require_numbers(self, name: str) -> None:
        column = self._schema[name]
        if column.kind != "number" or column.shape:
            held = {"number": "an array in each row", "category": "categories", "id": "ids"}
            raise TableError(
                f"{name!r} holds {held.get(column.kind, 'text')}, and this needs one number or "
                "time in each row. Leave the column out, or assign a number that is made from it"
            )


def public_names(name: str, column: Secret) -> tuple[str, ...]:
    if (names := names_of(column).public) is None:
        raise TableError(
            f"the category names of {name!r} are secret, and were taken from its cells. Ask the "
            "owner to declare them, and to seal the table again with `seal --schema`"
        )
    return names


def _named_levels(name: str, column: Secret, listed: list[Any] | None) -> Levels:
    names = public_names(name, column)
    if listed is not None:
        labels = list(map(as_name, listed))
        _require_distinct(name, labels)
        if unknown := [label for label in labels if not label or label not in names]:
            raise TableError(
                f"{name!r} has no category {unknown[0]!r}: table.schema[{name!r}].category_names "
                "lists those that it has. To count its gaps, pass dropna=False"
            )
    elif has_names_from_cells(column):
        raise TableError(
            f"the categories of {name!r} were taken from its cells, so no epsilon covers them. Ask "
            "the owner to declare them with `seal --schema`, or list those that you want, as in "
            f"categories={{{name!r}: [...]}}"
        )
    else:
        labels = [label for _, label in sorted(zip(ranks_of(names), names, strict=True)) if label]
    places = {label: place for place, label in enumerate(labels)}
    codes = codes_in(column)
    if list(names[: len(labels)]) == labels:
        return Levels(where((codes >= 0) & (codes < len(labels)), codes, NO_LEVEL), labels)
    # A lookup that is out of range gives 0.
    table = constant([places.get(label, NO_LEVEL) + 1 for label in names], INT32)
    return Levels(gather(table, codes) - 1, labels)


def _listed_levels(schema: Column, column: Secret, listed: list[Any]) -> Levels:
    name, labels = schema.name, listed
    if len(listed) > MAX_COMPARISONS:
        raise TableError(
            f"categories lists {len(listed):,} values of {name!r}, and the limit is "
            f"{MAX_COMPARISONS:,}. Bin the column with gb.cut"
        )
    if schema.temporal and is_time(listed):
        times = seconds(listed, schema.temporal)
        listed, labels = times.tolist(), list(decode_times(times, schema.temporal))
    if not all(isinstance(value, Real | np.bool_) and value == value for value in listed):
        raise TableError(
            f"{name!r} holds numbers, so its categories must be numbers too. To count its gaps, "
            "pass dropna=False"
        )
    _require_distinct(name, listed)
    hits = [(column == value).astype(INT32) * place for place, value in enumerate(listed, 1)]
    return Levels(reduce(add, hits) - 1, labels)


def _whole_levels(name: str, column: Secret, low: int, high: int) -> Levels:
    if not 0 <= high - low < MAX_LEVELS:
        raise TableError(
            f"the range of {name!r} must hold 1 to {MAX_LEVELS:,} whole numbers for each to be a "
            "group. Bin the column with gb.cut, or give a narrower range in ranges="
        )
    places = floor(column.astype(FLOAT64)) - low
    codes = where((places >= 0) & (places <= high - low), places, NO_LEVEL)
    return Levels(codes.astype(INT32), range(low, high + 1))


def _require_distinct(name: str, values: Sequence[Any]) -> None:
    if len(set(values)) < len(values):
        raise TableError(f"categories lists a value of {name!r} twice. List each once")


def has_names_from_cells(column: Secret) -> bool:
    """Whether its names are those of a sealed column for which no schema declared them."""
    ops = [node.op for node in ancestors([node_of(column)], operands)]
    sealed = [
        op.source.header.columns[op.column]
        for op in ops
        if isinstance(op, Stored | Streamed) and op.source and op.column is not None
    ]
    name = names_of(column).encoding.column
    return any(own.name == name and own.categories and not own.declared for own in sealed)


def _is_time_field(column: Secret) -> bool:
    """Whether it is a field such as `dt.month`, which has a range though no column declares it."""
    return all(origin.range and not origin.column for origin in origins(column))
