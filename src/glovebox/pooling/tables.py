"""A table that all members have a grant for, and how each of them opens it."""

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from glovebox.client.seat import ReadSpans, Seat, SeatTable
from glovebox.client.session import Handle
from glovebox.core.types import Array, TensorType, named_dtype
from glovebox.errors import IntegrityError
from glovebox.sealed.header import Header, parse_header
from glovebox.wire.requests import FetchDataRequest, FetchRequest, LoadRequest


class SealedFile:
    """An open file, which may since have been renamed or deleted."""

    def __init__(self, path: str) -> None:
        # Without blocking, in case another machine has a pipe of this name.
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def matches(self, header: bytes, size: int) -> bool:
        return size == self.size and os.pread(self._descriptor, len(header), 0) == header

    def read(self, spans: Sequence[tuple[int, int]]) -> Array:
        """The bytes at these offsets and sizes, one after another."""
        data, done = np.empty(sum(size for _, size in spans), np.uint8), 0
        for offset, size in spans:
            if os.preadv(self._descriptor, [data[done : done + size].data], offset) < size:
                raise IntegrityError("The file is cut short. Copy it again, and load it.")
            done += size
        return data


@dataclass(eq=False)
class SharedTable:
    """A table under one grant for the pool, on the driver. It may be loaded under others too."""

    header: Header
    file: SealedFile
    grants: Mapping[int, bytes]  # By rank.


def find_file(path: str, header: bytes, size: int) -> SealedFile | None:
    """The driver's file, if this machine has the same one at that path."""
    try:
        file = SealedFile(path)
        return file if file.matches(header, size) else None
    except OSError:
        return None


def open_table(
    seat: Seat, raw: bytes, grant: bytes, path: str, size: int, read: ReadSpans | None
) -> bool:
    """A job. It reads no row. Without `read` it needs the file, and says whether it found it."""
    if read is None:
        if (file := find_file(path, raw, size)) is None:
            return False
        read = file.read
    session, header = seat.session, parse_header(raw)
    stream, statistics, fetch = Handle(session), Handle(session), Handle(session)
    session.call(LoadRequest(raw, grant, [stream.id, statistics.id], streamed=True))
    first = header.columns[0]
    label = Handle(session, TensorType((0, *first.shape), named_dtype(first.dtype)))
    session.call(FetchRequest(fetch.id, stream.id, [0], 0))
    (label.free,) = session.call(FetchDataRequest(fetch.id, [label.id], [], [], b"")).free
    stream.free = label.free
    seat.tables[header.digest] = SeatTable(header, path, stream, label, read)
    return True
