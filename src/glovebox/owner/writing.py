"""Writing opened arrays for other programs. A result's names are the host's, so none is trusted."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from glovebox.errors import UnsupportedError
from glovebox.sealed.files import StrPath

Arrays = Mapping[str, np.ndarray]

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


def _as_columns(arrays: Arrays) -> dict[str, np.ndarray]:
    columns = {name: np.atleast_1d(array) for name, array in arrays.items()}
    if len({len(column) for column in columns.values()}) > 1:
        raise UnsupportedError(
            "These arrays have different lengths, so they do not form a table. Write a .npz file."
        )
    return columns


def _write_csv(arrays: Arrays, stream: BinaryIO) -> None:
    names, columns = [], []
    for name, array in _as_columns(arrays).items():
        if array.ndim > 2 or (array.ndim == 2 and array.shape[1] > _MAX_CSV_COLUMNS):
            raise UnsupportedError(
                f"{name!r} has shape {array.shape}, which does not fit a CSV file. "
                "Write a .npz or .parquet file."
            )
        parts = [array] if array.ndim == 1 else list(array.T)
        names += [name] if len(parts) == 1 else [f"{name}[{i}]" for i in range(len(parts))]
        columns += parts
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    # A spreadsheet that splits on semicolons or tabs would find a formula in the middle of a name.
    parted = (re.split(r"(?<=[;\t\r\n])", name) for name in names)
    csv.writer(text).writerow("".join(map(_inert, parts)) for parts in parted)
    step = max(1, _CSV_BATCH_CELLS // max(1, len(columns)))
    for start in range(0, len(columns[0]) if columns else 0, step):
        cells = [_cells(column[start : start + step]) for column in columns]
        csv.writer(text).writerows(zip(*cells, strict=True))
    text.detach()


def _cells(values: np.ndarray) -> list[str]:
    if values.dtype == object:
        return [_inert(text) for text in values]
    return ["" if text == "nan" else text for text in values.astype(str).tolist()]


def _inert(text: str) -> str:
    """Text that a spreadsheet will show, not run."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def _write_parquet(arrays: Arrays, stream: BinaryIO) -> None:
    columns = {}
    for name, array in _as_columns(arrays).items():
        if 0 in array.shape[1:]:
            raise UnsupportedError(f"{name!r} has rows with no elements. Write a .npz file.")
        column = pa.array(array.reshape(-1))
        for size in reversed(array.shape[1:]):
            column = pa.FixedSizeListArray.from_arrays(column, size)
        columns[name] = column
    pq.write_table(pa.table(columns), stream)


def _write_npz(arrays: Arrays, stream: BinaryIO) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            # No member may name a path outside the folder that it is unzipped in.
            member = re.sub(r"[%/\\:\x00-\x1f]", lambda match: f"%{ord(match[0]):02X}", name)
            with archive.open(f"{member}.npy", "w", force_zip64=True) as file:
                plain = array.astype(str) if array.dtype == object else array
                np.save(file, plain, allow_pickle=False)
