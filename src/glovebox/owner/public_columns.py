"""What a sealed table's header says of each column, and so how that column is encoded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.categories import Codebook, with_order
from glovebox.owner.encoders import (
    CategoryEncoder,
    CodeEncoder,
    ColumnEncoder,
    IdEncoder,
    NumberEncoder,
    ReorderingEncoder,
)
from glovebox.owner.ids import id_column
from glovebox.owner.ranges import parse_range
from glovebox.owner.reading.source import Field, TableSource, format_names
from glovebox.owner.reading.text import TextSource
from glovebox.owner.schema_template import SchemaTemplate
from glovebox.owner.schemas.from_header import category_names
from glovebox.owner.schemas.model import ID_BYTES, DeclaredField, id_bytes_for
from glovebox.owner.schemas.source import DeclaredSource
from glovebox.owner.tokenizing import TextChoices
from glovebox.sealed.header import Column


class PublicChoices:
    """The columns whose category names the owner publishes, and the ranges given by flags."""

    def __init__(
        self,
        fields: Sequence[Field],
        publish_all: bool,
        publish: Sequence[str],
        ranges: Mapping[str, Any],
    ) -> None:
        if not isinstance(ranges, Mapping):
            raise TypeError('range must map columns to bounds, as in {"age": (0, 120)}')
        by_name = {field.name: field for field in fields}
        publish = [publish] if isinstance(publish, str) else list(map(str, publish))
        for flag, names in (("publish", publish), ("range", map(str, ranges))):
            if unknown := [name for name in names if name not in by_name]:
                raise TableError(
                    f"--{flag} names {format_names(unknown)}, but the columns to seal are "
                    f"{format_names(list(by_name))}."
                )
        if others := [name for name in publish if by_name[name].kind != "category"]:
            raise TableError(
                f"--publish shows the names of categories, and {format_names(others)} has none. "
                "For a column of numbers, pass --range or --categorical."
            )
        self.published = set(by_name if publish_all else publish)
        self.ranges = {str(name): parse_range(by_name[str(name)], ranges[name]) for name in ranges}


def choose_encoder(
    table: TableSource | DeclaredSource,
    field: Field,
    template: SchemaTemplate,
    public: PublicChoices,
    texts: TextChoices,
) -> ColumnEncoder:
    declared = table.declared[field.name] if isinstance(table, DeclaredSource) else None
    like, known = template.columns.get(field.name), template.category_names.get(field.name)
    if field.kind == "number":
        return _number_encoder(field, declared, like, public.ranges.get(field.name))
    if field.kind == "text":
        return texts.encoder(field.name)
    if field.kind == "id" and declared and declared.column:
        return IdEncoder(declared.column)
    if field.kind == "id":
        size = (declared.max_bytes or ID_BYTES) if declared else _id_bytes(table, field)
        return IdEncoder(replace(id_column(field.name, size), declared=declared is not None))
    if declared and (names := declared.names):
        order, names = names, category_names(declared.column) if declared.column else names
        if known not in (None, names):
            raise TableError(
                f"The schema gives column {field.name!r} other categories than the table given to "
                "--like has. Seal both with one schema, or leave --schema out."
            )
        if column := declared.column:
            shown = replace(column, category_names=names)
            return ReorderingEncoder(
                shown if field.name in public.published else column, names, order
            )
        column = Column(field.name, "category", "int32", (), len(names), names, declared=True)
        return CodeEncoder(column, names)
    codebook = codebook_for(table, field, known)
    # Names that a schema declared for the other table are public already.
    is_public = field.name in public.published or (like is not None and like.declared)
    names = tuple(codebook.names.to_pylist()) if is_public else None
    column = Column(field.name, "category", "int32", (), len(codebook.names), names)
    return CategoryEncoder(column, codebook)


def _number_encoder(
    field: Field,
    declared: DeclaredField | None,
    like: Column | None,
    given: tuple[float, float] | None,
) -> NumberEncoder:
    in_schema = declared.limits.range if declared and declared.limits else None
    bounds = given or in_schema or (like.range if like else None)
    if declared and declared.column:
        return NumberEncoder(replace(declared.column, range=bounds), bounds != in_schema)
    if declared and declared.type == "boolean" and field.dtype != "bool":
        bounds = bounds or (0, 1)
    column = Column(field.name, "number", field.dtype, field.shape)
    column = replace(column, temporal=field.temporal, range=bounds, declared=declared is not None)
    return NumberEncoder(column, count_outside=bounds != in_schema)


def codebook_for(
    table: TableSource | DeclaredSource, field: Field, known: tuple[str, ...] | None
) -> Codebook:
    texts = table.distinct(field)
    if isinstance(table, DeclaredSource):
        return Codebook(texts, table.names_of(field, texts), known)
    names = table.category_names_of(texts, known)
    return Codebook(texts, names, known or with_order(field.order, names))


def _id_bytes(table: TableSource | DeclaredSource, field: Field) -> int:
    if isinstance(table, TextSource):
        return id_bytes_for(table.formats[field.name].max_bytes)
    lengths = (pc.max(pc.binary_length(cells)).as_py() or 0 for (cells,) in table.read([field]))
    return id_bytes_for(max(lengths))
