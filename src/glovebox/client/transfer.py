"""Sends a sealed file to the enclave, piece by piece."""

from typing import Any, BinaryIO

import numpy as np

from glovebox.client.session import Handle, Session


def send_file(session: Session, stream: BinaryIO, handles: list[Handle], **start: Any) -> None:
    """Send the request `start`, and then the rest of a file that holds the values of `handles`."""
    piece = np.empty(session.sizes.piece, np.uint8)
    with session.lock:
        session.request({**start, "ids": [handle.id for handle in handles]})
        while size := stream.readinto(piece):  # type: ignore[attr-defined]
            session.request({"type": "load_data", "data": piece[:size]})
        reply = session.request({"type": "load_data", "data": b""})
    for handle, free in zip(handles, reply["free"], strict=True):
        handle.free = free
