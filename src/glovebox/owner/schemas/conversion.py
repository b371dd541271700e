"""From a batch of one column, as text or as typed values, to what its field declares."""

import re
import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glovebox.errors import TableError
from glovebox.owner.reading import typed
from glovebox.owner.reading.cells import PADDING, composed, trim
from glovebox.owner.reading.numbers import NumberFormat
from glovebox.owner.reading.shapes import is_in
from glovebox.owner.reading.source import MAX_EXACT_FLOAT
from glovebox.owner.reading.times import TimeFormat
from glovebox.owner.reading.values import BooleanFormat, Converted
from glovebox.owner.schemas.model import DeclaredField
from glovebox.owner.writing import escape_formulas
from glovebox.sealed.table import UNSEEN

_DAY = 86_400


def parse_cells(field: DeclaredField, cells: pa.Array, missing: Collection[str]) -> Converted:
    """Trimmed text as values. A date or time in ISO 8601 fits whatever the field's format.

    That is how a workbook gives those that it stores as such.
    """
    format = field.format
    assert format is not None
    found = format.convert(cells, missing)
    if isinstance(format, TimeFormat) and found.misfits.any():
        iso = TimeFormat("datetime" if format.temporal == "date" else format.temporal)
        if format != iso and not re.search("%Y.*%d.*%m", format.pattern):
            found = retry(found, cells, iso)
    return _without_fractions(field, found)


def retry(found: Converted, cells: pa.Array, format: NumberFormat | TimeFormat) -> Converted:
    """`found`, with its misfits read in another format."""
    again = format.convert(cells.filter(found.misfits), ())
    values, misfits = found.values.copy(), found.misfits.copy()
    values[found.misfits], misfits[found.misfits] = again.values, again.misfits
    return Converted(values, found.missing, misfits)


def _without_fractions(field: DeclaredField, found: Converted) -> Converted:
    """A date with a time of day is a misfit, and so is a month with a later day than the first."""
    if field.temporal != "date":
        return found
    days, rest = np.divmod(np.where(found.missing | found.misfits, 0, found.values), _DAY)
    late = rest != 0
    if field.type == "yearmonth":
        dates = days.astype(np.int64).astype("M8[D]")
        late |= dates != dates.astype("M8[M]")
    return Converted(found.values, found.missing, found.misfits | late)


def is_text(values: Any) -> bool:
    kind = getattr(values, "type", pa.null())
    return typed.is_text(kind.value_type if pa.types.is_dictionary(kind) else kind)


def from_typed(field: DeclaredField, values: Any) -> Converted:
    """Numbers, booleans or times that a table stores as such."""
    if isinstance(values, pa.DictionaryArray):
        values = values.dictionary_decode()
    numbers = typed.as_numbers(values, field.name)
    if numbers.shape[1:] != field.shape:
        raise TableError(
            f"Column {field.name!r} has shape {numbers.shape[1:]} in each row, but {field.shape} "
            "in the schema. Make them agree."
        )
    stored = getattr(values, "type", pa.null())
    # A time is no plain number, nor the reverse, but dates and datetimes stand for each other.
    meanings = {typed.temporal_kind(stored), field.temporal}
    fits = np.full(numbers.shape, len(meanings) == 1 or meanings == {"date", "datetime"})
    if field.temporal == "time" and "duration" in meanings:  # NumPy has no times of day.
        fits = (numbers >= 0) & (numbers < _DAY)
    missing = np.isnan(numbers)
    if not field.temporal:
        missing |= is_spelled(numbers, field.missing)
    if isinstance(field.format, BooleanFormat) and numbers.dtype != bool and stored != pa.bool_():
        true, false = _spelled_numbers(field.format.true), _spelled_numbers(field.format.false)
        fits &= np.isin(numbers, [*true, *false])
        numbers = np.isin(numbers, true)
    elif field.shape and not field.dtype.startswith("float"):
        with np.errstate(invalid="ignore"):
            fits &= numbers.astype(field.dtype) == numbers
    elif getattr(field.format, "whole", False) and numbers.dtype.kind == "f":
        fits &= (np.floor(numbers) == numbers) & (abs(numbers) <= MAX_EXACT_FLOAT)
        numbers = np.where(fits, numbers, 0).astype(np.int64)
    return _without_fractions(field, Converted(numbers, missing, ~fits & ~missing))


