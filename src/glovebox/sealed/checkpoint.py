"""Sealed checkpoints: named arrays, each of which keeps the tables that it depends on."""

from collections.abc import Sequence

import numpy as np

from glovebox.sealed.arrays import ArrayReader, begin_arrays, file_key
from glovebox.sealed.header import ArraySpec, Header
from glovebox.sealed.keys import TableKey, distinct
from glovebox.sealed.records import RecordCipher


def begin_checkpoint(
    specs: Sequence[ArraySpec], tables: Sequence[Sequence[TableKey]]
) -> tuple[Header, RecordCipher]:
    """As `begin_arrays`. `tables` has an entry, perhaps empty, for every array.

    An array's label includes every table that has the same id as one of its tables. Such tables
    are sorted by their secret keys, so a public label that told them apart would leak that order.
    """
    all_tables = distinct(table for own in tables for table in own)
    ids = [{table.id for table in own} for own in tables]
    labels = [[at for at, table in enumerate(all_tables) if table.id in own] for own in ids]
    return begin_arrays("checkpoint", specs, all_tables, labels=labels)


class CheckpointReader(ArrayReader):
    """Decrypts the bytes after a checkpoint's header, given the keys of exactly its tables."""

    def __init__(self, header: Header, tables: Sequence[TableKey]) -> None:
        super().__init__(header, file_key("checkpoint", header, tables))
        self._tables = distinct(tables)

    def finish(self) -> dict[str, tuple[np.ndarray, tuple[TableKey, ...]]]:
        """Each array with the tables that it depends on, if the whole file has been fed."""
        return {
            name: (array, tuple(self._tables[position] for position in label))
            for (name, array), label in zip(self.arrays().items(), self.header.labels, strict=True)
        }
