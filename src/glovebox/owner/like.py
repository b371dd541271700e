"""Encoding a second table as a first one was encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from glovebox.errors import TableError
from glovebox.owner.paths import pieces, sealed_file
from glovebox.owner.reading.source import Field, listing
from glovebox.sealed import Column, OwnerKey, TableReader
from glovebox.sealed.files import StrPath


@dataclass(frozen=True)
class Template:
    """The columns of a sealed table, with their sealed category names and statistics, by name."""

    columns: dict[str, Column]
    category_names: dict[str, tuple[str, ...] | None]
    statistics: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: StrPath, owner: OwnerKey) -> "Template":
        with sealed_file(path) as (header, stream):
            reader = TableReader(header, owner.table_key(header.tables[0]))
            for piece in pieces(stream):
                reader.feed(piece)
            reader.finish()
        names = [column.name for column in header.columns]
        return cls(
            dict(zip(names, header.columns, strict=True)),
            dict(zip(names, reader.category_names, strict=True)),
            dict(zip(names, reader.statistics, strict=True)),
        )

    def arrange(self, fields: Sequence[Field], notes: list[str]) -> list[Field]:
        """`fields` in the template's order and, where they fit, its dtypes."""
        by_name = {field.name: field for field in fields}
        if extra := [name for name in by_name if name not in self.columns]:
            raise TableError(
                f"The table given to --like has no column {listing(extra)}. "
                "Give both tables the same column names."
            )
        if absent := [name for name in self.columns if name not in by_name]:
            if all(field.unnamed for field in fields):
                raise TableError(
                    "This table has fewer columns than the one given to --like, and no header to "
                    "tell which they are. Add a header."
                )
            notes.append(f"Unlike the table given to --like, this has no {listing(absent)}.")
        return [self._fit(by_name[name], notes) for name in self.columns if name in by_name]

    def _fit(self, field: Field, notes: list[str]) -> Field:
        column = self.columns[field.name]
        if (field.kind, field.shape) != (column.kind, column.shape):
            raise TableError(
                f"Column {field.name!r} holds a {field.kind} of shape {field.shape} in each row, "
                f"but a {column.kind} of shape {column.shape} in the table given to --like. "
                "Make them agree."
            )
        if np.can_cast(field.dtype, column.dtype):
            return replace(field, dtype=column.dtype)
        notes.append(
            f"Column {field.name!r} needs {field.dtype} here; it is {column.dtype} in the table "
            "given to --like."
        )
        return field
