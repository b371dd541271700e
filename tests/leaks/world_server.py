"""`glovebox serve` for the two-world test. Its first argument is Python to run before it starts.

It differs from the real server only so that two runs of it can be compared, and so that a session
can reach the failures that a sound enclave on a large machine never has.
"""

import random
import sys
import threading
from types import SimpleNamespace

import numpy as np

from glovebox.cli.main import main
from glovebox.enclave import memory, server
from glovebox.enclave.planner import sharing
from glovebox.enclave.private import chance
from glovebox.enclave.randomness import Generator
from glovebox.enclave.session import Session
from glovebox.ops.elementwise import Elementwise
from glovebox.sealed import arrays, keys
from glovebox.wire import channel

# Salts and the ids of spools are public, and now equal in both worlds. Keys still differ.
arrays.os = keys.os = SimpleNamespace(urandom=random.Random(0).randbytes)

# A private run may release its noisy sums. With the same noise and without the sums, all else that
# it releases must be equal. A sum that is not finite still shows.
chance.Generator = lambda: Generator(bytes(32))
noisy = chance.Chance.noisy
chance.Chance.noisy = lambda self, sums, deviation: noisy(self, sums * 0, deviation)

sharing.Product.pays = lambda product, plain: min(product.tile) >= 32
sharing.TILE = 64
server._HEARTBEAT_SECONDS, channel._SPIN_SECONDS = 0.02, 0


class Fail(Elementwise, name="fail"):
    """Fails for every value, and tells them all to whoever sees its exception."""

    def kernel(self, x, out):
        raise ValueError(x.tobytes())


def scarce(size, dtype):
    if size > 6 << 20:
        raise MemoryError
    return np.empty(size, dtype)


memory.np = SimpleNamespace(empty=scarce, uint8=np.uint8)

# A request gives its memory back just after its reply. The next one waits for that.
turn, mine = threading.Lock(), threading.local()
admit, end_request, close = Session.admit, Session.end_request, Session.close


def admit_in_turn(session, size):
    mine.held = turn.acquire()
    return admit(session, size)


def end_turn(session):
    end_request(session)
    if vars(mine).pop("held", False):
        turn.release()


def close_and_pardon(session):
    """Later sessions need the workers that this one made lie."""
    close(session)
    if not session._shared.clients._clients:
        session._shared.workers.banned.clear()


Session.admit, Session.end_request, Session.close = admit_in_turn, end_turn, close_and_pardon
exec(sys.argv[1])
main(["serve", *sys.argv[2:]])
