"""A sealed table's public header as a schema. Rows sealed with it get the same public columns."""

import os
from dataclasses import replace
from typing import Any

from glovebox.errors import IntegrityError, TableError
from glovebox.owner.schemas import model
from glovebox.owner.schemas.model import DeclaredField, Limits
from glovebox.sealed.description import file_kind
from glovebox.sealed.files import StrPath, read_header
from glovebox.sealed.header import MAGIC, Column, Header
from glovebox.sealed.offsets import block_span
from glovebox.sealed.records import sealed_size

# Each category gets a name in memory, and a header may claim any number of them.
MAX_CATEGORIES = 10_000_000


def is_sealed(path: StrPath) -> bool:
    """A pipe is taken for JSON, since a look at its start would use that up."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC


def table_header(path: StrPath) -> Header:
    """The header of a sealed table, from the whole file or from a copy of the header alone."""
    with open(path, "rb") as stream:
        header = read_header(stream)
    if header.kind != "table":
        raise TableError(
            f"This is a sealed {file_kind(header)}, not a table. Give the table that it came from."
        )
    whole = sum(block_span(header, header.blocks - 1))
    whole += sealed_size(header.record_size(header.records - 1))
    if os.path.isfile(path) and (size := os.path.getsize(path)) not in (whole, len(header.raw)):
        raise IntegrityError(
            f"The file has {size:,} bytes, and its header says {whole:,}. Copy it again."
        )
    if (count := sum(column.categories or 0 for column in header.columns)) > MAX_CATEGORIES:
        raise TableError(
            f"It has {count:,} categories, and names are made up for at most {MAX_CATEGORIES:,}. "
            "Ask the owner to seal its ids with --id."
        )
    for column in header.columns:
        if len(set(names := column.category_names or ())) < len(names):
            raise IntegrityError(
                f"Its header repeats a category of {column.name!r}. Copy it again."
            )
    return header


def category_names(column: Column) -> tuple[str, ...]:
    """The public names by code, or stand-ins for secret ones. Those match across columns."""
    stand_ins = (f"category_{code + 1}" for code in range(column.categories or 0))
    return column.category_names or tuple(stand_ins)


def field_document(column: Column) -> dict[str, Any]:
    """As much of a column as a Table Schema can say. `completed` adds the rest."""
    if column.kind in ("id", "text"):
        return {"name": column.name, "type": "string", model.ROLE: column.kind}
    if column.kind == "category":
        return {"name": column.name, "type": "string"}
    kind = {"b": "boolean", "i": "integer", "f": "number"}[column.dtype[0]]
    field: dict[str, Any] = {"name": column.name, "type": column.temporal or kind}
    if column.shape:
        field |= {"type": "array", model.SHAPE: list(column.shape), model.DTYPE: column.dtype}
    return field | {"constraints": {"required": kind != "number"}}


def completed(field: DeclaredField, column: Column) -> DeclaredField:
    """`field`, set to give exactly `column`, unless a flag has made something else of it."""
    if field.kind != column.kind:
        return field
    field = replace(field, column=column)
    if column.kind == "category":
        names = category_names(column)
        return replace(field, categories=tuple(filter(None, names)), required="" not in names)
    if column.kind == "number":
        return replace(field, dtype=column.dtype, limits=column.range and Limits(*column.range))
    return field
