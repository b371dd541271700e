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
_CSV_BATCH_CELLS = 1 << 18
_MAX_CSV_COLUMNS = 16384  # as many as a spreadsheet has
_FORMULA = re.compile(r"[\t\r]|[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SIGNED_NUMBER = re.compile(r"[+-][0-9]+(\.[0-9]+)?")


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
    names, batches = list[str](), _batches(arrays, _CSV_BATCH_CELLS)
    for name, array in arrays.items():
        if len(array.shape) > 2 or (width := math.prod(array.shape[1:])) > _MAX_CSV_COLUMNS:
            raise UnsupportedError(
                f"{name!r} has shape {array.shape}, which does not fit a CSV file. "
                "Write a .npz or .parquet file."
            )
        names += [name] if width == 1 else [f"{name}[{i}]" for i in range(width)]
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    # A spreadsheet that splits on semicolons or tabs would find a formula in the middle of a name.
    split_names = (re.split(r"(?<=[;\t\r\n])", name) for name in names)
    csv.writer(text).writerow("".join(map(_escape_formula, parts)) for parts in split_names)
    for batch in batches:
        cells = [_cells(column) for part in batch for column in np.atleast_2d(part.T)]
        csv.writer(text).writerows(zip(*cells, strict=True))
    text.detach()


def _cells(values: np.ndarray) -> list[str]:
    if values.dtype == object:
        return [_escape_formula(text) for text in values]
    return ["" if text == "nan" else text for text in values.astype(str).tolist()]


def _escape_formula(text: str) -> str:
    """Guard against CSV injection: a spreadsheet will show the result, and not evaluate it."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def _write_parquet(arrays: Arrays, stream: BinaryIO) -> None:
    batches = _batches(arrays, BATCH_BYTES // 8)
    for name, array in arrays.items():
        if 0 in array.shape[1:]:
            raise UnsupportedError(f"{name!r} has rows with no elements. Write a .npz file.")
    tables = (pa.table(dict(zip(arrays, map(_nested, batch), strict=True))) for batch in batches)
    table = next(tables)
    with pq.ParquetWriter(stream, table.schema) as writer:
        writer.write_table(table)
        for table in tables:
            writer.write_table(table)


def _nested(array: np.ndarray) -> pa.Array:
    column = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def _write_npz(arrays: Arrays, stream: BinaryIO) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            # No member may name a path outside the folder that it is unzipped in.
            member = re.sub(r"[%/\\:\x00-\x1f]", lambda match: f"%{ord(match[0]):02X}", name)
            with archive.open(f"{member}.npy", "w", force_zip64=True) as file:
                dtype, size = array.dtype, math.prod(array.shape)
                if array.texts is not None:
                    dtype = np.dtype((np.str_, max(map(len, array.texts)) or 1))
                head = {"descr": dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(file, head)
                step = max(1, BATCH_BYTES // dtype.itemsize)
                for start in range(0, size, step):
                    values = array.read(start, min(start + step, size)).astype(dtype, copy=False)
                    file.write(values.view(np.uint8).data)
