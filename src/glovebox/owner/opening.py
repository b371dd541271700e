"""Opening a sealed result, checkpoint or table."""

from typing import BinaryIO

import numpy as np

from glovebox.owner.chunked_reader import LazyArray, lazy_arrays, names_by_code
from glovebox.owner.paths import read_pieces, refuse_overwriting, sealed_file
from glovebox.owner.writing import BATCH_BYTES, writer_for
from glovebox.sealed.checkpoint import CheckpointReader
from glovebox.sealed.files import StrPath, atomic_write, read_owner_key
from glovebox.sealed.header import Header
from glovebox.sealed.owner_key import OwnerKey
from glovebox.sealed.owner_result import ResultReader
from glovebox.sealed.owner_table import OwnerTableReader


def open(path: StrPath, key: StrPath, output: StrPath | None = None) -> dict[str, np.ndarray]:
    """Decrypt a result, checkpoint or table into arrays, by name. Categories become strings.

    With `output`, also write them, readable by the owner alone, to a .csv, .parquet or .npz file.
    Raises IntegrityError, and writes nothing, if the file was altered or belongs to another key.
    """
    if output is None:
        return _decrypt(path, key)
    refuse_overwriting(output, path, key)
    write = writer_for(output)
    with atomic_write(output, private=True) as stream:
        arrays = _decrypt(path, key)
        write({name: LazyArray.of(array) for name, array in arrays.items()}, stream)
    return arrays


def convert(path: StrPath, key: StrPath, output: StrPath) -> dict[str, LazyArray]:
    """Write what `open` would, without ever holding all of it."""
    refuse_overwriting(output, path, key)
    write = writer_for(output)
    with atomic_write(output, private=True) as stream:
        owner = read_owner_key(key)
        with sealed_file(path) as (header, sealed):
            arrays = lazy_arrays(header, sealed, owner, BATCH_BYTES)
            write(arrays, stream)
    return arrays


def _decrypt(path: StrPath, key: StrPath) -> dict[str, np.ndarray]:
    owner = read_owner_key(key)
    with sealed_file(path) as (header, stream):
        read = {"table": _table, "result": _result, "checkpoint": _checkpoint}[header.kind]
        return read(header, stream, owner)


def _result(header: Header, stream: BinaryIO, owner: OwnerKey) -> dict[str, np.ndarray]:
    reader = ResultReader(header, [owner.table_key(id) for id in header.tables])
    for piece in read_pieces(stream):
        reader.feed(piece)
    return reader.finish()


def _checkpoint(header: Header, stream: BinaryIO, owner: OwnerKey) -> dict[str, np.ndarray]:
    reader = CheckpointReader(header, [owner.table_key(id) for id in header.tables])
    for piece in read_pieces(stream):
        reader.feed(piece)
    return {name: array for name, (array, _) in reader.finish().items()}


def _table(header: Header, stream: BinaryIO, owner: OwnerKey) -> dict[str, np.ndarray]:
    reader = OwnerTableReader(header, owner.table_key(header.tables[0]))
    blocks = [block for piece in read_pieces(stream) for block in reader.feed(piece)]
    reader.finish()
    arrays = {}
    for index, (column, names) in enumerate(
        zip(header.columns, reader.category_names, strict=True)
    ):
        values = np.concatenate([block[index] for block in blocks])
        arrays[column.name] = names_by_code(names)[values] if names else values
    return arrays
