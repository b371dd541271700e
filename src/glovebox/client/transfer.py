"""Sends a sealed file to the enclave, piece by piece."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from glovebox.client.session import Handle, Session
from glovebox.wire.requests import LoadDataRequest, LoadRequest, RestoreRequest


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
