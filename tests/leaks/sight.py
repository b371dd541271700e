"""All that the host sees of one world, apart from ciphertext and time."""

import contextlib
import itertools
import socket
from typing import NamedTuple

import numpy as np

from glovebox.errors import IntegrityError
from glovebox.sealed import CheckpointReader, ResultReader, header_size, parse_header
from glovebox.sealed.header import MAC_SIZE, MAGIC
from glovebox.wire import tls
from glovebox.wire.channel import Channel

_PATIENCE = 120


class Line:
    """One connection, with no client in between."""

    def __init__(self, address):
        self.channel = Channel(tls.connect(address, _PATIENCE)[0])

    def send(self, *pieces):
        with contextlib.suppress(ConnectionError):
            self.channel.send(pieces)

    def receive(self):
        """The next reply. Heartbeats tell only the time."""
        try:
            while (reply := self.channel.receive()) is None:
                pass
        except TimeoutError:
            raise
        except OSError:
            return {"hung up": True}
        return reply

    def close(self):
        """Returns when the enclave has hung up too, and so has freed what this line held."""
        with contextlib.closing(self.channel), contextlib.suppress(ConnectionError):
            with contextlib.suppress(OSError):
                self.channel.socket.shutdown(socket.SHUT_WR)
            while self.channel.socket.recv(1 << 16):
                pass


class Seen(NamedTuple):
    """The answer to one thing that the host did. `released` are its plain values, as bytes."""

    deed: str
    reply: object
    released: tuple = ()


def frozen(value):
    """Comparable, bit for bit and in order."""
    match value:
        case np.ndarray():
            return value.dtype.str, value.shape, value.tobytes()
        case dict():
            return [(name, frozen(item)) for name, item in value.items()]
        case list() | tuple():
            return list(map(frozen, value))
    return repr(value)


def seen(deed, reply, hosts_keys):
    """Only the fields that are named here may hold ciphertext. Any other must be equal."""
    view = dict(reply)
    for name in {"file", "header", "data"} & set(reply):
        view[name] = sealed_view(bytes(reply[name]), hosts_keys)
    if "grant_key" in reply:  # A public key, and new in each run of an enclave.
        view["grant_key"] = len(reply["grant_key"])
    values = reply.get("values", ())
    view["values"] = [(value.dtype.str, value.shape) for value in values]
    return Seen(deed, frozen(view), tuple(value.tobytes() for value in values))


def sealed_view(data, hosts_keys):
    """The size, the public header if there is one, and the contents if the host's keys open it."""
    if not data.startswith(MAGIC):
        return len(data)
    header = parse_header(data[: header_size(data)])
    keys = [key for key in hosts_keys if key.id in header.tables]
    opened = None
    for some in itertools.combinations(keys, len(header.tables)):
        with contextlib.suppress(IntegrityError):
            reader = (ResultReader if header.kind == "result" else CheckpointReader)(header, some)
            opened = "the header"
            reader.feed(data[len(header.raw) :])
            opened = reader.finish()
    return len(data), header.raw[:-MAC_SIZE], opened


def workers_view(request):
    """Shares are ciphertext. The right side of a request that names it is not a share."""
    view = dict(request)
    for side in {"left", "right"} & set(request):
        if side == "left" or request["name"] is None:
            parts, *rest = request[side]
            view[side] = [(type(part), len(part)) for part in parts], rest
    return frozen(view)


def difference(first, second, allowance):
    """In words, what differs beyond `allowance` bytes of plain values. None if nothing does."""
    for number, (a, b) in enumerate(itertools.zip_longest(first, second, fillvalue=Seen("", None))):
        if a.reply == b.reply:
            allowance -= sum(len(x) for x, y in zip(a.released, b.released, strict=True) if x != y)
        if a.reply != b.reply or allowance < 0:
            return f"answer {number}, to {a.deed}:\n{a[1:]!r:.2000}\n{b[1:]!r:.2000}"
    return None