def is_spelled(numbers: np.ndarray, texts: Collection[str]) -> np.ndarray:
    """Which of the numbers one of the texts stands for."""
    marks = _spelled_numbers(texts)
    with np.errstate(over="ignore"):  # -9.9 in float32 is not -9.9 in float64.
        return np.isin(numbers, marks.astype(np.result_type(numbers.dtype, np.float32)))


def _spelled_numbers(texts: Collection[str]) -> np.ndarray:
    numbers = NumberFormat().convert(pa.array(texts, pa.string()), ()).values
    return np.asarray(numbers[~np.isnan(numbers)])


def typed_texts(field: DeclaredField, values: Any) -> pa.Array:
    """The ids, texts or category names of a typed table."""
    if field.kind == "id":
        return typed.as_ids(values, field.name)
    if field.kind == "text":
        return typed.as_free_text(values, field.name)
    return typed.as_declared_texts(values, field.name)


def tidied(text: str) -> str:
    """As a text file's cell is read."""
    return unicodedata.normalize("NFC", text.strip(PADDING))


def to_dtype(field: DeclaredField, found: Converted) -> Converted:
    """In the field's dtype, with NaN for no value. A whole number that it would round misfits."""
    values, misfits = found.values, found.misfits
    if values.dtype == np.int64 and field.dtype == "float64" and field.type != "number":
        rounded = (values > MAX_EXACT_FLOAT) | (values < -MAX_EXACT_FLOAT)
        misfits = misfits | (rounded & ~found.missing)
    if field.dtype.startswith("int") and values.dtype != field.dtype:
        with np.errstate(invalid="ignore"):
            misfits = misfits | ((values.astype(field.dtype) != values) & ~found.missing)
    if (absent := found.missing | misfits).any():
        values = np.where(absent, np.nan if field.dtype.startswith("float") else 0, values)
    with np.errstate(over="ignore"):
        return Converted(values.astype(field.dtype, copy=False), found.missing, misfits)


class CategoryCodes:
    """Gives each cell the place of its name among a field's declared categories."""

    def __init__(self, field: DeclaredField) -> None:
        assert field.categories is not None
        self._field, self._count = field, len(field.categories)
        names = pa.array(field.categories, pa.string())
        missing = pa.array(field.missing, pa.string())
        # As `open` and `mock` write the names that a spreadsheet would take for formulas.
        escaped = pa.array(list(map(escape_formulas, field.categories)), pa.string())
        # Of two equal spellings, the first counts. So an exact match beats a tidied one.
        others = composed(trim(pa.concat_arrays([names, escaped])))
        self._spellings = pa.concat_arrays([names, missing, others])
        places = np.arange(self._count, dtype=np.int32)
        gaps = [self._count] * len(missing)
        self._codes = np.r_[places, gaps, places, places, UNSEEN].astype(np.int32)

    def of_texts(self, cells: pa.Array) -> Converted:
        codes = self._look_up(cells)
        if (unknown := codes == UNSEEN).any():
            encoded = cells.filter(unknown).dictionary_encode()
            tidy = composed(trim(encoded.dictionary))
            codes[unknown] = self._look_up(tidy)[encoded.indices.to_numpy()]
        return self._converted(codes)

    def of_integers(self, found: Converted) -> Converted:
        codes = self._look_up(pa.array(found.values.astype(np.int64)).cast(pa.string()))
        codes[found.misfits], codes[found.missing] = UNSEEN, self._count
        return self._converted(codes)

    def _look_up(self, cells: pa.Array) -> np.ndarray:
        places = pc.index_in(cells, self._spellings).fill_null(len(self._spellings))
        return np.asarray(self._codes.take(places.to_numpy()))

    def _converted(self, codes: np.ndarray) -> Converted:
        missing, misfits = codes == self._count, codes == UNSEEN
        if self._field.required:
            codes[missing] = UNSEEN
        return Converted(codes, missing, misfits)


def blank_missing(cells: pa.Array, missing: Collection[str]) -> tuple[pa.Array, np.ndarray]:
    """Text with "" for each missing value, and which those are."""
    mask = is_in(cells, missing)
    return pc.if_else(mask, "", cells) if mask.any() else cells, mask
