"""Tables that have types of their own: Parquet, pyarrow, pandas and dicts of arrays."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from glovebox.errors import TableError
from glovebox.owner.reading import limits, pandas_types
from glovebox.owner.reading.cells import trim
from glovebox.owner.reading.distinct import DistinctTexts
from glovebox.owner.reading.options import ReadingOptions
from glovebox.owner.reading.source import (
    MAX_EXACT_FLOAT,
    Field,
    fits_float64_exactly,
    format_flag,
    format_names,
)
from glovebox.sealed.header import Column

_BATCH_BYTES = 1 << 23
_PARQUET_BATCH_ROWS = 1 << 14
# A batch has fewer rows if its strings would take more than this.
_PARQUET_STRING_BYTES = 1 << 24
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

# Given the indices of some columns, yields batches of them, as NumPy or pyarrow arrays.
Batches = Callable[[Sequence[int]], Iterator[list[Any]]]


class TypedSource:
    """Numbers keep their dtype, widened to one that can be sealed. Strings become categories."""

    def __init__(
        self,
        names: Sequence[str],
        batches: Batches,
        options: ReadingOptions,
        like: Mapping[str, Column],
    ) -> None:
        options.refuse_text_options()
        check_names(names)
        kinds = options.kinds(names, like)
        self._batches = batches
        self.rows, self.notes = 0, list[str]()
        kept = [index for index, name in enumerate(names) if kinds.get(name) != "dropped"]
        if not kept:
            raise TableError("--drop leaves no column. Keep at least one.")
        inferences = [_DtypeInference(i, names[i], kinds.get(names[i])) for i in kept]
        for batch in batches(kept):
            self.rows += len(batch[0])
            for inference, values in zip(inferences, batch, strict=True):
                inference.add(values)
        if not self.rows:
            raise TableError("There are no rows. A table needs at least one.")
        self.fields = [inference.field(self.notes) for inference in inferences]
        self._texts = {i: inference.texts for i, inference in zip(kept, inferences, strict=True)}

    def read(self, fields: Sequence[Field]) -> Iterator[list[Any]]:
        for batch in self._batches([field.index for field in fields]):
            yield [_convert(values, field) for values, field in zip(batch, fields, strict=True)]

    def distinct(self, field: Field) -> pa.Array:
        return self._texts[field.index].array()

    def category_names_of(
        self, texts: pa.Array, known: Sequence[str] | pa.Array | None
    ) -> pa.Array:
        return texts


def check_names(names: Sequence[str]) -> None:
    limits.check_columns(len(names))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise TableError(f"More than one column is named {format_names(repeated)}. Rename them.")
    if not names or not all(names):
        raise TableError("A table needs at least one column, and a name for each.")


def from_parquet(path: Path, options: ReadingOptions, like: Mapping[str, Column]) -> TypedSource:
    return TypedSource(*parquet_columns(path), options, like)


def parquet_columns(path: Path) -> tuple[list[str], Batches]:
    @contextmanager
    def opened() -> Iterator[pq.ParquetFile]:
        try:
            # In nanoseconds, the times that Spark and Impala write would wrap round after 2262.
            with pq.ParquetFile(
                path, page_checksum_verification=True, coerce_int96_timestamp_unit="us"
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise TableError(
                f"The Parquet file cannot be read ({error}). Get a fresh copy."
            ) from None

    with opened() as file:
        schema, rows = file.schema_arrow, file.metadata.num_rows
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        unpacked = sum(group.total_byte_size for group in groups)
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        strings = sum(c.total_uncompressed_size for c in chunks if c.physical_type == "BYTE_ARRAY")
    step = min(_PARQUET_BATCH_ROWS, max(1, _PARQUET_STRING_BYTES * rows // max(1, strings)))
    remedy = "If you trust it, save it without compression."
    limits.check_unpacked(unpacked, path.stat().st_size, remedy)
    stored = [schema.field(position) for position in pandas_types.data_columns(schema)]
    names, decoders = [field.name for field in stored], list(map(pandas_types.decoder, stored))
    if index := pandas_types.range_index(schema, rows):
        names.append(index[0])

    def batches(indices: Sequence[int]) -> Iterator[list[Any]]:
        wanted, done = [names[i] for i in indices if i < len(stored)], 0
        with opened() as file:
            for batch in file.iter_batches(step, columns=wanted):
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                part = index[1][done : done + len(batch)] if index else range(0)
                done += len(batch)
                yield [
                    decoders[i](columns[names[i]]) if i < len(stored) else _integers(part)
                    for i in indices
                ]

    return names, batches


def _integers(values: range) -> np.ndarray:
    return np.arange(values.start, values.stop, values.step, dtype=np.int64)


def from_memory(table: Any, options: ReadingOptions, like: Mapping[str, Column]) -> TypedSource:
    return TypedSource(*memory_columns(table, lambda name: name not in options.drop), options, like)


def memory_columns(table: Any, is_kept: Callable[[str], bool]) -> tuple[list[str], Batches]:
    if isinstance(table, pa.Table | pa.RecordBatch):
        items = [
            (table.field(i).name, table.column(i)) for i in pandas_types.data_columns(table.schema)
        ]
        if index := pandas_types.range_index(table.schema, len(table)):
            items.append((index[0], _integers(index[1])))
    elif isinstance(table, Mapping):
        items = list(table.items())
    elif hasattr(table, "iloc") and hasattr(table, "columns"):
        levels = [name for name in table.index.names if name is not None and name not in table]
        items = [(name, table.index.get_level_values(name)) for name in levels]
        items += table.items()
    else:
        raise TableError(
            f"A {type(table).__name__} cannot be read. Give a path, a DataFrame, a pyarrow "
            "Table or a dict of arrays."
        )
    names = [str(name) for name, _ in items]
    arrays = {
        index: _as_array(values, names[index])
        for index, (_, values) in enumerate(items)
        if is_kept(names[index])
    }
    first = min(arrays, default=0)
    for position, array in arrays.items():
        if len(array) != len(arrays[first]):
            raise TableError(
                f"Column {names[position]!r} has {len(array):,} rows, but {names[first]!r} has "
                f"{len(arrays[first]):,}. Give every column the same length."
            )

    def batches(indices: Sequence[int]) -> Iterator[list[Any]]:
        rows = len(arrays[first])
        step = max(1, _BATCH_BYTES * rows // max(1, sum(arrays[i].nbytes for i in indices)))
        for start in range(0, rows, step):
            parts = [arrays[index][start : start + step] for index in indices]
            yield [p.combine_chunks() if isinstance(p, pa.ChunkedArray) else p for p in parts]

    return names, batches


def _as_array(values: Any, name: str) -> Any:
    """A NumPy array of plain numbers, or else a pyarrow array."""
    array = _from_python(values, name)
    if pandas_types.has_extension(getattr(array, "type", None)):
        whole = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        return pandas_types.decoder(pa.field(name, array.type))(whole)
    return array


def _from_python(values: Any, name: str) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        if isinstance(values, np.ma.MaskedArray):
            return pa.array(values)
        # NumPy would round a list's large integers, and turn its numbers into text beside a word.
        if isinstance(values, list | tuple) or hasattr(values, "isna"):
            first = next(iter(values), None)
            if not (isinstance(first, np.ndarray) and first.ndim > 1):
                return pa.array(values, from_pandas=True)
            values = np.stack(list(values))  # pyarrow takes arrays of one axis only.
        array = np.asarray(values)
        if array.ndim and array.dtype.kind in "biuf":
            return array
        if array.ndim == 1:
            plain = array.astype(object) if array.dtype.kind in "TU" else array
            return pa.array(plain, from_pandas=True)
    except (pa.ArrowException, ValueError, TypeError, OverflowError):
        pass
    raise TableError(
        f"Column {name!r} must have one value for each row, all numbers of at most 64 bits, all "
        "arrays of one shape, all dates or all strings. Convert it to one of these."
    )


class _DtypeInference:
    """Finds the one dtype that holds every batch of a column."""

    def __init__(self, index: int, name: str, kind: str | None) -> None:
        self._index, self._name = index, name
        self._kind, self._is_category = kind, kind == "category"
        # The names of an ordered categorical, as keys.
        self._order: dict[str, None] = {}
        self.texts = DistinctTexts()
        self._dtypes: set[np.dtype] = set()
        self._shapes: set[tuple[int, ...]] = set()
        self._exact, self._type = True, pa.null()

    def add(self, values: Any) -> None:
        if self._kind in ("id", "text"):
            return
        kind = getattr(values, "type", pa.null())
        self._is_category |= pa.types.is_dictionary(kind) or is_text(kind)
        if pa.types.is_dictionary(kind) and kind.ordered:
            self._order |= dict.fromkeys(as_texts(values.dictionary, self._name).to_pylist())
        if not len(values):
            return
        if self._is_category:
            self.texts.add(as_texts(values, self._name).unique())
            return
        self._type = kind
        numbers = as_numbers(values, self._name)
        self._dtypes.add(numbers.dtype)
        self._shapes.add(numbers.shape[1:])
        self._exact &= numbers.dtype != np.int64 or fits_float64_exactly(numbers)

    def field(self, notes: list[str]) -> Field:
        if self._kind == "id":
            return Field(self._index, self._name, "id")
        if self._kind == "text":
            return Field(self._index, self._name, "text")
        if self._is_category:
            return Field(self._index, self._name, "category", order=tuple(self._order) or None)
        shape, *other_shapes = self._shapes
        if other_shapes or 0 in shape:
            raise _ragged_error(self._name)
        dtype = np.result_type(*self._dtypes)
        if dtype.kind == "f" and not self._exact:
            raise _precision_error(self._name)
        if temporal := temporal_kind(self._type):
            notes.append(f"Column {self._name!r} has times, read as seconds (since 1970, UTC).")
        return Field(self._index, self._name, "number", dtype.name, shape, temporal=temporal)


def temporal_kind(kind: pa.DataType) -> Literal["date", "datetime", "time", "duration"] | None:
    if pa.types.is_date(kind):
        return "date"
    if pa.types.is_timestamp(kind):
        return "datetime"
    if pa.types.is_time(kind):
        return "time"
    return "duration" if pa.types.is_duration(kind) else None


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _convert(values: Any, field: Field) -> Any:
    if field.kind == "number":
        return as_numbers(values, field.name)
    convert = {"category": as_texts, "id": as_ids, "text": as_free_text}[field.kind]
    return convert(values, field.name)


def as_texts(values: Any, name: str) -> pa.Array:
    try:
        cells = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
        return cells.cast(pa.string()).fill_null("")
    except pa.ArrowException:
        raise TableError(
            f"Column {name!r} cannot be written as text, so it cannot hold categories or ids, "
            "nor be tokenized."
        ) from None


def as_declared_texts(values: Any, name: str) -> pa.Array:
    """Texts that each depend on their own cell alone."""
    texts = as_texts(values, name)
    if getattr(values, "type", None) == pa.float64() or getattr(values, "dtype", None) == "f8":
        # One gap makes pandas hold whole numbers as floats, which must not respell the others.
        floats = np.asarray(values)
        whole = (np.floor(floats) == floats) & (abs(floats) <= MAX_EXACT_FLOAT)
        digits = pa.array(np.where(whole, floats, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(whole, digits, texts)
    return texts


def as_free_text(values: Any, name: str) -> pa.Array:
    """Texts as a text file would have them, so that they get the same tokens."""
    return trim(pc.replace_substring_regex(as_declared_texts(values, name), "\r\n?", "\n"))


def as_ids(values: Any, name: str) -> pa.Array:
    """Ids as a text file would have them, so that their hashes match that file's."""
    kind = values.type if isinstance(values, pa.Array) else None
    if kind is not None and getattr(kind, "extension_name", "") == "arrow.uuid":
        return pa.array([str(id or "") for id in values.to_pylist()], pa.string())
    is_float = pa.types.is_floating(kind) if kind is not None else values.dtype.kind == "f"
    if is_float and getattr(values, "ndim", 1) == 1:
        # pandas makes floats of whole numbers that have a gap.
        floats = np.asarray(values)
        whole = np.nan_to_num(floats)
        if (abs(whole) > 2.0 ** (np.finfo(floats.dtype).nmant + 1)).any() or (whole % 1).any():
            raise TableError(
                f"Column {name!r} has floats that are not exact whole numbers, so they cannot be "
                "ids. Read the ids from their source as text."
            )
        values = pa.array(whole.astype(np.int64), mask=np.isnan(floats))
    return trim(as_texts(values, name))


