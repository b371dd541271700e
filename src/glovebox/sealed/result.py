"""Sealed results: named arrays that only a holder of all their tables' keys can open."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from glovebox.errors import UnsupportedError
from glovebox.sealed.arrays import ArrayReader, seal_arrays
from glovebox.sealed.header import Header
from glovebox.sealed.keys import TableKey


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
    return seal_arrays("result", arrays, tables)


class ResultReader(ArrayReader):
    """Decrypts the bytes after a result's header. Raises IntegrityError, and then stays failed."""

    def __init__(self, header: Header, tables: Sequence[TableKey]) -> None:
        super().__init__("result", header, tables)

    def finish(self) -> dict[str, np.ndarray]:
        """The arrays, if the whole file has been fed."""
        return self._finish()
