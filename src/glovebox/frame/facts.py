"""What a Table knows of a column beside its values: its schema, and how `features` scales it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glovebox.core.secret import Secret
from glovebox.core.types import BOOL
from glovebox.frame.relation import Relation
from glovebox.frame.scales import KeptRowsScale, Scale
from glovebox.ops.meaning import meaning_of
from glovebox.ops.origins import origins
from glovebox.ops.times import time_kind
from glovebox.ops.tokens import tokenizer_of
from glovebox.sealed.header import Column
from glovebox.sealed.text import text_column


@dataclass(frozen=True, eq=False)
class Facts:
    """They stay with a column while its rows are only chosen or moved."""

    schema: Column
    scale: Scale

    def named(self, name: str) -> "Facts":
        return replace(self, schema=replace(self.schema, name=name))


def derived_facts(name: str, values: Secret, mask: Secret | None) -> Facts:
    """For a column that was not sealed as it is. `mask` keeps the rows that set its scale."""
    return Facts(_schema(name, values), KeptRowsScale(name, values, mask))


def filled_facts(before: Column, relation: Relation, filling: Any) -> Facts:
    """For a column whose gaps were filled. It keeps its range if the filling lies inside."""
    low, high = before.range or (0, 0)
    inside = isinstance(filling, int | float | np.number) and low <= filling <= high
    return _with_range(relation, before.name, before.range if inside else None)


def joined_facts(relation: Relation, schemas: Sequence[Mapping[str, Column]]) -> dict[str, Facts]:
    """For the columns that come from those of the same name in `schemas`, which share a range."""
    found = {}
    for name, values in relation.columns.items():
        sources = [schema[name] for schema in schemas if name in schema]
        ranges = {(0, 1) if column.dtype == "bool" else column.range for column in sources}
        if len(ranges) == 1 and values.dtype != BOOL:
            found[name] = _with_range(relation, name, ranges.pop())
    return found


def merged_facts(
    relation: Relation, left: Mapping[str, Column], right: Mapping[str, Column], suffix: str
) -> dict[str, Facts]:
    """A merge has the left columns first, and adds `suffix` to a right one that shares a name."""
    sources = {name + suffix: column for name, column in right.items() if name in left}
    sources |= {name: column for name, column in right.items() if name not in left}
    sources |= zip(relation.columns, left.values(), strict=False)
    return joined_facts(relation, [sources])


def _with_range(relation: Relation, name: str, bounds: tuple[float, float] | None) -> Facts:
    facts = derived_facts(name, relation.columns[name], relation.mask)
    return replace(facts, schema=replace(facts.schema, range=bounds))


def _schema(name: str, values: Secret) -> Column:
    plain = Column(name, "number", values.dtype.name, values.shape[1:])
    if values.dtype != BOOL and len(sources := origins(values)) == 1:
        plain = replace(plain, range=sources[0].range)
    if (meaning := meaning_of(values)) is None:
        return plain
    if meaning.kind == "category":
        own = meaning.encodings[0]
        return replace(plain, kind="category", categories=own.categories, category_names=own.public)
    if meaning.kind == "text" and values.ndim == 2:
        return replace(text_column(name, tokenizer_of(values), values.shape[1]), declared=False)
    if meaning.kind == "id":
        return replace(plain, kind="id")
    temporal: Any = time_kind(values)
    return replace(plain, temporal=temporal)
