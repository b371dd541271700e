"""What results and checkpoints share: named arrays, under a key that takes all their tables' keys.

The kind of file is in the authenticated header, so neither can pass for the other.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any, Literal

import numpy as np

from glovebox.errors import IntegrityError, ShapeError
from glovebox.sealed.header import DTYPES, MAX_RANK, ArraySpec, Header, make_header
from glovebox.sealed.keys import SALT_SIZE, TableKey, combine, distinct
from glovebox.sealed.records import RecordCipher, RecordReader, decode_array, encode_array

Kind = Literal["result", "checkpoint"]


def seal_arrays(
    kind: Kind, arrays: Mapping[str, np.ndarray], tables: Sequence[TableKey], **fields: Any
) -> Iterator[bytes]:
    """The pieces of a file whose header also has `fields`. Raises ShapeError at the call."""
    values = {name: np.asarray(array) for name, array in arrays.items()}
    specs = [ArraySpec(name, array.dtype.name, array.shape) for name, array in values.items()]
    header, cipher = begin_arrays(kind, specs, tables, **fields)
    records = (cipher.seal(i, encode_array(array)) for i, array in enumerate(values.values()))
    return chain([header.raw], chain.from_iterable(records))


def begin_arrays(
    kind: Kind, specs: Sequence[ArraySpec], tables: Sequence[TableKey], **fields: Any
) -> tuple[Header, RecordCipher]:
    """The header of a new file, and the cipher of a key that no other file has."""
    if not specs or not all(type(spec.name) is str for spec in specs):
        raise ShapeError(f"A {kind} needs at least one array, and a string to name each.")
    if any(spec.dtype not in DTYPES or len(spec.shape) > MAX_RANK for spec in specs):
        raise ShapeError(f"A {kind} holds arrays of {', '.join(DTYPES)}, up to rank {MAX_RANK}.")
    salt = os.urandom(SALT_SIZE)
    key = combine(tables, salt)
    body = {
        "kind": kind,
        "tables": [table.id for table in distinct(tables)],
        "salt": salt,
        "arrays": list(map(asdict, specs)),
        **fields,
    }
    header = make_header(body, key)
    return header, RecordCipher(header, key)


class ArrayReader:
    """Decrypts the bytes after the header. Raises IntegrityError, and then stays failed."""

    def __init__(self, kind: Kind, header: Header, tables: Sequence[TableKey]) -> None:
        if header.kind != kind:
            raise IntegrityError(f"This file is a sealed {header.kind}, not a {kind}.")
        if header.tables != tuple(table.id for table in distinct(tables)):
            raise IntegrityError(f"This {kind} depends on a table whose key was not given.")
        self._header = header
        self._records = RecordReader(header, combine(tables, header.salt))
        self._arrays: dict[str, np.ndarray] = {}

    def feed(self, data: bytes | memoryview) -> None:
        """Take the next bytes, in pieces of any size."""
        self._records.feed(data, self._accept)

    def _finish(self) -> dict[str, np.ndarray]:
        self._records.finish()
        return self._arrays

    def _accept(self, index: int, plain: bytes) -> None:
        spec = self._header.arrays[index]
        self._arrays[spec.name] = decode_array(plain, spec.dtype, spec.shape)
