"""Sealed results: named arrays that open only with a key or a share of each of their tables.

Checkpoints use the same layout. The header authenticates the kind, so neither passes for the other.
"""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

from glovebox.errors import IntegrityError, ShapeError, UnsupportedError
from glovebox.sealed import keys
from glovebox.sealed.header import DTYPES, MAX_RANK, ArraySpec, Header, make_header
from glovebox.sealed.keys import KEY_SIZE, SALT_SIZE, TableKey, distinct, share_of, tag_of
from glovebox.sealed.records import RecordCipher

Kind = Literal["result", "checkpoint"]
_NO_TABLE = {
    "result": "no owner to seal them to. Use decrypt instead.",
    "checkpoint": "no key to seal them under. Decrypt them, and save them as plain values.",
}


def begin_arrays(
    kind: Kind, specs: Sequence[ArraySpec], tables: Sequence[TableKey], **fields: Any
) -> tuple[Header, RecordCipher]:
    """The header of a new file, and the cipher of a key that no other file has.

    Raises ShapeError for arrays that it cannot hold, and UnsupportedError if there is no table.
    """
    if not tables:
        raise UnsupportedError(
            f"These values depend on no sealed table, so there is {_NO_TABLE[kind]}"
        )
    if not specs or not all(type(spec.name) is str for spec in specs):
        raise ShapeError(f"A {kind} needs at least one array, and a string to name each.")
    if any(spec.dtype not in DTYPES or len(spec.shape) > MAX_RANK for spec in specs):
        raise ShapeError(f"A {kind} holds arrays of {', '.join(DTYPES)}, up to rank {MAX_RANK}.")
    tables, salt = distinct(tables), os.urandom(SALT_SIZE)
    body = {"kind": kind, "tables": [table.id for table in tables], "salt": salt}
    body |= {"arrays": list(map(asdict, specs)), **fields}
    if len(tables) > 1:
        # Tags of one id go by their own order, since that of their keys is secret.
        body |= {"description": body.get("description", b""), "tags": bytes(KEY_SIZE * len(tables))}
        digest = make_header(body, b"").digest
        tags = sorted((table.id, tag_of(share_of(table, digest))) for table in tables)
        body["tags"] = b"".join(tag for _, tag in tags)
    key = file_key(kind, make_header(body, b""), tables)
    return (header := make_header(body, key)), RecordCipher(header, key)


def file_key(kind: Kind, header: Header, tables: Sequence[TableKey]) -> bytes:
    """Raises IntegrityError unless the file is of this kind, and has exactly these tables."""
    if header.kind != kind:
        raise IntegrityError(f"This file is a sealed {header.kind}, not a {kind}.")
    if header.tables != tuple(table.id for table in distinct(tables)):
        raise IntegrityError(f"This {kind} depends on a table whose key was not given.")
    if header.tags:
        return keys.combine_shares([share_of(t, header.digest) for t in set(tables)], header.salt)
    return keys.combine(tables, header.salt)
