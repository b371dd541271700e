"""All that the host sees of one world, apart from ciphertext and time."""

import contextlib
import itertools
import socket
from typing import NamedTuple

import numpy as np
from whole_files import CheckpointReader

from glovebox.attest.evidence import report_data
from glovebox.enclave.shares.arithmetic import Shares
from glovebox.errors import IntegrityError
from glovebox.sealed.header import MAC_SIZE, MAGIC, header_size, parse_header
from glovebox.sealed.keys import share_of, tag_of
from glovebox.sealed.owner_result import ResultReader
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


class Keys(NamedTuple):
    """The keys of a session's tables. The owners' only tell the test what is ciphertext."""

    hosts: list
    owners: list


def seen(deed, reply, keys):
    """Only the fields that are named here may hold ciphertext. Any other must be equal."""
    view = dict(reply)
    for name in {"header", "data"} & set(reply):
        view[name] = sealed_view(bytes(reply[name]), keys)
    values = reply.get("values", ())
    view["values"] = [(value.dtype.str, value.shape) for value in values]
    return Seen(deed, frozen(view), tuple(value.tobytes() for value in values))


def greeting_view(reply, hello, world):
    """An enclave's public keys are new in each run. They must be those that it started with."""
    view = dict(reply)
    if "grant_key" in reply:
        view["grant_key"] = _unless(reply["grant_key"], world.grant_key)
    if "report" in reply:
        due = report_data(hello["nonce"], world.fingerprint, world.grant_key)
        view["report"] = _unless(reply["report"], due)
    return view


def _unless(found, due):
    return None if found == due else found


def header_of(data):
    return parse_header(data[: header_size(data)]) if data.startswith(MAGIC) else None


def sealed_view(data, keys, whole=False):
    """The size, the public header if there is one, and the contents if the host's keys open it.

    Runs of zeros give plaintext away. A header or a `whole` file that no keys open is shown as it
    is, unless it is a spool's, whose key is the enclave's own.
    """
    view = len(data), data.count(bytes(7))
    if not (header := header_of(data)):
        return view
    opened = None
    if header.kind != "table" and not (opened := _opened(header, data, keys.hosts)):
        owners = _opened(header, data, keys.hosts + keys.owners)
        if not owners or (whole and owners == "the header"):
            return data
    # A header's last bytes may be zeros, and its MAC's first.
    public = header.raw[: -len(header.tags) - MAC_SIZE]
    return len(data), public, data.count(bytes(7), len(header.raw)), opened


def _opened(header, data, keys):
    keys, opened = [key for key in keys if key.id in header.tables], None
    for some in itertools.combinations(keys, len(header.tables)):
        with contextlib.suppress(IntegrityError):
            reader = (ResultReader if header.kind == "result" else CheckpointReader)(header, some)
            # Tags are ciphertext only if they are those that are due, in an order that is public.
            tags = sorted((key.id, tag_of(share_of(key, header.digest))) for key in some)
            if header.tags not in (b"", b"".join(tag for _, tag in tags)):
                return None
            opened = "the header"
            reader.feed(data[len(header.raw) :])
            opened = reader.finish()
    return opened


def shares_in(request):
    """By side. The right side of a request that names it is not a share."""
    sides = ["left"] if request["name"] else ["left", "right"]
    return {side: Shares(*request[side]) for side in sides}


def workers_view(request):
    """A worker's parts are ciphertext only if their sum is spread over all of int32."""
    view = dict(request)
    for side, shares in shares_in(request).items():
        total = sum(map(shares.expand, range(len(shares.parts))))
        parts = [(type(part), len(part)) for part in shares.parts]
        view[side] = parts, *shares[1:], None if total.max() > 1 << 30 else total
    return frozen(view)


def pooled_view(requests):
    """What workers learn who put all their parts together: the sum of each side's tiles."""
    parts = {
        (side, part if isinstance(part, bytes) else part.tobytes()): shares.expand(index)
        for request in requests
        for side, shares in shares_in(request).items()
        for index, part in enumerate(shares.parts)
    }
    totals = {}
    for (side, _), part in parts.items():
        totals[side, part.shape] = totals.get((side, part.shape), 0) + part
    return frozen(totals)


def difference(first, second, allowance):
    """In words, what differs beyond `allowance` bytes of plain values. None if nothing does."""
    for number, (a, b) in enumerate(itertools.zip_longest(first, second, fillvalue=Seen("", None))):
        if a.reply == b.reply:
            allowance -= sum(len(x) for x, y in zip(a.released, b.released, strict=True) if x != y)
        if a.reply != b.reply or allowance < 0:
            return f"answer {number}, to {a.deed}:\n{a[1:]!r:.2000}\n{b[1:]!r:.2000}"
    return None
