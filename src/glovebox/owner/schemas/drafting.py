"""Drafting a schema from a table, for its owner to edit."""

import json
import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from glovebox.owner import progress
from glovebox.owner.paths import errors_with_path, refuse_overwriting
from glovebox.owner.reading import read_table
from glovebox.owner.reading.cell_table import holds_cells, open_cells
from glovebox.owner.reading.cells import MISSING, PADDING
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import TableSource, format_names
from glovebox.owner.reading.text import TextSource
from glovebox.owner.schemas import model
from glovebox.owner.schemas.draft_fields import MAX_LISTED, RARE, FieldDraft
from glovebox.owner.schemas.draft_formats import standard_formats
from glovebox.sealed.files import StrPath, atomic_write


@dataclass(frozen=True)
class SchemaReport:
    """What `schema` wrote, as parsed JSON. `notes` say what was taken from the data."""

    rows: int
    schema: dict[str, Any]
    notes: tuple[str, ...]


def schema(source: Any, output: StrPath, **reading: Any) -> SchemaReport:
    """Write a draft Table Schema for `seal(..., schema=output)`, readable by the owner alone.

    `source` and the options for reading it are those of `seal`. The draft's categories and ranges
    come from the cells, and sealing with it makes them public, so read and edit it first.

    Raises TableError, and writes nothing, if the table could be read in more than one way.
    """
    options = ReadingOptions(**reading)
    refuse_overwriting(output, source)
    with (
        atomic_write(output, private=True) as stream,
        errors_with_path(source) if isinstance(source, str | os.PathLike) else nullcontext(),
    ):
        report = _draft(source, options)
        stream.write(json.dumps(report.schema, indent=2, ensure_ascii=False).encode() + b"\n")
    return report


def _draft(source: Any, options: ReadingOptions) -> SchemaReport:
    table: TableSource
    if holds_cells(source):
        cells = open_cells(source, options)
        table = text = TextSource(cells, options, {})
        given = (text.strip(PADDING) for text in options.missing)
        missing = list(dict.fromkeys([*MISSING, "NA", *given]))
        formats, names = standard_formats(cells, text), cells.names
    else:
        table, missing, formats = read_table(source, options, {}), [""], {}
        names = [*(field.name for field in table.fields), *options.drop]
    drafts = [
        FieldDraft(
            table, field, formats.get(field.name), missing, field.name in options.categorical
        )
        for field in table.fields
    ]
    rows = 0
    for batch in table.read(table.fields):
        for draft, values in zip(drafts, batch, strict=True):
            draft.add(values)
        progress.report("Finding the ranges", rows := rows + len(batch[0]), table.rows)
    fields = {name: {"name": name, "type": "string", model.ROLE: "drop"} for name in options.drop}
    fields |= {draft.name: draft.descriptor() for draft in drafts}
    listed = [fields[name] for name in dict.fromkeys(names) if name in fields]
    notes = (*table.notes, *_notes(drafts, listed))
    return SchemaReport(table.rows, {"fields": listed, "missingValues": missing}, notes)


def _notes(drafts: list[FieldDraft], fields: list[dict[str, Any]]) -> Iterator[str]:
    def having(part: str) -> list[str]:
        return [field["name"] for field in fields if part in field.get(model.FROM_DATA, ())]

    yield "Every type and format was inferred from the data. Check them."
    if names := having("categories"):
        yield (
            f"The categories of {format_names(names)} were taken from the data. Sealing makes them "
            "public, which shows that some row has each. List all that could occur instead."
        )
    for draft in drafts:
        if draft.rare:
            yield (
                f"Column {draft.name!r} has categories that occur in fewer than {RARE} rows: "
                f"{draft.rare:,}. Their names may point to people."
            )
    if names := having("minimum"):
        yield (
            f"The ranges of {format_names(names)} were taken from the data, and rounded outwards. "
            "Sealing makes them public. Write the limits that could occur instead."
        )
    if names := having("maxLength"):
        yield f"The maxLength of {format_names(names)} was taken from the data, and rounded up."
    if names := having("required"):
        yield f"To keep whole numbers above 2^53, these are required: {format_names(names)}."
    if names := [draft.name for draft in drafts if draft.unlisted]:
        yield (
            f"No categories are listed for {format_names(names)}: there are over {MAX_LISTED:,}, "
            "or most rows differ. Pass --id, --text or --drop for each, or --categorical to list "
            "them."
        )
