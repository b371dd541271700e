"""What a Table knows of a column beside its values: its schema, and how `features` scales it."""

from dataclasses import dataclass, replace
from typing import Any

from glovebox.core.secret import Secret
from glovebox.frame.scales import KeptRowsScale, Scale
from glovebox.ops.meaning import meaning_of
from glovebox.sealed.description import TEMPORAL
from glovebox.sealed.header import Column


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


def _schema(name: str, values: Secret) -> Column:
    plain = Column(name, "number", values.dtype.name, values.shape[1:])
    if (meaning := meaning_of(values)) is None:
        return plain
    if meaning.kind == "category":
        own = meaning.encodings[0]
        return replace(plain, kind="category", categories=own.categories, category_names=own.public)
    if meaning.kind == "id":
        return replace(plain, kind="id")
    temporal: Any = meaning.kind if meaning.kind in TEMPORAL else None
    return replace(plain, temporal=temporal)
