"""Programs as the plain data that a pool's job can take."""

import msgpack

from glovebox.core.lower import encode
from glovebox.core.program import Program, decode


def packed(program: Program) -> bytes:
    data: bytes = msgpack.packb(encode(program))
    return data


def unpacked(data: bytes) -> Program:
    return decode(msgpack.unpackb(data, use_list=False))
