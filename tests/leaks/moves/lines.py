"""Moves that open and end connections, and reserve memory for them."""

import msgpack
from leaks.lies import altered
from leaks.moves.common import move, rare
from leaks.moves.files import load
from leaks.sight import Line
from leaks.worlds import HELLO, MEMORY

from glovebox.enclave.server import MAX_CONNECTIONS
from glovebox.wire import codec

_BAD_FRAMES = [b"\x01\0\0\0\xc1", b"\x01\0\0\0\x07", b"\xff" * 4]
_BAD_FRAMES += [b"".join(codec.encode({"x": x})) for x in ([{}] * 20, msgpack.ExtType(1, b"0"))]


@move(2)
def connect(host, held):
    if len(host.lines) < 3:
        yield from load(host, host.connect())


@move(0.7)
def greet_badly(host, held, every_way=False):
    dice = host.dice
    hellos = [HELLO | {"protocol": 1}, HELLO | {"token": "x"}, HELLO | {"nonce": b""}]
    hellos += [HELLO | {"nonce": dice.randbytes(32)}, altered(dice, HELLO, host.ids)]
    for hello in hellos if every_way else [dice.choice(hellos)]:
        host.connect(hello)


@move(0.5)
def hang_up(host, held):
    """Perhaps in the middle of a frame, or after one that is no message."""
    fresh = host.dice.random() < 0.3
    line = Line(host.world.address) if fresh else held.line
    if host.dice.random() < 0.7:
        line.send(host.dice.choice(_BAD_FRAMES))
        host.note("a bad frame", line.receive())
    else:
        line.send(b"".join(codec.encode({"type": "memory"}))[:-1])
    line.close() if fresh else host.hang_up(held)


@move(3)
def reserve(host, held):
    (id,), size = host.new_ids(1), host.dice.choice([0, 1000, MEMORY // 3, MEMORY - 50_000, MEMORY])
    host.ask(held, "memory")
    host.ask(held, "reserve", id=id, bytes=size)
    for _ in range(host.dice.randint(0, 6)):
        yield
    host.ask(held, "free", ids=[id])


@rare
def greet_in_every_way(host, held):
    greet_badly(host, held, every_way=True)


@rare
def send_each_bad_frame(host, held):
    for frame in _BAD_FRAMES:
        if other := host.connect():
            other.line.send(frame)
            host.note("a bad frame", other.line.receive())
            host.hang_up(other)


@rare
def reserve_too_often(host, held):
    for id in (ids := list(range(-99, -30))):
        host.ask(held, "reserve", True, id=id, bytes=0)
    host.ask(held, "free", True, ids=ids)


@rare
def open_too_many(host, held):
    for extra in filter(None, [host.connect() for _ in range(MAX_CONNECTIONS)]):
        host.hang_up(extra)