def as_numbers(values: Any, name: str) -> np.ndarray:
    """One batch in a dtype that can be sealed. A null makes integers and booleans float64."""
    if isinstance(values, np.ndarray):
        return _widened(values, name)
    kind = values.type
    if isinstance(kind, pa.FixedShapeTensorType) and not values.null_count:
        return _widened(values.to_numpy_ndarray(), name)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        if values.null_count or len(pc.list_value_length(values).unique()) != 1:
            raise _ragged_error(name)
        flat = as_numbers(values.flatten(), name)
        return flat.reshape(len(values), len(flat) // len(values), *flat.shape[1:])
    if pa.types.is_null(kind):
        return np.full(len(values), np.nan)
    if pa.types.is_floating(kind):
        return _widened(values.to_numpy(zero_copy_only=False), name)

    present = values.drop_null()
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        numbers = _widened(present.to_numpy(zero_copy_only=False), name)
    elif pa.types.is_decimal(kind):
        numbers = _decimals(present.tolist(), name)
    elif pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        numbers = _seconds(present)
    else:
        raise TableError(
            f"Column {name!r} has type {kind}, which cannot be read. Convert it to numbers or "
            "strings, or remove it."
        )
    if not values.null_count:
        return numbers
    if numbers.dtype == np.int64 and not fits_float64_exactly(numbers):
        raise _precision_error(name)
    with_missing = np.full(len(values), np.nan)
    with_missing[values.is_valid().to_numpy(zero_copy_only=False)] = numbers
    return with_missing


def _widened(array: np.ndarray, name: str) -> np.ndarray:
    wider = {"b": ["bool"], "f": ["float32", "float64"]}.get(array.dtype.kind, ["int32", "int64"])
    for dtype in wider:
        if np.can_cast(array.dtype, dtype):
            return array.astype(dtype, copy=False)
    # What is left, uint64 and long double, fits only if the values happen to.
    with np.errstate(over="ignore"):
        narrowed = array.astype(wider[-1])
    if not np.array_equal(narrowed, array, equal_nan=True):
        raise _precision_error(name)
    return narrowed


def _decimals(values: list[Decimal], name: str) -> np.ndarray:
    floats = [float(value) for value in values]
    if any(Decimal(repr(near)) != value for near, value in zip(floats, values, strict=True)):
        raise _precision_error(name)
    return np.array(floats, np.float64)


def _seconds(times: pa.Array) -> np.ndarray:
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("s"))
    ticks = times.view(pa.int64() if times.type.bit_width == 64 else pa.int32()).to_numpy()
    per_second = _TICKS_PER_SECOND[times.type.unit]
    whole, rest = np.divmod(ticks.astype(np.int64), per_second)
    return np.asarray(whole + rest / per_second if rest.any() else whole)


def _ragged_error(name: str) -> TableError:
    return TableError(
        f"Column {name!r} has lists that are missing, empty or of different lengths. "
        "Pad them to one shape."
    )


def _precision_error(name: str) -> TableError:
    return TableError(
        f"Column {name!r} has numbers that neither int64 nor float64 can keep exactly. Pass "
        f"{format_flag('id', name)} if they are ids, or round them to float64 first."
    )
