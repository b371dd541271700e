"""Sealing a table."""

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from glovebox.errors import TableError
from glovebox.owner import progress
from glovebox.owner.categories import Codebook
from glovebox.owner.paths import errors_with_path, refuse_overwriting
from glovebox.owner.reading import read_table
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import (
    Field,
    TableSource,
    changed_while_reading,
    fits_float64_exactly,
    format_names,
)
from glovebox.owner.schema_template import SchemaTemplate
from glovebox.owner.statistics import Moments
from glovebox.sealed.files import StrPath, atomic_write, read_owner_key, write_with_writeback
from glovebox.sealed.header import Column
from glovebox.sealed.keys import TableKey
from glovebox.sealed.owner_table import OwnerTableWriter


@dataclass(frozen=True)
class SealReport:
    """What `seal` wrote. `notes` are for the owner alone: each choice made while reading."""

    rows: int
    schema: tuple[Column, ...]
    notes: tuple[str, ...]


def seal(
    source: Any,
    key: StrPath,
    output: StrPath,
    *,
    like: StrPath | None = None,
    publish_categories: bool = False,
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    quoting: Literal["standard", "backslash", "none"] | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy"] | None = None,
    missing: Sequence[str] = (),
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    id: Sequence[str] = (),
    drop: Sequence[str] = (),
) -> SealReport:
    """Encrypt a table under the owner's key.

    `source` is the path of a text, xlsx or Parquet file, a pandas DataFrame, a pyarrow Table, or a
    dict of arrays whose first axis is the rows. `like` names a table sealed under the same key,
    whose categories and statistics this one takes, so that what a grant reveals of this table
    counts as revealed from that one too. The other options are those of `glovebox seal`.

    Raises TableError, and writes nothing, if the table could be read in more than one way.
    """
    options = ReadingOptions(
        sheet=sheet,
        separator=separator,
        encoding=encoding,
        header=header,
        skip_rows=skip_rows,
        skip_footer=skip_footer,
        quoting=quoting,
        decimal=decimal,
        date_order=date_order,
        missing=missing,
        categorical=categorical,
        numeric=numeric,
        id=id,
        drop=drop,
    )
    refuse_overwriting(output, source, key, like)
    owner = read_owner_key(key)
    template = SchemaTemplate({}, {}, {}) if like is None else SchemaTemplate.read(like, owner)
    is_file = isinstance(source, str | os.PathLike)
    with (
        atomic_write(output, kind="table") as stream,
        errors_with_path(source) if is_file else nullcontext(),
    ):
        table = read_table(source, options, template.columns)
        fields = table.fields if like is None else template.arrange(table.fields, table.notes)
        codebooks = _codebooks(table, fields, template)
        schema = tuple(_column(f, codebooks.get(f.name), publish_categories) for f in fields)
        pieces = _encrypt(table, fields, schema, codebooks, template, template.new_table_key(owner))
        write_with_writeback(stream, pieces)
    notes = (
        *table.notes,
        *_category_notes(codebooks, table.rows),
        *_publishing_notes(schema, template),
    )
    return SealReport(table.rows, schema, notes)


def _codebooks(
    table: TableSource, fields: Sequence[Field], template: SchemaTemplate
) -> dict[str, Codebook]:
    codebooks = {}
    for field in (field for field in fields if field.kind == "category"):
        known, texts = template.category_names.get(field.name), table.distinct(field)
        names = table.category_names_of(texts, known).to_pylist()
        codebooks[field.name] = Codebook(dict(zip(texts.to_pylist(), names, strict=True)), known)
    return codebooks


def _column(field: Field, codebook: Codebook | None, publish: bool) -> Column:
    if codebook is None:
        return Column(field.name, "number", field.dtype, field.shape)
    names = codebook.names if publish else None
    return Column(field.name, "category", "int32", (), len(codebook.names), names)


def _encrypt(
    table: TableSource,
    fields: Sequence[Field],
    schema: Sequence[Column],
    codebooks: dict[str, Codebook],
    template: SchemaTemplate,
    key: TableKey,
) -> Iterator[bytes]:
    names = tuple(codebooks[f.name].names if f.name in codebooks else None for f in fields)
    writer = OwnerTableWriter(key, schema, table.rows, names, like=template.encoding_ids)
    moments, rows = [Moments() for _ in fields], 0
    yield from writer.start()
    for batch in table.read(fields):
        rows += len(batch[0])
        if rows > table.rows:
            raise changed_while_reading()
        arrays = []
        for field, values, moment in zip(fields, batch, moments, strict=True):
            if field.name in codebooks:
                arrays.append(codebooks[field.name].encode(values))
            else:
                arrays.append(_widen(values, field))
                moment.add(values)
        yield from writer.write(arrays)
        progress.report("Sealing", rows, table.rows)
    if rows < table.rows:
        raise changed_while_reading()
    statistics = [
        template.statistics.get(field.name, (moment.mean, moment.std))
        for field, moment in zip(fields, moments, strict=True)
    ]
    yield from writer.finish(np.array(statistics))


def _widen(values: np.ndarray, field: Field) -> np.ndarray:
    if values.dtype == np.int64 and field.dtype == "float64" and not fits_float64_exactly(values):
        raise TableError(
            f"Column {field.name!r} is float64 in the table given to --like, which would round "
            "its whole numbers above 2^53. Seal both tables with --categorical for that column."
        )
    return values.astype(field.dtype, copy=False)


def _category_notes(codebooks: dict[str, Codebook], rows: int) -> Iterator[str]:
    for name, codebook in codebooks.items():
        if codebook.dropped_full_stops:
            yield f"Column {name!r}: the full stop after each value was dropped, to match --like."
        elif codebook.unseen_cells == rows:
            yield (
                f"WARNING: no value of column {name!r} occurs in the table given to --like, so all "
                "get code -1 and a model can use none. Check that both files spell them alike."
            )
        elif codebook.unseen_cells:
            yield (
                f"Column {name!r}: {codebook.unseen_cells:,} of {rows:,} rows get code -1, for "
                f"categories ({codebook.unseen_names:,}) that the table given to --like lacks."
            )
        elif len(codebook.names) == rows > 20:
            yield f"Column {name!r} differs in every row, as ids and free text do."


def _publishing_notes(schema: Sequence[Column], template: SchemaTemplate) -> Iterator[str]:
    secret = {name for name, column in template.columns.items() if not column.category_names}
    if names := [
        column.name for column in schema if column.category_names and column.name in secret
    ]:
        yield (
            f"The published categories of {format_names(names)} are those of the table given to "
            "--like, which kept them secret. They may include names that occur only in its rows."
        )
