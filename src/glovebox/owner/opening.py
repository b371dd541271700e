"""Opening a sealed result, checkpoint or table."""

import logging
import math
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from glovebox.owner.chunked_reader import LazyArray, lazy_arrays, lazy_columns
from glovebox.owner.decoding import decode_result, decode_table
from glovebox.owner.keyring import Keyring, Paths
from glovebox.owner.paths import read_pieces, refuse_overwriting, sealed_file
from glovebox.owner.writing import BATCH_BYTES, writer_for
from glovebox.sealed.description import DUPLICATES, describe_duplicates, result_contents
from glovebox.sealed.files import StrPath, atomic_write
from glovebox.sealed.header import Header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.owner_result import ArrayReader
from glovebox.sealed.owner_table import CategoryNames, OwnerTableReader


class ArrayTally:
    """An array's type, and how many of the elements that have been read are NaN or infinite."""

    def __init__(self, array: LazyArray) -> None:
        self.shape, self.dtype, self._array = array.shape, array.dtype, array
        self.nans = self.infinities = 0

    def counted(self) -> LazyArray:
        """The array. Numbers and times must be read once, to be counted once."""
        return replace(self._array, read=self._read)

    def _read(self, start: int, stop: int) -> np.ndarray:
        values = self._array.read(start, stop)
        if self.dtype.kind in "fMm":
            self.nans += int(np.count_nonzero(np.isnan(values)))
            self.infinities += int(np.count_nonzero(np.isinf(values)))
        return values

    def remark(self) -> str:
        """Such as "3 of 40 NaN", or nothing if all are finite."""
        size = math.prod(self.shape)
        counts = {"NaN" if self.dtype.kind == "f" else "missing": self.nans}
        counts["infinite"] = self.infinities
        return ", ".join(f"{n:,} of {size:,} {word}" for word, n in counts.items() if n)


def open(
    path: StrPath, key: Paths = None, output: StrPath | None = None, *, approval: Paths = None
) -> dict[str, np.ndarray]:
    """Decrypt a result, checkpoint or table into arrays, by name.

    `key` and `approval` are each a path or a list of paths. A file that depends on several owners'
    tables needs a key or an approval from each of them.

    Ids and categories become strings. A result's dates and times become datetime64 or timedelta64,
    and a table's stay seconds. NaNs in a result or checkpoint are counted in a logged warning.

    With `output`, also write them, readable by the owner alone, to a .csv, .parquet or .npz file.
    Raises IntegrityError, and writes nothing, if the file was altered or a key is missing.
    """
    keyring = Keyring(key, approval)
    if output is not None:
        refuse_overwriting(output, path, *keyring.paths)
        write = writer_for(output)
    with sealed_file(path) as (header, stream):
        stored, decoded = _decrypt(header, stream, keyring, in_order=True)
    tallies = {name: ArrayTally(array) for name, array in decoded.items()}
    arrays = {name: tally.counted().whole() for name, tally in tallies.items()}
    if output is not None:
        with atomic_write(output, private=True) as file:
            held = {n: replace(decoded[n], read=LazyArray.of(a).read) for n, a in arrays.items()}
            write(held, file)
    if header.kind == "table":
        return arrays | {c.name: stored[c.name].whole() for c in header.columns if c.temporal}
    if remarks := [f"{name!r} has {text}" for name, t in tallies.items() if (text := t.remark())]:
        shown = "; ".join(remarks[:8]) + "; ..." * (len(remarks) > 8)
        logging.getLogger("glovebox").warning("Glovebox: in this %s, %s.", header.kind, shown)
    return arrays


def convert(
    path: StrPath, key: Paths, output: StrPath, in_order: bool = False, approval: Paths = None
) -> dict[str, ArrayTally]:
    """Write what `open` would, a part at a time. `in_order` reads a pipe too, but holds it all."""
    keyring = Keyring(key, approval)
    refuse_overwriting(output, path, *keyring.paths)
    write = writer_for(output)
    with atomic_write(output, private=True) as file, sealed_file(path) as (header, stream):
        _, decoded = _decrypt(header, stream, keyring, in_order)
        tallies = {name: ArrayTally(array) for name, array in decoded.items()}
        write({name: tally.counted() for name, tally in tallies.items()}, file)
    return tallies


def _decrypt(
    header: Header, stream: BinaryIO, keyring: Keyring, in_order: bool
) -> tuple[dict[str, LazyArray], dict[str, LazyArray]]:
    """The arrays as they are stored, and as they are shown."""
    keys = keyring.unlock(header)
    if header.kind != "table":
        arrays = (_arrays if in_order else lazy_arrays)(header, stream, keys.file)
        _warn_of_duplicates(header, arrays)
        return arrays, decode_result(header, arrays)
    if in_order:
        arrays, names = _columns(header, stream, keys.tables[header.tables[0]])
    else:
        arrays, names = lazy_columns(header, stream, keys.file, BATCH_BYTES)
    return arrays, decode_table(header, arrays, names)


def _warn_of_duplicates(header: Header, arrays: dict[str, LazyArray]) -> None:
    for (name, array), content in zip(arrays.items(), result_contents(header), strict=True):
        if content == DUPLICATES and (count := int(array.whole())):
            text = describe_duplicates(name.partition(": ")[2], count)
            logging.getLogger("glovebox").warning("Glovebox: %s", text)


def _arrays(header: Header, stream: BinaryIO, key: bytes) -> dict[str, LazyArray]:
    reader = ArrayReader(header, key)
    for piece in read_pieces(stream):
        reader.feed(piece)
    return {name: LazyArray.of(array) for name, array in reader.arrays().items()}


def _columns(
    header: Header, stream: BinaryIO, table: TableKey
) -> tuple[dict[str, LazyArray], CategoryNames]:
    reader = OwnerTableReader(header, table)
    blocks = [block for piece in read_pieces(stream) for block in reader.feed(piece)]
    reader.finish()
    arrays = {
        column.name: LazyArray.of(np.concatenate([block[index] for block in blocks]))
        for index, column in enumerate(header.columns)
    }
    return arrays, reader.category_names
