"""Values on their way between a pool's members, as a sealed checkpoint in memory."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from glovebox.client.session import Handle, Session
from glovebox.client.transfer import sealed_pieces
from glovebox.core.types import Array, TensorType, named_dtype
from glovebox.errors import UnsupportedError
from glovebox.sealed.header import Header, parse_header
from glovebox.wire.requests import ExportRequest, LoadDataRequest, RestoreRequest

# The name of a value that is there only to bring a table's key.
_ANCHOR = "glovebox anchor"


class Parcel(NamedTuple):
    """Plain data, which any member can open. The values keep their labels, but not their caveats.

    The header names the values and their tables. Opening the parcel authenticates it.
    """

    raw_header: bytes
    pieces: list[Array]

    @property
    def header(self) -> Header:
        return parse_header(self.raw_header)

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


def seal(session: Session, values: Mapping[str, Handle], anchor: Handle) -> Parcel:
    """Values that depend on no table are sealed under that of `anchor`, and keep no label."""
    try:
        return _sealed(session, values)
    except UnsupportedError:
        return _sealed(session, {**values, _ANCHOR: anchor})


def _sealed(session: Session, values: Mapping[str, Handle]) -> Parcel:
    stream, ids = Handle(session), [handle.id for handle in values.values()]
    header = session.call(ExportRequest(stream.id, list(values), ids)).header
    pieces = [
        np.frombuffer(piece, np.uint8)
        for place, value in enumerate(values.values())
        for piece in sealed_pieces(session, stream, place, value)
        if piece  # An empty piece would end the upload.
    ]
    return Parcel(header, pieces)


def unseal(session: Session, parcel: Parcel) -> dict[str, Handle]:
    """The values by name, in order. Raises IntegrityError if the parcel was altered."""
    arrays = parcel.header.arrays
    handles = [Handle(session, TensorType(a.shape, named_dtype(a.dtype))) for a in arrays]
    with session.lock:
        session.call(RestoreRequest(parcel.raw_header, [handle.id for handle in handles]))
        for piece in parcel.pieces:
            session.call(LoadDataRequest(piece))
        reply = session.call(LoadDataRequest(b""))
    for handle, free in zip(handles, reply.free, strict=True):
        handle.free = free
    return {a.name: handle for a, handle in zip(arrays, handles, strict=True) if a.name != _ANCHOR}
