"""Sealed checkpoints: named arrays, each of which keeps the tables that it depends on."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from glovebox.sealed.arrays import ArrayReader, seal_arrays
from glovebox.sealed.header import Header
from glovebox.sealed.keys import TableKey, distinct


def seal_checkpoint(
    arrays: Mapping[str, np.ndarray], tables: Mapping[str, Sequence[TableKey]]
) -> Iterator[bytes]:
    """The pieces of a checkpoint file. `tables` has an entry, perhaps empty, for every array.

    An array's label includes every table that has the same id as one of its tables. Such tables
    are sorted by their secret keys, so a public label that told them apart would leak that order.

    Raises at the call, before any piece: ShapeError for arrays that a checkpoint cannot hold, and
    UnsupportedError if none depends on a table, so that there is no key to seal them under.
    """
    all_tables = distinct(table for name in arrays for table in tables[name])
    labels = [_positions(tables[name], all_tables) for name in arrays]
    return seal_arrays("checkpoint", arrays, all_tables, labels=labels)


def _positions(tables: Sequence[TableKey], all_tables: Sequence[TableKey]) -> list[int]:
    ids = {table.id for table in tables}
    return [position for position, table in enumerate(all_tables) if table.id in ids]


class CheckpointReader(ArrayReader):
    """Decrypts the bytes after a checkpoint's header, given the keys of exactly its tables.

    Raises IntegrityError, and then stays failed.
    """

    def __init__(self, header: Header, tables: Sequence[TableKey]) -> None:
        super().__init__("checkpoint", header, tables)
        self._tables = distinct(tables)

    def finish(self) -> dict[str, tuple[np.ndarray, tuple[TableKey, ...]]]:
        """Each array with the tables that it depends on, if the whole file has been fed."""
        return {
            name: (array, tuple(self._tables[position] for position in label))
            for (name, array), label in zip(self.arrays().items(), self.header.labels, strict=True)
        }
