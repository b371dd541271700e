"""Reads the table to score: the model's columns in one pass, and what names each row in another."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from glovebox.errors import TableError
from glovebox.owner.reading import typed
from glovebox.owner.reading.cell_table import CellTable, holds_cells, open_cells
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import TableSource, format_flag, format_names
from glovebox.owner.reading.text import TextSource
from glovebox.owner.schemas.descriptor import read_schema
from glovebox.owner.schemas.source import DeclaredSource, loosely
from glovebox.owner.schemas.spool import BatchSpool
from glovebox.owner.scoring.loading import Scorer
from glovebox.sealed.files import StrPath

# How many columns are searched for one that is spelled like a missing one.
_MAX_COMPARED = 2000


class NewTable:
    """`source` has the columns that the scorer reads. `ids` names those to keep beside the scores.

    A text file or a sheet without ids has `line` in their place, as reading it may skip lines.
    """

    def __init__(
        self,
        source: Any,
        scorer: Scorer,
        schema: StrPath | Mapping[str, Any] | None,
        options: ReadingOptions,
        spool: BatchSpool,
    ) -> None:
        self._scorer, self.options = scorer, options
        self._needed = scorer.template.columns
        if dropped := [name for name in options.drop if name in self._needed]:
            raise TableError(f"The scorer reads {format_names(dropped)}. Leave out that --drop.")
        sealed = [c.name for c in scorer.table.columns if c.kind == "id"]
        wanted = [
            name for name in dict.fromkeys([*sealed, *options.id]) if name not in options.drop
        ]
        self._cells: CellTable | None = None
        self.notes: list[str] = []
        self.source: TableSource | DeclaredSource
        if schema is None:
            self.source, self._names = self._inferred(source, wanted)
        else:
            self.source, self._names = self._declared(source, schema, wanted, spool)
        self._require_columns(self._names, options.id)
        self.ids = [name for name in wanted if name in self._names]
        self.has_lines = self._cells is not None and not self.ids
        if absent := [name for name in wanted if name not in self.ids]:
            self.notes.append(f"The table lacks the ids in {format_names(absent)}.")
        if self.has_lines:
            self.notes.append(
                "No column of ids says which row a score is for, so the first column gives the "
                "row's line in the file. To keep a column in its place, pass --id COLUMN."
            )

    def row_names(self) -> Iterator[list[Any]]:
        """Batches of each column of ids, as it is written, or else of the line numbers."""
        places = [self._names.index(name) for name in self.ids]
        if self._cells is not None:
            for batch in self._cells.batches(places):
                yield batch.columns if places else [batch.lines.astype(np.int64)]
        elif places:
            for columns in self._batches(places):
                yield list(map(typed.as_ids, columns, self.ids))

    def _inferred(self, source: Any, ids: Sequence[str]) -> tuple[TableSource, list[str]]:
        if holds_cells(source):
            self._cells = self._open_cells(source)
            names = self._cells.names = self._respelled(self._cells.names, ids)
            self._require_positions(self._cells)
        else:
            names = self._respelled(self._open_typed(source, ids), ids)
        self._require_columns(names)
        self.options.kinds(names, {})  # It refuses a flag that names no column.
        options = replace(self._for_needed(), drop=[n for n in names if n not in self._needed])
        if self._cells is not None:
            return TextSource(self._cells, options, self._needed), names
        return typed.TypedSource(names, self._batches, options, self._needed), names

    def _declared(
        self, source: Any, given: StrPath | Mapping[str, Any], ids: Sequence[str], spool: BatchSpool
    ) -> tuple[DeclaredSource, list[str]]:
        options = self._for_needed()
        schema = read_schema(given, options, self._needed.values())
        kept = {field.name for field in schema.fields if field.kind != "dropped"}
        if lacking := [name for name in self._needed if name not in kept]:
            raise TableError(
                f"The scorer reads {format_names(lacking)}, which the schema lacks or drops. Pass "
                "the schema that the model's table was sealed with."
            )
        fields = [
            f if f.name in self._needed else replace(f, kind="dropped") for f in schema.fields
        ]
        schema = replace(schema, fields=tuple(fields), allows_extra=True, notes=())
        table = DeclaredSource(source, schema, options, spool, partial=True)
        self._cells = table.cell_table
        if self._cells is not None:
            return table, table.names
        self._open_typed(source, ids)
        return table, table.names

    def _for_needed(self) -> ReadingOptions:
        """Without the flags for other columns. One that is kept as ids may be a feature too."""
        categorical, numeric = (
            [name for name in names if name in self._needed]
            for names in (self.options.categorical, self.options.numeric)
        )
        return replace(self.options, categorical=categorical, numeric=numeric, id=())

    def _open_cells(self, path: Any) -> CellTable:
        """As `seal` finds the table. Where its cells leave doubt, the known names settle it."""
        needed = list(self._needed)
        try:
            cells = open_cells(path, self.options)
        except TableError as unclear:
            try:
                cells = open_cells(path, self.options, needed)
            except TableError:
                raise unclear from None
            if cells.unnamed.issuperset(range(len(cells.names))):
                raise
            return cells
        if set(needed) <= set(cells.names) or self.options.header is not None:
            return cells
        try:
            return open_cells(path, self.options, needed) if cells.unnamed else cells
        except TableError:
            return cells

    def _open_typed(self, source: Any, ids: Collection[str]) -> list[str]:
        if isinstance(source, str | os.PathLike):
            names, self._batches = typed.parquet_columns(Path(source))
        else:
            kept = set(map(loosely, [*self._needed, *ids]))
            names, self._batches = typed.memory_columns(source, lambda name: loosely(name) in kept)
        return names

    def _respelled(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        """A name that no column has goes to the only one that differs from it just in case."""
        options, wanted = self.options, dict.fromkeys([*self._needed, *ids])
        taken = {*options.categorical, *options.numeric, *options.drop, *wanted}
        taken.update(column.name for column in self._scorer.table.columns)
        free, absent = [name for name in names if name not in taken], wanted.keys() - set(names)
        counts = Counter(map(loosely, [*free, *absent]))
        meant = {loosely(name): name for name in absent if counts[loosely(name)] == 2}
        found = {name: meant[loosely(name)] for name in free if loosely(name) in meant}
        if found:
            self.notes.append(
                f"Took {format_names(list(found))} for {format_names(list(found.values()))}."
            )
        return [found.get(name, name) for name in names]

    def _require_positions(self, cells: CellTable) -> None:
        """Columns without a header go by position, which a missing column would shift."""
        if len(cells.unnamed) < len(cells.names):
            return
        if not set(self._needed) <= set(cells.names) and not self._by_position():
            raise TableError(
                f"The table has no header, and the scorer reads {format_names(list(self._needed))} "
                "by name. Add a header, or pass --schema to name the columns by position."
            )
        if len(cells.names) < len(self._scorer.table.columns):
            raise TableError(
                "This table has fewer columns than the model's table had, and no header to tell "
                "which they are. Add a header, or an empty column in place of each that is missing."
            )

    def _by_position(self) -> bool:
        return all(name.startswith("column_") for name in self._needed)

    def _require_columns(self, names: Sequence[str], ids: Sequence[str] = ()) -> None:
        present = set(names)
        if missing := [name for name in self._needed if name not in present]:
            others = {n.casefold(): n for n in names[:_MAX_COMPARED] if n not in self._needed}
            close = get_close_matches(missing[0].casefold(), others, 1, 0.8)
            has = f"It has {others[close[0]]!r}" if close else f"It has {format_names(names)}"
            raise TableError(
                f"The table lacks {format_names(missing)}, which the scorer reads. {has}. Add each "
                "missing column, or spell its name as in the model's table."
            )
        if unknown := [name for name in ids if name not in present]:
            raise TableError(
                f"{format_flag('id', unknown[0])} names no column. The table has "
                f"{format_names(names)}."
            )
