"""Writes opened arrays as CSV, Parquet or npz. Array names are untrusted: the host chose them."""

import csv
import io
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from glovebox.errors import UnsupportedError
from glovebox.owner.chunked_reader import LazyArray
from glovebox.sealed.files import StrPath

Arrays = Mapping[str, LazyArray]

# About how much is decrypted and written at a time.
BATCH_BYTES = 1 << 24
_TEXT_BATCH_CELLS = 1 << 18
_MAX_CSV_COLUMNS = 16384  # as many as a spreadsheet has
_FORMULA = re.compile(r"[\t\r]|[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+(\.[0-9]+)?")
_SIGNS = re.compile(r"[\t\r=+\-@\uff1d\uff0b\uff0d\uff20]")
_PARTS = re.compile(r"[^;\t\r\n]*[;\t\r\n]*")
# An npz file pads every text to the longest. It may take this many characters, plus so many for
# each element, plus so many times the characters of the distinct texts.
_NPZ_CHARACTERS, _NPZ_WIDTH, _NPZ_PADDING = 1 << 22, 128, 8


def writer_for(path: StrPath) -> Callable[[Arrays, BinaryIO], None]:
    """The writer that the path's suffix asks for."""
    writers = {".csv": _write_csv, ".parquet": _write_parquet, ".npz": _write_npz}
    writer = writers.get(Path(path).suffix.lower())
    if writer is None:
        raise UnsupportedError(
            "End the output's name in .csv, .parquet or .npz, to set its format."
        )
    return writer


def _batches(arrays: Arrays, cells: int) -> Iterator[list[np.ndarray]]:
    """All the arrays, in batches of rows with about `cells` cells. There is at least one batch."""
    rows, *others = {(array.shape or (1,))[0] for array in arrays.values()}
    if others:
        raise UnsupportedError(
            "These arrays have different lengths, so they do not form a table. Write a .npz file."
        )
    width = sum(math.prod(array.shape[1:]) for array in arrays.values())
    step = max(1, cells // width if width else rows)
    starts = range(0, max(rows, 1), step)
    return ([array.rows(start, start + step) for array in arrays.values()] for start in starts)


def _write_csv(arrays: Arrays, stream: BinaryIO) -> None:
    names, batches = list[str](), _batches(arrays, _TEXT_BATCH_CELLS)
    for name, array in arrays.items():
        if len(array.shape) > 2 or (width := math.prod(array.shape[1:])) > _MAX_CSV_COLUMNS:
            raise UnsupportedError(
                f"{name!r} has shape {array.shape}, which does not fit a CSV file. "
                "Write a .npz or .parquet file."
            )
        names += [name] if width == 1 else [f"{name}[{i}]" for i in range(width)]
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    csv.writer(text).writerow(map(escape_formulas, names))
    for batch in batches:
        cells = [_cells(column) for part in batch for column in np.atleast_2d(part.T)]
        csv.writer(text).writerows(zip(*cells, strict=True))
    text.detach()


def _cells(values: np.ndarray) -> list[str]:
    if values.dtype == object:
        return list(map(escape_formulas, values))
    if values.dtype.kind == "M":
        texts = np.datetime_as_string(values).tolist()
        return ["" if t == "NaT" else t.replace("T", " ").removesuffix(".000000") for t in texts]
    if values.dtype.kind == "m":
        ticks = values.astype("m8[us]").view(np.int64).tolist()
        return ["" if gap else _clock(t) for t, gap in zip(ticks, np.isnat(values), strict=True)]
    return ["" if text == "nan" else text for text in values.astype(str).tolist()]


def _clock(microseconds: int) -> str:
    """Such as 09:30:00 or 26:30:00.250000."""
    seconds, fraction = divmod(abs(microseconds), 10**6)
    text = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:06}"
    return _escape_formula("-" * (microseconds < 0) + text.removesuffix(".000000"))


def escape_formulas(text: str) -> str:
    """A spreadsheet that splits on semicolons or tabs would find a formula in mid-text too."""
    if not _SIGNS.search(text):
        return text
    return "".join(map(_escape_formula, _PARTS.findall(text)))


def _escape_formula(text: str) -> str:
    """Guard against CSV injection: a spreadsheet will show the result, and not evaluate it."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def _write_parquet(arrays: Arrays, stream: BinaryIO) -> None:
    batches = _batches(arrays, BATCH_BYTES // 8)
    for name, array in arrays.items():
        if 0 in array.shape[1:]:
            raise UnsupportedError(f"{name!r} has rows with no elements. Write a .npz file.")
    tables = (
        pa.table(list(map(_nested, batch, arrays.values())), list(arrays)) for batch in batches
    )
    table = next(tables)
    with pq.ParquetWriter(stream, table.schema) as writer:
        writer.write_table(table)
        for table in tables:
            writer.write_table(table)


def _nested(rows: np.ndarray, array: LazyArray) -> pa.Array:
    column = pa.array(rows.reshape(-1), pa.string() if rows.dtype == object else None)
    if array.is_time_of_day:
        column = column.cast(pa.duration("us")).view(pa.time64("us"))
    for size in reversed(rows.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _write_npz(arrays: Arrays, stream: BinaryIO) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            # No member may name a path outside the folder that it is unzipped in.
            member = re.sub(r"[%/\\:\x00-\x1f]", lambda match: f"%{ord(match[0]):02X}", name)
            with archive.open(f"{member}.npy", "w", force_zip64=True) as file:
                dtype, size = array.dtype, math.prod(array.shape)
                if dtype.hasobject:
                    dtype = np.dtype((np.str_, _text_width(name, array)))
                head = {"descr": dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(file, head)
                step = max(1, BATCH_BYTES // dtype.itemsize)
                for start in range(0, size, step):
                    values = array.read(start, min(start + step, size)).astype(dtype, copy=False)
                    file.write(values.view(np.uint8).data)


def _text_width(name: str, array: LazyArray) -> int:
    """The length of the longest text, unless padding all to that would be out of proportion."""
    size, width, characters = math.prod(array.shape), 1, 0
    for start in range(0, size, _TEXT_BATCH_CELLS):
        lengths = list(map(len, set(array.read(start, min(start + _TEXT_BATCH_CELLS, size)))))
        width, characters = max(width, max(lengths)), characters + sum(lengths)
    if width * size > _NPZ_CHARACTERS + _NPZ_WIDTH * size + _NPZ_PADDING * characters:
        raise UnsupportedError(
            f"{name!r} has a text of {width:,} characters. An npz file pads every text to the "
            f"longest, which would take {4 * width * size / 1e6:,.0f} MB. Write Parquet: end the "
            "output's name in .parquet."
        )
    return width
