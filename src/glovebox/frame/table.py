"""A table as the host sees it: a public schema, and columns that are Secrets.

This is the front that users call. The work is done on Relations, in the modules beside it.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

from glovebox.client.runtime import Runtime
from glovebox.core.registry import opaque
from glovebox.core.secret import NotPlainError, Secret, refuse_adapt
from glovebox.errors import TableError
from glovebox.frame import features, filters, ordering, printing, splitting
from glovebox.frame.alignment import in_order
from glovebox.frame.budget import Budget, budget_of
from glovebox.frame.columns import (
    as_column,
    chosen,
    dropped,
    key_columns,
    listed,
    matching,
    new_names,
    renamed,
)
from glovebox.frame.facts import Facts, derived_facts, filled_facts, joined_facts, merged_facts
from glovebox.frame.filling import filled_table
from glovebox.frame.merge import merge
from glovebox.frame.options import missing_attribute, refuse_options, require_choice
from glovebox.frame.relation import Relation
from glovebox.frame.scales import SealedScale
from glovebox.frame.summary_methods import SummaryMethods
from glovebox.frame.text import model_inputs
from glovebox.ops.encodings import sealed_encodings
from glovebox.ops.gaps import isna
from glovebox.ops.masks import masked
from glovebox.ops.shape import stack
from glovebox.rows.source import Source
from glovebox.sealed.header import Column

Labels = str | Iterable[str]


@opaque
class Table(SummaryMethods):
    """Made by `Enclave.load`. Iterating gives the column names; `len` gives the rows.

    Its methods follow pandas, and each gives a new table. A filter drops rows behind a secret mask,
    so it leaves `len` as it was.
    """

    def __init__(
        self, relation: Relation, facts: Mapping[str, Facts], order: Hashable = None
    ) -> None:
        """A column that has no `facts` is new. Tables whose rows pair up have one `order`."""
        if order is None:
            order = object()
            columns = {name: in_order(x, order, name) for name, x in relation.columns.items()}
            relation = replace(relation, columns=columns)
        self._relation, self._runtime, self._order = relation, relation.runtime, order
        self._facts = {
            name: facts.get(name) or derived_facts(name, values, relation.mask)
            for name, values in relation.columns.items()
        }
        self._schema = {name: own.schema for name, own in self._facts.items()}

    @property
    def schema(self) -> Mapping[str, Column]:
        """By name, all that is public of each column, such as its `kind`, `dtype` and `range`."""
        return MappingProxyType(self._schema)

    @property
    def columns(self) -> list[str]:
        return list(self._schema)

    @property
    def budget(self) -> Budget:
        return budget_of(self._relation)

    @property
    def loc(self) -> "Locator":
        """`loc[condition]`, `loc[condition, names]` and `loc[:, names]`. A list gives a Table."""
        return Locator(self)

    def __len__(self) -> int:
        return self._relation.rows

    def __iter__(self) -> Iterator[str]:
        refuse_adapt()
        return iter(self._schema)

    def __repr__(self) -> str:
        refuse_adapt()  # Keras would put this in an error that names another cause.
        return printing.as_text(self._relation, list(self._schema.values()))

    def _repr_html_(self) -> str:
        return printing.as_html(self._relation, list(self._schema.values()))

    @overload
    def __getitem__(self, key: str | list[str] | tuple[str, ...]) -> Secret: ...
    @overload
    def __getitem__(self, key: Secret | Callable[["Table"], Secret]) -> "Table": ...
    def __getitem__(self, key: Any) -> "Secret | Table":
        """One column as [rows], or several as [rows, columns] in their common dtype.

        A condition, with one boolean for each row, gives the table of the rows where it holds.
        """
        relation, key = self._relation, key(self) if callable(key) else key
        if isinstance(key, str):
            return masked(relation.columns[relation.known(key)], relation.mask)
        if filters.is_condition(key):
            return self._with(filters.filtered(relation, self._order, key))
        names = relation.several(key)
        if texts := [name for name in names if self._schema[name].kind == "text"]:
            raise TableError(
                f"text cannot be part of a matrix. Take it as table.tokens({texts[0]!r}), or take "
                "a table of these columns: table.loc[:, [...]]"
            )
        if len({self._schema[name].kind == "id" for name in names}) > 1:
            raise TableError(
                'ids cannot share a matrix with numbers. Take them alone, as table["id"], or take '
                "a table of these columns: table.loc[:, [...]]"
            )
        return masked(stack([relation.columns[name] for name in names], axis=1), relation.mask)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        _refuse_change()

    def __delitem__(self, key: object) -> NoReturn:
        _refuse_change()

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        refuse_adapt()
        raise NotPlainError(
            "a Table is no array or DataFrame. To compute with it, take a column, as in "
            'table["size"], since summaries are Tables too. For its cells, use box.decrypt or '
            "box.export"
        )

    def _refuse_operator(self, other: object) -> NoReturn:
        self.__array__()

    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __sub__ = __mul__ = __truediv__ = _refuse_operator
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse_operator

    if not TYPE_CHECKING:  # Or a type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            raise missing_attribute(name, name in vars(self).get("_schema", ()))

    def copy(self, deep: bool = True) -> "Table":
        """The table itself, since it never changes."""
        return self

    def assign(self, /, **values: Any) -> "Table":
        """Add or replace columns, in order.

        Each is a Secret, an array, one value for all rows, or a function of the table so far.
        """
        table = self
        for name, value in values.items():
            old = table._relation
            if isinstance(value := value(table) if callable(value) else value, Table):
                raise TableError(f'the value for {name!r} is a table. Take a column: table["age"]')
            column = as_column(old, self._order, name, value)
            facts = {n: own for n, own in table._facts.items() if n != name}
            table = Table(replace(old, columns={**old.columns, name: column}), facts, self._order)
        return table

    def drop(
        self,
        labels: Labels | None = None,
        *,
        columns: Labels | None = None,
        axis: int | str = 0,
        errors: Literal["raise", "ignore"] = "raise",
        **options: Any,
    ) -> "Table":
        """The table without these columns."""
        names = _for_columns("drop", labels, columns, axis, options)
        return self._with(dropped(self._relation, names, errors))

    def rename(
        self,
        mapper: Mapping[str, str] | Callable[[str], str] | None = None,
        *,
        columns: Mapping[str, str] | Callable[[str], str] | None = None,
        axis: int | str = 0,
        errors: Literal["raise", "ignore"] = "ignore",
        **options: Any,
    ) -> "Table":
        """Rename columns, by a dict from old names to new ones, or by a function."""
        mapper = _for_columns("rename", mapper, columns, axis, options)
        names = new_names(self._relation, mapper, errors)
        facts = {new: self._facts[old].named(new) for old, new in names.items()}
        marked = {
            old: column if names[old] == old else in_order(column, self._order, names[old])
            for old, column in self._relation.columns.items()
        }
        return Table(renamed(replace(self._relation, columns=marked), names), facts, self._order)

    def filter(
        self,
        items: Labels | None = None,
        like: str | None = None,
        regex: str | None = None,
        axis: int | str | None = None,
    ) -> "Table":
        """A table of the columns that are listed, or whose names hold `like` or match `regex`."""
        require_choice("axis", axis, None, 1, "columns")
        return self._with(matching(self._relation, items, like, regex))

    def reset_index(self, *, drop: bool = False, **options: Any) -> "Table":
        """Make a summary's row labels ordinary columns, or `drop` them."""
        refuse_options("reset_index", options)
        if drop:
            return self.drop(columns=self._relation.index)
        named = self.rename(columns={"": "level_0" if "index" in self._schema else "index"})
        return named._with(replace(named._relation, index=()))

    def isna(self) -> "Table":
        """A table of booleans that tell which cells are missing."""
        return self._gaps(isna)

    def notna(self) -> "Table":
        return self._gaps(lambda column: ~isna(column))

    isnull, notnull = isna, notna

    def dropna(
        self,
        *,
        subset: Labels | None = None,
        how: Literal["any", "all"] = "any",
        thresh: int | None = None,
        **options: Any,
    ) -> "Table":
        """Drop the rows in which any or all of `subset` are missing, or under `thresh` are not."""
        refuse_options("dropna", options)
        return self._with(filters.without_gaps(self._relation, self._subset(subset), how, thresh))

    def fillna(self, value: Any, **options: Any) -> "Table":
        """Fill gaps: by a dict of names to values, or with one value in the columns of its kind.

        A table of one row, such as `mean()` gives, stands for a dict.
        """
        refuse_options("fillna", options)
        if isinstance(value, Table) and len(value) == 1 and value._relation.mask is None:
            value = {name: value[name][0] for name in value._relation.values}
        relation, fillings = filled_table(self._relation, self._order, value)
        facts = {n: filled_facts(self._schema[n], relation, v) for n, v in fillings.items()}
        return Table(relation, self._facts | facts, self._order)

    def sort_values(
        self,
        by: Labels,
        *,
        ascending: bool | Sequence[bool] = True,
        na_position: Literal["last", "first"] = "last",
        **options: Any,
    ) -> "Table":
        """The rows in the order of these columns. Rows that tie keep their order."""
        refuse_options("sort_values", options)
        return Table(ordering.sorted_by(self._relation, by, ascending, na_position), self._facts)

    def head(self, n: int = 5) -> "Table":
        """The first `n` of the kept rows."""
        return Table(ordering.first_rows(self._relation, n), self._facts)

    def duplicated(
        self, subset: Labels | None = None, keep: Literal["first", "last", False] = "first"
    ) -> Secret:
        """Whether each row equals another in `subset`, and is not the one of them to `keep`."""
        found = ordering.duplicated(self._relation, self._subset(subset), keep)
        return masked(in_order(found, self._order, "duplicated"), self._relation.mask)

    def drop_duplicates(
        self,
        subset: Labels | None = None,
        *,
        keep: Literal["first", "last", False] = "first",
        **options: Any,
    ) -> "Table":
        """Drop the rows that are `duplicated`. The others stay where they are."""
        refuse_options("drop_duplicates", options)
        return self[~self.duplicated(subset, keep)]

    def merge(
        self,
        right: "Table",
        how: Literal["inner", "left", "left_anti"] = "inner",
        on: Labels | None = None,
        left_on: Labels | None = None,
        right_on: Labels | None = None,
        *,
        suffixes: Sequence[str | None] = ("_x", "_y"),
        **options: Any,
    ) -> "Table":
        """Each row of this table, with the first row of `right` that has the same keys.

        It also takes pandas's `indicator` and `validate`. docs/joins.md has the rules.
        """
        if not isinstance(right, Table):
            raise TableError(
                f"merge takes another Table, not a {type(right).__name__}. Seal plain rows with "
                "gb.owner.seal, and load them"
            )
        sides = self._relation, right._relation
        joined = merge(*sides, how, on, left_on, right_on, suffixes=suffixes, **options)
        return Table(joined, merged_facts(joined, self._schema, right._schema, suffixes[1] or ""))

    def split(
        self,
        fraction: float,
        seed: int | None = None,
        *,
        stratify: Labels | Secret | None = None,
        groups: Labels | Secret | None = None,
    ) -> tuple["Table", "Table"]:
        """Shuffle the rows, and cut them after `fraction` of them. A seed gives the same parts.

        With `stratify`, each value of those columns is divided in that proportion. With `groups`,
        rows with equal values stay together. The parts are then filters, as long as the table.
        """
        relation, by = self._relation, groups if stratify is None else stratify
        if by is None:
            first, second = splitting.shuffled(relation, fraction, seed)
            return Table(first, self._facts), Table(second, self._facts)
        if stratify is not None and groups is not None:
            raise TableError("split takes stratify or groups, and not both")
        method = splitting.grouped if stratify is None else splitting.stratified
        first, second = method(relation, fraction, seed, key_columns(relation, self._order, by))
        return self._with(first), self._with(second)

    def features(
        self,
        columns: Iterable[str],
        ranges: Mapping[str, tuple[Any, Any]] | Literal["schema"] | None = None,
        categorical: Iterable[str] = (),
    ) -> Secret:
        """A float32 matrix: numbers standardised, gaps filled and categories one-hot.

        A number is scaled by the mean and deviation that were sealed with the whole table, and a
        gap becomes 0, the mean. One with a public (low, high) in `ranges` is instead clipped and
        scaled to [0, 1], and a gap becomes 0.5. "schema" takes every range that the owner declared.
        The bounds of a column of times may be times, as in ("2024-01-01", "2025-01-01").

        A column in `categorical` is one-hot over the whole numbers in its given or declared range.
        Any other value gives zeros.

        A column that was assigned, filled or joined has no sealed statistics. It is scaled by those
        of the rows that were kept when it was made. No later filter or split changes a scale.
        """
        found = features.matrix(self._relation, self._facts, columns, ranges, categorical)
        return masked(found, self._relation.mask)

    def tokens(self, column: str) -> dict[str, Secret]:
        """A column of text as `input_ids` and `attention_mask`, each int32 [rows, tokens].

        The ids are padded on the right with the tokenizer's pad id, and the mask is 0 there.
        """
        return model_inputs(column, self[self._relation.known(column)])

    def _with(self, relation: Relation) -> "Table":
        """For some of the same columns, with their rows in the same places."""
        return Table(relation, self._facts, self._order)

    def _of_new_rows(self, relation: Relation) -> "Table":
        return table_of(relation)

    def _subset(self, names: Labels | None) -> list[str]:
        return self._relation.values if names is None else self._relation.several(names)

    def _gaps(self, test: Callable[[Secret], Secret]) -> "Table":
        return self.assign(**{n: test(self._relation.columns[n]) for n in self._relation.values})


