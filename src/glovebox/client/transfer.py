"""Sends a sealed file to the enclave, or fetches one, piece by piece."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from glovebox.client.session import Handle, Session
from glovebox.wire.requests import ExportDataRequest, LoadDataRequest, LoadRequest, RestoreRequest


def send_file(
    session: Session,
    start: LoadRequest | RestoreRequest,
    stream: BinaryIO,
    handles: Sequence[Handle],
) -> None:
    """Send `start`, which has the file's header and the ids of `handles`, and the stream's rest."""
    piece = np.empty(session.sizes.piece, np.uint8)
    with session.lock:
        session.call(start)
        while size := stream.readinto(piece):  # type: ignore[attr-defined]
            session.call(LoadDataRequest(piece[:size]))
        reply = session.call(LoadDataRequest(b""))
    for handle, free in zip(handles, reply.free, strict=True):
        handle.free = free


def sealed_pieces(session: Session, export: Handle, place: int, value: Handle) -> Iterator[bytes]:
    """A value's elements, sealed as the next ones of the array at `place` in an export."""
    size, step = value.type.size, session.sizes.piece // value.type.dtype.itemsize
    for start in range(0, max(size, 1), step):
        request = ExportDataRequest(export.id, place, value.id, start, min(start + step, size))
        yield session.call(request).data.data  # type: ignore[misc]
