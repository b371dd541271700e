"""Sealed checkpoints: named arrays, each of which keeps the tables that it depends on."""

from collections.abc import Sequence

from glovebox.sealed.arrays import begin_arrays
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


def tables_of_arrays(header: Header, tables: Sequence[TableKey]) -> list[tuple[TableKey, ...]]:
    """For each array, those of the checkpoint's `tables` that it depends on."""
    ordered = distinct(tables)
    return [tuple(ordered[position] for position in label) for label in header.labels]
