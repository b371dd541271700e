"""Sealed results: named arrays that only a holder of all their tables' keys can open."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from glovebox.errors import UnsupportedError
from glovebox.sealed.arrays import ArrayReader, begin_arrays, seal_arrays
from glovebox.sealed.header import ArraySpec, Header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.records import RecordSealer


def seal_result(arrays: Mapping[str, np.ndarray], tables: Sequence[TableKey]) -> Iterator[bytes]:
    """The pieces of a result file. Their sizes depend on no array's values.

    Raises at the call, before any piece: ShapeError for arrays that a result cannot hold, and
    UnsupportedError if there is no table, and so no owner, to seal them to.
    """
    return seal_arrays("result", arrays, _some(tables))


def begin_result(
    specs: Sequence[ArraySpec], tables: Sequence[TableKey]
) -> tuple[Header, list[RecordSealer]]:
    """A result whose arrays come later, in pieces: its header, and a sealer for each array.

    Raises as `seal_result` does.
    """
    header, cipher = begin_arrays("result", specs, _some(tables))
    return header, [RecordSealer(cipher, i, header.record_size(i)) for i in range(len(specs))]


def _some(tables: Sequence[TableKey]) -> Sequence[TableKey]:
    if not tables:
        raise UnsupportedError(
            "These values depend on no sealed table, so there is no owner to seal them to. "
            "Use decrypt instead."
        )
    return tables


class ResultReader(ArrayReader):
    """Decrypts the bytes after a result's header. Raises IntegrityError, and then stays failed."""

    def __init__(self, header: Header, tables: Sequence[TableKey]) -> None:
        super().__init__("result", header, tables)

    def finish(self) -> dict[str, np.ndarray]:
        """The arrays, if the whole file has been fed."""
        return self._finish()
