"""Frames over a socket."""

import os
import select
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from glovebox.wire import codec
from glovebox.wire.codec import CAPS, Caps, Message

_WRITE_SIZE = 1 << 16
# Waking an idle processor takes about as long as a small request, so a wait spins first.
_SPIN_SECONDS = 0.0004


class MessageDropped(MemoryError):
    """There was no memory for a message's arrays. They were skipped, so the stream is intact."""


class Channel:
    """Raises OSError if the peer is gone or silent, and EnclaveError if it breaks the framing.

    After either, the position in the stream is lost and the channel can only be closed.
    """

    def __init__(self, socket: Any) -> None:
        self.socket = socket  # An SSLSocket, or a BulkSocket.

    def send(self, pieces: Iterable[bytes | memoryview]) -> None:
        """Write the pieces of one or more frames, joining small ones into one write."""
        small = bytearray()
        for piece in pieces:
            if len(piece) < _WRITE_SIZE:
                small += piece
            if small and max(len(small), len(piece)) >= _WRITE_SIZE:
                self.socket.sendall(small)
                small.clear()
            if len(piece) >= _WRITE_SIZE:
                # In parts, so that the timeout limits a stall and not the whole transfer.
                for start in range(0, len(piece), 16 * _WRITE_SIZE):
                    self.socket.sendall(piece[start : start + 16 * _WRITE_SIZE])
        if small:
            self.socket.sendall(small)

    def wait(self) -> None:
        """Block until there is something to read. Being interrupted here loses nothing."""
        if not self.socket.pending():
            until = time.monotonic() + _SPIN_SECONDS
            while hasattr(os, "sched_yield") and time.monotonic() < until:
                if self.has_input():
                    return
                os.sched_yield()
            if not self.has_input(self.socket.gettimeout()):
                raise TimeoutError

    def has_input(self, timeout: float | None = 0) -> bool:
        """Whether the peer has sent more, or hung up. Any thread may ask."""
        if not hasattr(select, "poll"):  # Windows. Elsewhere, select fails on high descriptors.
            return bool(select.select([self.socket], [], [], timeout)[0])
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(None if timeout is None else 1000 * timeout))

    def receive(
        self, caps: Caps = CAPS, admit: Callable[[int], bool] = lambda size: True
    ) -> Message | None:
        """The next message, or None for a heartbeat.

        `admit` is given the size of its arrays before they take memory. If it says no, they are
        skipped, and the message is empty. Raises MessageDropped if the system says no.
        """
        (length,) = codec.LENGTH.unpack(self._read(codec.LENGTH.size))
        if not length:
            return None
        codec.check_size(length, 0, caps)
        message, arrays = codec.decode(self._read(length), caps)
        if not admit(size := sum(array.nbytes for array in arrays)):
            self._skip(size)
            return {}
        if not all(array.flags.writeable for array in arrays):
            del message, arrays
            self._skip(size)
            raise MessageDropped(
                f"this process has no memory for the {size:,} bytes that it was sent. Free some, "
                "or ask for the values in slices"
            )
        for array in arrays:
            self._fill(codec.raw(array))
            if array.dtype == bool:  # Kernels rely on a boolean being 0 or 1.
                np.minimum(array.view(np.uint8), 1, out=array.view(np.uint8))
        return message

    def close(self) -> None:
        self.socket.close()

    def _skip(self, size: int) -> None:
        for start in range(0, size, _WRITE_SIZE):
            self._read(min(size - start, _WRITE_SIZE))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        self._fill(memoryview(data))
        return data

    def _fill(self, view: memoryview) -> None:
        while view:
            count = self.socket.recv_into(view, min(len(view), 16 * _WRITE_SIZE))
            if not count:
                raise ConnectionResetError
            view = view[count:]
