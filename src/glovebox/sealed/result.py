"""Sealed results: named arrays that only a holder of all their tables' keys can open."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from glovebox.errors import IntegrityError, ShapeError, UnsupportedError
from glovebox.sealed.header import DTYPES, MAX_RANK, Header, make_header
from glovebox.sealed.keys import SALT_SIZE, TableKey, combine, distinct
from glovebox.sealed.records import RecordCipher, RecordReader, decode_array, encode_array


def seal_result(arrays: Mapping[str, np.ndarray], tables: Sequence[TableKey]) -> Iterator[bytes]:
    """The pieces of a result file. Their sizes depend on no array's values.

    Raises at the call, before any piece: ShapeError for arrays that a result cannot hold, and
    UnsupportedError if there is no table, and so no owner, to seal them to.
    """
    if not tables:
        raise UnsupportedError(
            "These values depend on no sealed table, so there is no owner to seal them to. "
            "Use decrypt instead."
        )
    values = {name: np.asarray(array) for name, array in arrays.items()}
    if not values or not all(type(name) is str for name in values):
        raise ShapeError("A result needs at least one array, and a string to name each.")
    if any(array.dtype.name not in DTYPES or array.ndim > MAX_RANK for array in values.values()):
        raise ShapeError(f"A result holds arrays of {', '.join(DTYPES)}, up to rank {MAX_RANK}.")
    salt = os.urandom(SALT_SIZE)
    key = combine(tables, salt)
    body = {
        "kind": "result",
        "tables": [table.id for table in distinct(tables)],
        "salt": salt,
        "arrays": [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape}
            for name, array in values.items()
        ],
    }
    header = make_header(body, key)
    cipher = RecordCipher(header, key)
    records = (cipher.seal(i, encode_array(array)) for i, array in enumerate(values.values()))
    return chain([header.raw], chain.from_iterable(records))


class ResultReader:
    """Decrypts the bytes after a result's header. Raises IntegrityError, and then stays failed."""

    def __init__(self, header: Header, tables: Sequence[TableKey]) -> None:
        if header.kind != "result":
            raise IntegrityError(f"This file is a sealed {header.kind}, not a result.")
        if header.tables != tuple(table.id for table in distinct(tables)):
            raise IntegrityError("This result depends on a table whose key was not given.")
        self._header = header
        self._records = RecordReader(header, combine(tables, header.salt))
        self._arrays: dict[str, np.ndarray] = {}

    def feed(self, data: bytes | memoryview) -> None:
        """Take the next bytes, in pieces of any size."""
        self._records.feed(data, self._accept)

    def finish(self) -> dict[str, np.ndarray]:
        """The arrays, if the whole file has been fed."""
        self._records.finish()
        return self._arrays

    def _accept(self, index: int, plain: bytes) -> None:
        spec = self._header.arrays[index]
        self._arrays[spec.name] = decode_array(plain, spec.dtype, spec.shape)
