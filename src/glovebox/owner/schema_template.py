"""`--like`: encoding a table with the schema, categories and statistics of a sealed one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from glovebox.errors import TableError
from glovebox.owner.paths import read_pieces, sealed_file
from glovebox.owner.reading.source import Field, format_flag, format_names
from glovebox.owner.statistics import StatisticsCheck
from glovebox.sealed.description import inherited_ids
from glovebox.sealed.files import StrPath
from glovebox.sealed.header import Column, Header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.lineage import ORIGIN_SIZE, column_digest, new_table_id, recorded_origin
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.owner_table import OwnerTableReader
from glovebox.sealed.reading import DEFAULT_READING, Reading


@dataclass(frozen=True)
class SchemaTemplate:
    """The columns of a sealed table, with their sealed category names and statistics, by name.

    `origin` identifies the table that they were computed from. It is None if that was another
    table, and no record says which. A template without columns means sealing without `--like`.
    """

    columns: dict[str, Column]
    category_names: dict[str, tuple[str, ...] | None]
    statistics: dict[str, np.ndarray]
    origin: bytes | None = None
    # What the header of a table that is sealed like this one shows of the link.
    encoding_ids: tuple[bytes, ...] = ()
    reading: Reading = DEFAULT_READING

    @classmethod
    def read(cls, path: StrPath, owner: OwnerKey) -> "SchemaTemplate":
        with sealed_file(path) as (header, stream):
            return cls.from_stream(header, stream, owner)

    @classmethod
    def from_stream(cls, header: Header, stream: BinaryIO, owner: OwnerKey) -> "SchemaTemplate":
        id = header.tables[0]
        reader, origin = OwnerTableReader(header, owner.table_key(id)), recorded_origin(owner, id)
        check = StatisticsCheck(header.columns)
        for piece in read_pieces(stream):
            reader.visit(piece, check.add if origin is None else lambda _: None)
        reader.finish()
        if origin is None and check.matches(reader.statistics):
            origin = id[:ORIGIN_SIZE]
        names = [column.name for column in header.columns]
        return cls(
            dict(zip(names, header.columns, strict=True)),
            dict(zip(names, reader.category_names, strict=True)),
            dict(zip(names, reader.statistics, strict=True)),
            origin,
            inherited_ids(header, owner),
            reader.reading,
        )

    def new_table_key(self, owner: OwnerKey) -> TableKey:
        """The key of a table sealed like this one. Its id records the same origin, if known."""
        if not self.columns:
            return owner.table_key(new_table_id(owner))
        if self.origin is None:
            return owner.new_table_key()
        return owner.table_key(new_table_id(owner, self.origin))

    def digests(self, owner: OwnerKey) -> frozenset[bytes]:
        """A digest of each column. A table sealed like this one has a subset of them."""
        return frozenset(
            column_digest(owner, name, self.category_names[name], self.statistics[name].tolist())
            for name in self.columns
        )

    def arrange(self, fields: Sequence[Field], notes: list[str]) -> list[Field]:
        """`fields` in the template's order and, where they fit, its dtypes."""
        by_name = {field.name: field for field in fields}
        if extra := [name for name in by_name if name not in self.columns]:
            raise TableError(
                f"The table given to --like has no column {format_names(extra)}. "
                f"Give both tables the same column names, or pass {format_flag('drop', extra[0])}."
            )
        if absent := [name for name in self.columns if name not in by_name]:
            if all(field.unnamed for field in fields):
                raise TableError(
                    "This table has fewer columns than the one given to --like, and no header to "
                    "tell which they are. Add a header."
                )
            notes.append(f"Unlike the table given to --like, this has no {format_names(absent)}.")
        return [self._fit(by_name[name], notes) for name in self.columns if name in by_name]

    def _fit(self, field: Field, notes: list[str]) -> Field:
        column = self.columns[field.name]
        if field.kind == column.kind and field.kind in ("id", "text"):
            return field
        if (field.kind, field.shape) != (column.kind, column.shape):
            raise TableError(
                f"Column {field.name!r} holds {contents(field)}, but {contents(column)} in the "
                "table given to --like. Make them agree."
            )
        if np.can_cast(field.dtype, column.dtype):
            return replace(field, dtype=column.dtype)
        notes.append(
            f"Column {field.name!r} needs {field.dtype} here; it is {column.dtype} in the table "
            "given to --like."
        )
        return field


def contents(column: Field | Column) -> str:
    if column.kind != "number":
        return {"id": "ids", "text": "text", "category": "categories"}[column.kind]
    return f"arrays of shape {column.shape}" if column.shape else "numbers"
