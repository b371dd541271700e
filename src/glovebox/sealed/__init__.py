"""The file formats of docs/formats.md. Only `files` and `temp_files` do I/O.

The enclave loads `arrays`, `checkpoint`, `fields`, `grant`, `header`, `keys`, `records` and
`table`. The other modules are the owner's or the host's, so nothing is imported here.
"""

# TEMPORARY: all below goes once every importer names the defining module.
import importlib
from typing import Any

from glovebox.sealed.grant import Grant as Grant
from glovebox.sealed.header import ArraySpec as ArraySpec
from glovebox.sealed.header import Column as Column
from glovebox.sealed.header import Header as Header
from glovebox.sealed.keys import TableKey as TableKey
from glovebox.sealed.owner_table import OwnerTableWriter

TableWriter = OwnerTableWriter


def __getattr__(name: str) -> Any:
    if name == "TableReader":
        return lambda *args, read_names=True: (
            importlib.import_module("glovebox.sealed.owner_table").OwnerTableReader(*args)
            if read_names
            else importlib.import_module("glovebox.sealed.table").TableReader(*args)
        )
    for module in "header", "grant", "arrays", "checkpoint", "table", "owner_key", "owner_grant":
        if name in vars(found := importlib.import_module(f"glovebox.sealed.{module}")):
            return getattr(found, name)
    if name == "ResultReader":
        return importlib.import_module("glovebox.sealed.owner_result").ResultReader
    raise AttributeError(name)
