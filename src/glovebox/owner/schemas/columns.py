"""One column under its field: converts its batches, and keeps count of what the owner is told."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from glovebox.errors import TableError
from glovebox.owner.reading import typed
from glovebox.owner.reading.cells import trim
from glovebox.owner.reading.doubts import CellCount, Doubt, MixedUnits, RespelledGaps, UnclearYears
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.shapes import is_in
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.reading.values import Converted
from glovebox.owner.schemas import conversion
from glovebox.owner.schemas.misfits import SAMPLE_SIZE, explain
from glovebox.owner.schemas.model import UNIT, DeclaredField


class DeclaredColumn:
    """`is_text` is set for a text file or a sheet. A sheet also gives its decimal mark."""

    def __init__(self, field: DeclaredField, is_text: bool, sheet_mark: str | None = None) -> None:
        format = field.format
        if isinstance(format, NumberFormat) and sheet_mark and sheet_mark != format.decimal:
            if sheet_mark in format.group:
                raise TableError(
                    f"A sheet has one decimal mark, here {sheet_mark!r}, but that is the groupChar "
                    f"of {field.name!r}. Give all fields the same marks."
                )
            field = replace(field, format=replace(format, decimal=sheet_mark))
        self.field, self._is_typed, self._sheet_mark = field, not is_text, sheet_mark
        self._place = "line" if is_text else "row"
        self._codes = None if field.categories is None else conversion.CategoryCodes(field)
        self._gaps, self._misfits, self._outside = CellCount(), CellCount(), CellCount()
        self._cells, self._sample = 0, list[str]()
        self._doubts = list(_doubts(field))

    def convert(self, values: Any, lines: np.ndarray) -> Any:
        """Numbers, codes of declared categories, or else the cells' texts."""
        field = self.field
        if field.format or field.shape:
            if self._is_typed and conversion.is_text(values):
                values = trim(typed.as_texts(values, field.name))
            found = self._values(values, lines)
        else:
            values = conversion.typed_texts(field, values) if self._is_typed else values
            if self._codes is None:
                return self._texts(values, lines)
            found = self._codes.of_texts(values)
        self._cells += found.values.size
        self._gaps.add(found.missing, lines)
        self._misfits.add(found.misfits, lines)
        if self._misfits.count and len(self._sample) < SAMPLE_SIZE and conversion.is_text(values):
            self._sample += values.take(np.flatnonzero(found.misfits)[:SAMPLE_SIZE]).to_pylist()
        if field.limits:
            self._outside.add(field.limits.outside(found.values), lines)
        return found.values

    def _texts(self, cells: pa.Array, lines: np.ndarray) -> pa.Array:
        if self.field.kind in ("id", "text"):
            cells, missing = conversion.blank_missing(cells, self.field.missing)
        else:
            cells = cells.dictionary_encode()
            missing = is_in(cells.dictionary, self.field.missing)[cells.indices.to_numpy()]
        self._gaps.add(missing, lines)
        return cells

    def _values(self, values: Any, lines: np.ndarray) -> Converted:
        field = self.field
        if not conversion.is_text(values):
            found = conversion.from_typed(field, values)
        elif field.shape:
            raise TableError(
                f"Column {field.name!r} holds text, and its field an array. Give each element a "
                "column of its own, or save the table as Parquet."
            )
        else:
            found = conversion.parse_cells(field, values, field.missing)
            for doubt in self._doubts:
                doubt.add(values, found, lines)
        if self._sheet_mark and field.temporal in ("time", "duration"):
            # A sheet gives those that it stores as such in seconds.
            found = conversion.retry(found, values, NumberFormat(self._sheet_mark))
        return self._codes.of_integers(found) if self._codes else conversion.to_dtype(field, found)

    def refusal(self) -> str | None:
        """Why the column cannot be sealed, once all of it has been converted."""
        field, misfits = self.field, self._misfits
        if misfits.count and 2 * misfits.count > self._cells - self._gaps.count:
            return f"{self._misfit_count()} That is most of its values. {self._cause()}"
        if field.kind != "number" or field.dtype.startswith("float"):
            return None
        remedy = "Or read them as gaps: take required out of its constraints."
        remedy = "Or read them as gaps, in a float dtype." if field.shape else remedy
        remedy = "The table given to --schema holds no gap there." if field.column else remedy
        if misfits.count:
            return f"{self._misfit_count()} {self._cause()} {remedy}"
        return f"{self._gap_count()} Fill them in. {remedy}" if self._gaps.count else None

    def notes(self) -> Iterator[str]:
        field = self.field
        fate = "given code -1" if self._codes else "read as missing"
        if self._misfits.count:
            yield f"{self._misfit_count()} Such cells are {fate}. {self._cause()}"
        if field.required and self._gaps.count:
            yield f"{self._gap_count()} Such cells are {fate}."
        if self._outside.count:
            yield (
                f"Column {field.name!r}: {self._outside.describe(self._place)} broke its limits. "
                "Such values are kept as they are."
            )
        for doubt in self._doubts:
            yield from (f"Column {field.name!r}: {note}" for note in doubt.notes(self._place))

    def _misfit_count(self) -> str:
        what = "categories" if self._codes else f"type, {self.field.type}"
        cells = self._misfits.describe(self._place)
        return f"Column {self.field.name!r}: {cells} did not fit its {what}."

    def _gap_count(self) -> str:
        cells = self._gaps.describe(self._place)
        return f"Column {self.field.name!r} is required, but {cells} had no value."

    def _cause(self) -> str:
        return explain(self.field, self._sample)


def _doubts(field: DeclaredField) -> Iterator[Doubt]:
    format = field.format
    if isinstance(format, NumberFormat | TimeFormat) and field.kind == "number":
        yield RespelledGaps(format, field.missing, "list that spelling in missingValues too")
    if isinstance(format, NumberFormat) and not format.bare and format.unit is None:
        yield MixedUnits(f"name one in {UNIT}, so that the others are read as missing")
    if isinstance(format, TimeFormat) and field.temporal in ("date", "datetime"):
        yield UnclearYears(format)
