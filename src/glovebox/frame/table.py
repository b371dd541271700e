"""A table as the host sees it: a public schema, and columns that are Secrets.

This is the front that users call. The work is done on Relations, in the modules beside it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from glovebox.client.runtime import Runtime
from glovebox.core.registry import opaque
from glovebox.core.secret import Secret, refuse_adapt
from glovebox.errors import TableError
from glovebox.frame import features, splitting
from glovebox.frame.budget import Budget, budget_of
from glovebox.frame.facts import Facts, derived_facts
from glovebox.frame.relation import Relation
from glovebox.frame.scales import SealedScale
from glovebox.ops.encodings import sealed_encodings
from glovebox.ops.shape import stack
from glovebox.rows.source import Source
from glovebox.sealed.header import Column


@opaque
class Table:
    """Made by `Enclave.load`. Iterating gives the column names; `len` gives the rows."""

    def __init__(self, relation: Relation, facts: Mapping[str, Facts]) -> None:
        """A column that has no `facts` is new."""
        self._relation, self._runtime = relation, relation.runtime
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
    def budget(self) -> Budget:
        return budget_of(self._relation)

    def __len__(self) -> int:
        return self._relation.rows

    def __iter__(self) -> Iterator[str]:
        refuse_adapt()
        return iter(self._schema)

    def __repr__(self) -> str:
        refuse_adapt()  # Keras would put this in an error that names another cause.
        return f"Table({len(self)} rows, {len(self._schema)} columns)"

    def __getitem__(self, names: str | Iterable[str]) -> Secret:
        """One column as [rows], or several as [rows, columns] in their common dtype."""
        if isinstance(names, str):
            return self._relation.columns[self._relation.known(names)]
        several = self._relation.several(names)
        if len({self._schema[name].kind == "id" for name in several}) > 1:
            raise TableError('ids cannot share a matrix with numbers. Take them alone: table["id"]')
        return stack([self[name] for name in several], axis=1)

    def split(self, fraction: float, seed: int | None = None) -> tuple["Table", "Table"]:
        """Shuffle the rows, and cut them after `fraction` of them. A seed gives the same parts."""
        first, second = splitting.shuffled(self._relation, fraction, seed)
        return Table(first, self._facts), Table(second, self._facts)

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
        """
        return features.matrix(self._relation, self._facts, columns, ranges, categorical)


def relation_of(table: Table) -> Relation:
    return table._relation


def table_of(relation: Relation) -> Table:
    """A table whose columns are all new, as those of a summary are."""
    return Table(relation, {})


def sealed_table(
    runtime: Runtime, source: Source, columns: Sequence[Secret], statistics: Secret
) -> Table:
    specs, encodings = source.header.columns, sealed_encodings(source.header)
    facts = {
        spec.name: Facts(spec, SealedScale(statistics, place, encodings[place]))
        for place, spec in enumerate(specs)
    }
    return Table(Relation(runtime, dict(zip(facts, columns, strict=True))), facts)
