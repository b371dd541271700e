"""Sends a sealed table to the enclave. The host reads only its public header."""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO

import numpy as np

from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.client.transfer import send_file
from glovebox.client.workspace import room_to_cache
from glovebox.core.graph import Node, Stored, Streamed
from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT64, TensorType
from glovebox.errors import IntegrityError, TableError
from glovebox.frame.table import Table, sealed_table
from glovebox.ops.encodings import sealed_encodings
from glovebox.ops.meaning import Meaning
from glovebox.ops.names import PublicNames
from glovebox.rows.sealed_names import NamesRecord, SealedNames
from glovebox.rows.source import Source
from glovebox.sealed.files import StrPath, read_header, read_owner_key
from glovebox.sealed.grant import Policy
from glovebox.sealed.header import Header
from glovebox.sealed.offsets import block_span
from glovebox.sealed.owner_grant import seal_grant
from glovebox.sealed.pool_grant import read_grant
from glovebox.wire.codec import NoRoomError
from glovebox.wire.requests import LoadRequest


def load_table(
    runtime: Runtime, path: StrPath, grant: StrPath | None, key: StrPath | None
) -> Table:
    def grant_for(header: Header) -> tuple[bytes, bytes]:
        if key is not None:
            return open_grants(header, key, [runtime.session.connection.grant_key])[0], b""
        assert grant is not None
        return read_grant(grant, runtime.session.connection.fingerprint)

    return load_granted(runtime, path, grant_for)[0]


def open_grants(header: Header, key: StrPath, grant_keys: Sequence[bytes]) -> list[bytes]:
    """For development: a grant that allows everything, for each of these enclaves."""
    table_key = read_owner_key(key).table_key(header.tables[0])
    return [seal_grant(table_key, Policy(open=True), enclave) for enclave in grant_keys]


def load_granted(
    runtime: Runtime, path: StrPath, grant_for: Callable[[Header], tuple[bytes, bytes]]
) -> tuple[Table, Source]:
    """All rows and names are checked. A table that is too large to keep is read again when used.

    `grant_for` gives the grant, and the encrypted persons that come with it, if any.
    """
    session, name = runtime.session, os.fspath(path)
    try:
        with ExitStack() as cleanup:
            stream = cleanup.enter_context(open(path, "rb"))
            header = read_header(stream)
            if header.kind != "table":
                raise TableError(f"{name} is a sealed {header.kind}, not a table")
            sealed_grant, persons = grant_for(header)
            statistics = Handle(session, TensorType((len(header.columns), 2), FLOAT64))
            legend = _read_legend(header, stream)
            record = NamesRecord(runtime, header, sealed_grant, legend, statistics)
            record.check()

            def send(handles: list[Handle], streamed: bool) -> None:
                handles = [*handles, statistics]
                ids = [handle.id for handle in handles]
                attached = np.frombuffer(persons, np.uint8) if persons else b""
                start = LoadRequest(header.raw, sealed_grant, ids, streamed, attached)
                send_file(session, start, stream, handles)

            source = Source(session, header, name)
            # A pipe cannot be read again.
            whole = (_try_whole if stream.seekable() else _load_whole)(source, send)
            if whole is None:
                stream.seek(len(legend))
                source = Source(session, header, name, stream)
                send([source.handle], streamed=True)
                cleanup.pop_all()  # The file stays open, so it can be renamed or deleted.
    except IntegrityError as error:
        raise IntegrityError(f"cannot load {name}: {error}") from None
    session.tables[header.tables[0]], source.names = header, record
    if any(column.categories and not column.category_names for column in header.columns):
        session.legends[header.tables[0]] = sealed_grant, legend
    columns, encodings, first_name = [], sealed_encodings(header), 0
    for place, column in enumerate(header.columns):
        counts = (column.categories or 0,) * 2
        op = (
            Stored(whole[place], counts, source, place)
            if whole
            else Streamed(source, place, counts)
        )
        node = Node(op, (), source.type(place), runtime)
        if column.categories:
            own = encodings[place]
            names = PublicNames(own) if own.public else SealedNames(own, record, first_name)
            node.meaning = Meaning("category", (own,), names)
            first_name += column.categories
        elif column.kind == "text":
            node.meaning = Meaning("text", (encodings[place],))
        elif kind := "id" if column.kind == "id" else column.temporal:
            node.meaning = Meaning(kind)
        columns.append(Secret(node))
    summary = Node(Stored(statistics, (0, 0), source, None), (), statistics.type, runtime)
    return sealed_table(runtime, source, columns, Secret(summary)), source


def _read_legend(header: Header, stream: BinaryIO) -> bytes:
    """The header, and the sealed category names after it."""
    legend, size = io.BytesIO(), block_span(header, 0)[0]
    if stream.seekable() and size <= os.fstat(stream.fileno()).st_size:
        stream.seek(0)
        return stream.read(size)
    legend.write(header.raw)
    # In pieces, since the header is not authenticated yet and may claim any size.
    while piece := stream.read(min(size - legend.tell(), 1 << 20)):
        legend.write(piece)
    return legend.getvalue()


def _try_whole(source: Source, send: Callable[..., None]) -> list[Handle] | None:
    """None for a table that is too large, or for which other clients leave too little room."""
    session, size = source.session, source.header.rows * source.header.row_size
    if size > session.sizes.resident:
        return None
    with room_to_cache(session, size) as fits, suppress(NoRoomError):
        if fits:
            return _load_whole(source, send)
    return None


def _load_whole(source: Source, send: Callable[..., None]) -> list[Handle]:
    places = range(len(source.header.columns))
    handles = [Handle(source.session, source.type(place)) for place in places]
    send(handles, streamed=False)
    source.whole.update(enumerate(handles))
    return handles
