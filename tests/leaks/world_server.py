"""`glovebox serve` for the two-world test. Its first argument is Python to run before it starts.

It differs from the real server only so that two runs of it can be compared, and so that a session
can reach the failures that a sound enclave on a large machine never has.
"""

import contextlib
import gc
import os
import random
import sys
import threading
import warnings
from types import SimpleNamespace

import numpy as np

from glovebox.attest.evidence import Evidence
from glovebox.cli.main import main
from glovebox.enclave import activity, memory, policy, server, session
from glovebox.enclave.dp import noise, sampling
from glovebox.enclave.dp.measurement import PaidCall
from glovebox.enclave.dp.mechanism import Mechanism
from glovebox.enclave.planner import sharing
from glovebox.enclave.randomness import Generator
from glovebox.enclave.session import EnclaveSession
from glovebox.enclave.shares import links
from glovebox.primitives.elementwise import Elementwise
from glovebox.sealed import arrays, keys
from glovebox.wire import channel, codec

# Salts and the ids of spools are public, and now equal in both worlds. Keys still differ.
arrays.os = keys.os = SimpleNamespace(urandom=random.Random(0).randbytes)

# A private run or a measurement may release its noisy sums. With the same noise and without the
# sums, all else that it releases must be equal. A sum shows if clipped rows could not add up to it.
noise.Generator = lambda: Generator(bytes(32))
sampling.Generator = lambda: Generator(b"1" * 32)
add_noise, run, release = noise.NoiseSource.add_noise, Mechanism.run, PaidCall.release


def run_within_bounds(mechanism, *args):
    mechanism._noise.most = 1.01 * mechanism.params.clip_norm * mechanism.rows
    return run(mechanism, *args)


def release_within_bounds(call, measurement):
    measurement.plan.noise.most = 1.01 * measurement.plan.norm * measurement._next_row
    return release(call, measurement)


def noise_alone(self, sums, deviation):
    return add_noise(self, sums * (not np.linalg.norm(sums) <= self.most), deviation)


Mechanism.run, noise.NoiseSource.add_noise = run_within_bounds, noise_alone
PaidCall.release = release_within_bounds

sharing.Product.pays = lambda product, plain: (
    min(product.tile) >= 32 and (plain is not None or product.tile[0] > 32)
)
sharing.TILE = 64
server._HEARTBEAT_SECONDS, channel._SPIN_SECONDS = 0.02, 0
# A busy machine must not make one world run out of patience.
activity._IDLE_SECONDS = links._RETRY_SECONDS = 1e9
server._GREETING_SECONDS = links._CONNECT_SECONDS = links._SILENCE_SECONDS = 120
server.make_evidence = lambda data: Evidence("sgx", data)


class Fail(Elementwise, name="fail"):
    """Fails for every value, and tells them all to whoever sees its exception."""

    def kernel(self, x, out):
        raise ValueError(x.tobytes())


def scarce(shape, dtype):
    if (array := np.empty(shape, dtype)).nbytes > 6 << 20:
        raise MemoryError
    return array


def probed(size, dtype):
    if mine.breaks == "for memory":
        raise MemoryError
    scarce(size, dtype)


codec.np = SimpleNamespace(**vars(np) | {"empty": scarce})
memory.np, memory._SMALLEST_PROBE = SimpleNamespace(empty=probed, uint8=np.uint8), 0

# A request gives its memory back just after its reply. The next one waits for that.
turn, mine = threading.Lock(), threading.local()
admit, end_request, close = EnclaveSession.admit, EnclaveSession.end_request, EnclaveSession.close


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
    if not session._state.enclave.clients._clients:
        session._state.enclave.workers.banned.clear()
        if session._state.enclave.memory.used:
            print(os.getpid(), "holds memory until the garbage collector runs")
        gc.collect(0)  # Or a long run would fill the machine, in the world that never sweeps.


EnclaveSession.admit, EnclaveSession.end_request = admit_in_turn, end_turn
EnclaveSession.close = close_and_pardon


def answer_or_break(session, message, answer=EnclaveSession.answer):
    """A request's field `breaks` makes it fail: "at once", "for memory" or "on plaintext".

    Its field `stopped` has it stopped before its first kernel, as the fastest heartbeat would.
    """
    mine.breaks = message.get("breaks")
    if message.get("stopped"):
        session.stop()
    return answer(session, message)


def breakable(handler):
    def handle(state, request):
        if mine.breaks == "at once":
            raise ValueError(state)
        return handler(state, request)

    return handle


@contextlib.contextmanager
def breakable_on_plaintext(label, void_grants_on_error=policy.void_grants_on_error):
    with void_grants_on_error(label):
        if mine.breaks == "on plaintext":
            raise ValueError([account.grant.table.key for account in label])
        yield


session.HANDLERS.update({kind: breakable(handler) for kind, handler in session.HANDLERS.items()})
EnclaveSession.answer, policy.void_grants_on_error = answer_or_break, breakable_on_plaintext


_NEVER = {"open", "os.link", "os.mkdir", "os.rename", "os.symlink", "socket.sendto"}
_NEVER |= {"os.exec", "os.fork", "os.posix_spawn", "os.system", "subprocess.Popen"}


def tell_of_system_calls(event, args):
    """The host serves the files and the network.

    No two worlds have one process id, so any write or new process counts as a difference.
    """
    if event == "socket.connect":
        print("connects to", args[1])
    elif event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
        print("reads", args[0])
    elif event in _NEVER:
        print(os.getpid(), event, args)


def serve_watched(listener, serve=server.Listener.serve):
    # By default a warning is printed once, and so sooner or later alike in both worlds.
    warnings.simplefilter("always", RuntimeWarning)
    sys.dont_write_bytecode = True
    sys.addaudithook(tell_of_system_calls)
    gc.freeze()
    serve(listener)


server.Listener.serve = serve_watched
exec(sys.argv[1])
main(["serve", *sys.argv[2:]])
