"""Reads new rows as a sealed table's were read, for `seal --like` and for `score`."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from glovebox.errors import TableError
from glovebox.owner.paths import errors_with_path
from glovebox.owner.reading.cell_table import holds_cells
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.reading.values import BooleanFormat
from glovebox.owner.schemas.model import DeclaredField, DeclaredSchema, ValueFormat
from glovebox.sealed.reading import Reading


class ReadingAlike:
    """`options` are those `given`, and the `earlier` table's wherever these leave a choice.

    `table` names that table in messages. The flags do not apply to a `source` with its own types,
    unless it has a `schema`.
    """

    def __init__(
        self, given: ReadingOptions, earlier: Reading, table: str, source: Any, schema: Any
    ) -> None:
        with errors_with_path(source) if isinstance(source, str | os.PathLike) else nullcontext():
            apply = schema is not None or holds_cells(source)
        self._earlier, self._table, self._apply = earlier, table, apply
        self.lacks_schema = earlier.schema and schema is None
        missing = [text for text in earlier.missing if text not in given.missing]
        self._merged = replace(
            given,
            missing=[*given.missing, *missing],
            decimal=given.decimal or earlier.decimal,
            date_order=given.date_order or earlier.date_order,
        )
        self.options = self._merged if apply else given
        flags = [f"--missing {shlex.quote(text)}" for text in missing]
        if earlier.decimal and not given.decimal:
            flags.append(f"--decimal {earlier.decimal}")
        if earlier.date_order and not given.date_order:
            flags.append(f"--date-order {earlier.date_order}")
        taken = f"The cells were read with {' '.join(flags)}, as those of {table} were."
        self.notes = [taken] if flags and apply else []

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """A cell may be refused because of a flag that the owner did not pass this time."""
        try:
            yield
        except TableError as error:
            if not self.notes:
                raise
            raise TableError(f"{error} {self.notes[0]}") from None

    def warnings(self) -> Iterator[str]:
        """What gave the earlier table's cells their values, and went unused for this one."""
        if self._earlier.missing and not self._apply:
            yield (
                f"WARNING: {', '.join(map(repr, self._earlier.missing))} meant a gap in "
                f"{self._table}. This table has types of its own, so such cells are values."
            )
        if self.lacks_schema:
            yield (
                f"WARNING: {self._table} was sealed with a schema that gives formats or "
                "missingValues. Pass it with --schema, so that these cells are read alike."
            )

    def record(self, schema: DeclaredSchema | None) -> Reading:
        """What to keep with the new table."""
        merged = self._merged
        own = schema is not None and any(_has_spellings(f, merged) for f in schema.fields)
        spelled = own or self.lacks_schema
        return Reading(tuple(merged.missing), merged.decimal, merged.date_order, spelled)


def _has_spellings(field: DeclaredField, options: ReadingOptions) -> bool:
    """Whether the field says how its gaps or its values are written."""
    usual: list[ValueFormat | None] = [
        None,
        BooleanFormat(),
        NumberFormat(),
        NumberFormat(whole=True),
    ]
    usual += [TimeFormat(field.temporal)] if field.temporal else []
    is_plain = field.format in usual and set(field.missing) <= {"", *options.missing}
    return field.kind != "dropped" and not is_plain