class Locator:
    """`Table.loc`."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __getitem__(self, key: Any) -> Any:
        table = self._table
        rows, names = key if isinstance(key, tuple) and len(key) == 2 else (key, slice(None))
        rows = rows(table) if callable(rows) else rows
        if filters.is_condition(rows):
            table = table._with(filters.filtered(table._relation, table._order, rows))
        elif not _is_everything(rows):
            raise TableError(
                'rows have no labels, so loc takes a condition or ":", as in '
                'table.loc[table["age"] > 18, ["age", "pay"]]'
            )
        if isinstance(names, str):
            return table[names]
        if _is_everything(names):
            return table
        return table._with(chosen(table._relation, listed(table._relation, names)))

    def __setitem__(self, key: object, value: object) -> NoReturn:
        _refuse_change()


def _is_everything(key: object) -> bool:
    return isinstance(key, slice) and key == slice(None)


def _refuse_change() -> NoReturn:
    raise NotPlainError(
        "a table never changes. Write table = table.assign(name=values), with gb.where to change "
        "some rows only, or table = table.drop(columns=[...])"
    )


def _for_columns(method: str, first: Any, columns: Any, axis: Any, options: dict[str, Any]) -> Any:
    """What pandas takes as `columns=`, or as its first argument with `axis=1`."""
    on_rows = "index" in options or (first is not None and axis not in (1, "columns"))
    if on_rows or (first is None) == (columns is None):
        raise TableError(
            f"rows have no labels, so write {method}(columns=...). To drop rows, filter them: "
            "table[~condition]"
        )
    refuse_options(method, options)
    return columns if first is None else first


def relation_of(table: Table) -> Relation:
    return table._relation


def table_of(relation: Relation, like: Iterable[Table] = ()) -> Table:
    """A table of new rows. A column keeps the range that its namesakes in `like` agree on."""
    return Table(relation, joined_facts(relation, [table.schema for table in like]))


def with_values(table: Table, secrets: Sequence[Secret]) -> Table:
    """The same table, with other Secrets for the values of `Relation.secrets`."""
    return table._with(table._relation.with_secrets(secrets))


def sealed_table(
    runtime: Runtime, source: Source, columns: Sequence[Secret], statistics: Secret
) -> Table:
    specs, encodings = source.header.columns, sealed_encodings(source.header)
    facts = {
        spec.name: Facts(spec, SealedScale(statistics, place, encodings[place]))
        for place, spec in enumerate(specs)
    }
    relation = Relation(runtime, dict(zip(facts, columns, strict=True)))
    return Table(relation, facts, source.header.tables)
