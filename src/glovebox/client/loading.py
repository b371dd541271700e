"""Carries a sealed file to the enclave. The host reads only its public header."""

import os
from typing import Any, BinaryIO

from glovebox.client.session import Handle, Session
from glovebox.client.table import Table
from glovebox.core.types import FLOAT64, TensorType, named_dtype
from glovebox.errors import IntegrityError, TableError
from glovebox.sealed import GRANT_PREFIX, Policy, seal_grant
from glovebox.sealed.files import StrPath, read_header, read_owner_key

_PIECE = 4 << 20
_MAX_GRANT = 1 << 16


def read_grant(path: StrPath) -> bytes:
    with open(path, "rb") as stream:
        grant = stream.read(_MAX_GRANT)
    # Checked here, so that an owner's key given by mistake never leaves this machine.
    if not grant.startswith(GRANT_PREFIX):
        raise IntegrityError("This is not a grant. The owner makes one with `glovebox grant`.")
    return grant


def carry(
    session: Session, stream: BinaryIO, types: list[TensorType], **start: Any
) -> list[Handle]:
    """Send the request `start`, and then the rest of a file that holds values of `types`."""
    handles = [Handle(session, type) for type in types]
    with session.lock:
        session.request({**start, "ids": [handle.id for handle in handles]})
        while data := stream.read(_PIECE):
            session.request({"type": "load_data", "data": data})
        reply = session.request({"type": "load_data", "data": b""})
    for handle, free in zip(handles, reply["free"], strict=True):
        handle.free = free
    return handles


def load_table(box: Any, path: StrPath, grant: StrPath | None, key: StrPath | None) -> Table:
    session = box._session
    try:
        with open(path, "rb") as stream:
            header = read_header(stream)
            if header.kind != "table":
                raise TableError(f"{os.fspath(path)} is a sealed {header.kind}, not a table")
            if key is not None:
                table_key = read_owner_key(key).table_key(header.tables[0])
                blob = seal_grant(table_key, Policy(open=True), session.connection.grant_key)
            else:
                assert grant is not None
                blob = read_grant(grant)
            types = [
                TensorType((header.rows, *column.shape), named_dtype(column.dtype))
                for column in header.columns
            ]
            types.append(TensorType((len(types), 2), FLOAT64))
            handles = carry(session, stream, types, type="load", header=header.raw, grant=blob)
    except IntegrityError as error:
        raise IntegrityError(f"cannot load {os.fspath(path)}: {error}") from None
    columns = list(map(box._stored, handles, [column.categories for column in header.columns]))
    return Table(box, header.columns, columns, box._stored(handles[-1]))
