"""Sealing a table."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from glovebox.owner import progress
from glovebox.owner.encoders import ColumnEncoder
from glovebox.owner.paths import errors_with_path, refuse_overwriting
from glovebox.owner.public_columns import PublicChoices, choose_encoder
from glovebox.owner.reading import read_table
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import Field, TableSource, changed_while_reading, format_names
from glovebox.owner.reading_alike import ReadingAlike
from glovebox.owner.schema_template import SchemaTemplate
from glovebox.owner.schemas.descriptor import read_schema
from glovebox.owner.schemas.source import DeclaredSource
from glovebox.owner.schemas.spool import BatchSpool
from glovebox.owner.tokenizer import tokenizer_file
from glovebox.owner.tokenizing import TextChoices, in_small_batches
from glovebox.sealed.files import StrPath, atomic_write, read_owner_key, write_with_writeback
from glovebox.sealed.header import Column
from glovebox.sealed.keys import TableKey
from glovebox.sealed.owner_table import OwnerTableWriter
from glovebox.sealed.reading import Reading

_DATE_WORD = re.compile(
    r"(?<![a-z])(date|datum|fecha|dob|born|hired|joined|admitted|created)|date$", re.IGNORECASE
)
# A spreadsheet counts days from 1900, so these are the years from 1919 to 2064.
_SERIAL_DAYS = 7000, 60_000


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
    schema: StrPath | Mapping[str, Any] | None = None,
    like: StrPath | None = None,
    publish_categories: bool = False,
    publish: Sequence[str] = (),
    range: Mapping[str, tuple[Any, Any]] | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    quoting: Literal["standard", "backslash", "none"] | None = None,
    decimal: Literal[".", ","] | None = None,
    date_order: Literal["dmy", "mdy", "ymd"] | None = None,
    missing: Sequence[str] = (),
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    id: Sequence[str] = (),
    drop: Sequence[str] = (),
    text: Sequence[str] = (),
    tokenizer: StrPath | None = None,
    max_tokens: int | None = None,
) -> SealReport:
    """Encrypt a table under the owner's key.

    `source` is the path of a text, xlsx or Parquet file, a pandas DataFrame, a pyarrow Table, or a
    dict of arrays whose first axis is the rows. `schema` is a Table Schema, as a path or a dict.
    It may also be a sealed table, under any key, whose public columns this one then gets.
    `like` names a table sealed under the same key, whose categories and statistics this one takes,
    so that what a grant reveals of this table counts as revealed from that one too. `range` maps
    column names to public (low, high). Each cell of the columns in `text` becomes `max_tokens`
    token ids, by a `tokenizer` that is a model's name on the Hugging Face Hub, its folder or its
    tokenizer.json. The other options are those of `glovebox seal`.

    Raises TableError, and writes nothing, if the table could be read in more than one way, or
    is at odds with its schema.
    """
    options = ReadingOptions.among(locals())
    refuse_overwriting(output, source, key, like, schema, tokenizer_file(tokenizer))
    owner = read_owner_key(key)
    template = SchemaTemplate({}, {}, {}) if like is None else SchemaTemplate.read(like, owner)
    alike = ReadingAlike(options, template.reading, "the table given to --like", source, schema)
    options = alike.options
    declared = None if schema is None else read_schema(schema, options, template.columns.values())
    named = (
        options.text if declared is None else [f.name for f in declared.fields if f.kind == "text"]
    )
    copied = [field.column for field in declared.fields] if declared else []
    texts = TextChoices(named, tokenizer, max_tokens, template.columns, copied)
    is_file = isinstance(source, str | os.PathLike)
    with (
        atomic_write(output, kind="table") as stream,
        errors_with_path(source) if is_file else nullcontext(),
        alike.named_in_errors(),
        closing(BatchSpool(Path(os.path.realpath(output)).parent)) as spool,
    ):
        if declared is None:
            table: TableSource | DeclaredSource = read_table(source, options, template.columns)
        else:
            table = DeclaredSource(source, declared, options, spool, partial=like is not None)
        fields = table.fields if like is None else template.arrange(table.fields, table.notes)
        public = PublicChoices(fields, publish_categories, publish, range or {})
        encoders = [choose_encoder(table, field, template, public, texts) for field in fields]
        table_key, reading = template.new_table_key(owner), alike.record(declared)
        pieces = _encrypt(table, fields, encoders, template, reading, table_key)
        write_with_writeback(stream, pieces)
    columns = tuple(encoder.column for encoder in encoders)
    notes = (
        *alike.notes,
        *alike.warnings(),
        *table.notes,
        *(note for encoder in encoders for note in encoder.notes(table.rows)),
        *_gap_notes(encoders, table.rows),
        *_serial_date_notes(encoders if declared is None else ()),
        *_publishing_notes(columns, template),
    )
    return SealReport(table.rows, columns, notes)


def _encrypt(
    table: TableSource | DeclaredSource,
    fields: Sequence[Field],
    encoders: Sequence[ColumnEncoder],
    template: SchemaTemplate,
    reading: Reading,
    key: TableKey,
) -> Iterator[bytes]:
    columns, names = [e.column for e in encoders], [e.names for e in encoders]
    writer = OwnerTableWriter(
        key, columns, table.rows, names, like=template.encoding_ids, reading=reading
    )
    rows = 0
    yield from writer.start()
    for batch in in_small_batches(table.read(fields), columns):
        rows += len(batch[0])
        if rows > table.rows:
            raise changed_while_reading()
        yield from writer.write([e.encode(cells) for e, cells in zip(encoders, batch, strict=True)])
        progress.report("Sealing", rows, table.rows)
    if rows < table.rows:
        raise changed_while_reading()
    statistics = [template.statistics.get(e.column.name, e.statistics()) for e in encoders]
    yield from writer.finish(np.array(statistics))


def _gap_notes(encoders: Sequence[ColumnEncoder], rows: int) -> Iterator[str]:
    for encoder in encoders:
        if encoder.gaps:
            cells = rows * (
                math.prod(encoder.column.shape) if encoder.column.kind == "number" else 1
            )
            yield f"Column {encoder.column.name!r} lacks {encoder.gaps:,} of its {cells:,} values."


def _serial_date_notes(encoders: Sequence[ColumnEncoder]) -> Iterator[str]:
    for encoder in encoders:
        column = encoder.column
        if column.kind == "number" and not column.temporal and _DATE_WORD.search(column.name):
            mean, deviation = encoder.statistics()
            if _SERIAL_DAYS[0] < mean - deviation and mean + deviation < _SERIAL_DAYS[1]:
                yield (
                    f"Column {column.name!r} is sealed as plain numbers, which look like a "
                    "spreadsheet's count of days. If they are dates, format them as dates there, "
                    "and save the file again."
                )


def _publishing_notes(schema: Sequence[Column], template: SchemaTemplate) -> Iterator[str]:
    secret = {name for name, column in template.columns.items() if not column.category_names}
    if names := [
        column.name for column in schema if column.category_names and column.name in secret
    ]:
        yield (
            f"The published categories of {format_names(names)} are those of the table given to "
            "--like, which kept them secret. They may include names that occur only in its rows."
        )
