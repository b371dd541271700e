"""Messages as bytes. No I/O happens here.

A frame is a 4-byte length, a MessagePack map of that length, and then the raw bytes of each array
that the map mentions, in order. A length of zero is a heartbeat. From a host that is waiting for a
reply, any frame tells the enclave to stop that request.
"""

import math
import struct
from typing import Any, NamedTuple, TypeAlias

import msgpack
import numpy as np

from glovebox import errors
from glovebox.errors import EnclaveError, ShapeError

Message: TypeAlias = dict[str, Any]

# Raise it to lock out enclaves that must not be trusted, even if no message has changed.
PROTOCOL = 8
LENGTH = struct.Struct("<I")
HEARTBEAT = LENGTH.pack(0)

_DTYPES = tuple(map(np.dtype, ("?", "<i4", "<i8", "<f4", "<f8", "u1")))
_MAX_RANK = 32
_MAX_MAPS = 16


class NoRoomError(EnclaveError):
    """The enclave lacks the memory. It refused from shapes alone, and the request did nothing.

    `may_pass` says that a retry may succeed: other connections' running work holds enough.
    """

    def __init__(self, text: str, shortfall: int = 0, may_pass: bool = False) -> None:
        super().__init__(text)
        self.shortfall, self.may_pass = shortfall, may_pass


class Caps(NamedTuple):
    """The most bytes that one message may have in its map, and in its arrays."""

    map: int
    arrays: int


CAPS = Caps(16 << 20, 4 << 30)
# The caps for a peer that has not yet authenticated.
GREETING_CAPS = Caps(4096, 0)


def encode(message: Message) -> list[bytes | memoryview]:
    """The pieces of a frame. Raises an Error if the peer would refuse its size or an array's."""
    head, arrays = encode_head(message)
    return [*head, *(raw(np.ascontiguousarray(array)) for array in arrays)]


def encode_head(message: Message) -> tuple[list[bytes], list[np.ndarray]]:
    """The start of a frame, and the arrays whose bytes must follow it."""
    arrays: list[np.ndarray] = []

    def describe(array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"a message cannot hold a {type(array).__name__}")
        if array.ndim > _MAX_RANK:
            raise ShapeError(f"a tensor has at most {_MAX_RANK} axes, not {array.ndim}")
        arrays.append(array)
        head = struct.pack(f"<B{array.ndim}Q", _DTYPES.index(array.dtype), *array.shape)
        return msgpack.ExtType(0, head)

    packed = msgpack.packb(message, default=describe)
    check_size(len(packed), sum(array.nbytes for array in arrays), CAPS)
    return [LENGTH.pack(len(packed)), packed], arrays


def check_size(map_bytes: int, array_bytes: int, caps: Caps) -> None:
    if map_bytes > caps.map:
        raise EnclaveError(
            f"a request of {map_bytes:,} bytes is over the limit of {caps.map:,}; "
            "evaluate a long computation in parts with box.compute"
        )
    if array_bytes > caps.arrays:
        raise EnclaveError(
            f"{array_bytes:,} bytes of arrays are over one message's limit of {caps.arrays:,}; "
            "move them in slices"
        )


def decode(packed: bytes | bytearray, caps: Caps) -> tuple[Message, list[np.ndarray]]:
    """A frame's message, and its arrays, which are still to be filled from the frame's rest.

    An array for which there is no memory becomes a read-only dummy, so that its size is known.
    """
    arrays: list[np.ndarray] = []
    total = maps = 0

    def allocate(code: int, head: bytes) -> np.ndarray:
        nonlocal total
        rank = (len(head) - 1) // 8
        if code or rank > _MAX_RANK:
            raise ValueError
        kind, *shape = struct.unpack(f"<B{rank}Q", head)
        total += math.prod(shape) * _DTYPES[kind].itemsize
        check_size(0, total, caps)
        try:
            arrays.append(np.empty(shape, _DTYPES[kind]))
        except MemoryError:
            arrays.append(np.broadcast_to(np.zeros((), _DTYPES[kind]), shape))
        return arrays[-1]

    def count(found: Message) -> Message:
        nonlocal maps
        if (maps := maps + 1) > _MAX_MAPS:  # One byte of input would cost a whole dict.
            raise ValueError
        return found

    try:
        message = msgpack.unpackb(packed, use_list=False, ext_hook=allocate, object_hook=count)
    except (ValueError, TypeError, IndexError, OverflowError, struct.error):
        message = None
    if not isinstance(message, dict):
        raise EnclaveError("the peer sent a malformed message")
    return message, arrays


def raw(data: np.ndarray | bytes) -> memoryview:
    """A view of bytes, or of those of a contiguous array."""
    return memoryview(data) if isinstance(data, bytes) else data.reshape(-1).view(np.uint8).data


def encode_error(error: errors.Error) -> Message:
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ == errors.__name__)
    message: Message = {"error": kind.__name__, "text": str(error)}
    if isinstance(error, NoRoomError):
        message |= {"full": True, "may_pass": error.may_pass}
    return message
