"""Keys, sealed tables, results, checkpoints, grants and ledgers, as in docs/formats.md.

Everything here turns bytes into values and back. Only `glovebox.sealed.files` does I/O.
"""

from glovebox.sealed.checkpoint import CheckpointReader, seal_checkpoint
from glovebox.sealed.grant import GRANT_PREFIX, Grant, Policy, open_grant, seal_grant
from glovebox.sealed.header import (
    DTYPES,
    PREAMBLE_SIZE,
    ArraySpec,
    Column,
    Header,
    header_size,
    parse_header,
)
from glovebox.sealed.keys import KEY_PREFIX, OwnerKey, TableKey, parse_owner_key
from glovebox.sealed.result import ResultReader, seal_result
from glovebox.sealed.table import UNSEEN, TableReader, TableWriter

__all__ = [
    "DTYPES",
    "GRANT_PREFIX",
    "KEY_PREFIX",
    "PREAMBLE_SIZE",
    "UNSEEN",
    "ArraySpec",
    "CheckpointReader",
    "Column",
    "Grant",
    "Header",
    "OwnerKey",
    "Policy",
    "ResultReader",
    "TableKey",
    "TableReader",
    "TableWriter",
    "header_size",
    "open_grant",
    "parse_header",
    "parse_owner_key",
    "seal_checkpoint",
    "seal_grant",
    "seal_result",
]
