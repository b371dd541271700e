"""An enclave stops work that its host no longer waits for, and that costs no grant."""

import subprocess
import sys

import numpy as np
import psutil
import pytest
from privately import Sums
from support import ROOT, Served, eventually

import glovebox as gb
from glovebox.core.secret import placeholder
from glovebox.training.loop import Loop


def endless_loop(box, table):
    total, column = (placeholder(x._node.type) for x in (table["x"].sum(), table["x"]))
    loop = Loop(box._session, [(total, total + column.sum())], [], [column], [])
    loop.run(10**12, [np.zeros(()), *box._runtime.handles([table["x"]])])


def long_program(box, table):
    """Hours of kernels, with no loop around them."""
    x = gb.broadcast_to(table["x"][:1], (2000, 2000))
    for _ in range(20_000):
        x = x @ x
    box.compute(x.sum())


def private_steps(box, table):
    privacy = gb.Privacy(0.5, 1e-6, 1.0)
    sums = Sums(box, [table["x"]], lambda x: [x], privacy, rate=0.01, steps=10**9)
    sums.run.advance(10**9, sums.state)


WORK = [endless_loop, long_program, private_steps]


@pytest.fixture
def lent(owner):
    with Served("--memory", "300M") as server:
        sealed = owner.seal({"x": np.arange(100.0)})
        policy = {"reveal_bytes": 8, "epsilon": 1, "delta": 1e-5, "void_guarantee": True}
        yield server, sealed, owner.grant(sealed, server, **policy)


def cpu_seconds(server):
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def is_at_work(server):
    """Waits until it has computed for longer than planning takes."""
    start = cpu_seconds(server)
    return eventually(lambda: cpu_seconds(server) > start + 2, seconds=120)


@pytest.mark.parametrize("work", WORK)
def test_the_call_after_ctrl_c_is_answered(lent, work, ctrl_c, monkeypatch):
    server, sealed, grant = lent
    with server.connect() as box:
        table, channel = box.load(sealed, grant=grant), box._session.connection._channel
        wait, start, beats = channel.wait, cpu_seconds(server), []

        def interrupt_once_at_work(*args):
            if cpu_seconds(server) > start + 2:
                beats.append(1)
                assert len(beats) < 100, "the enclave computes on"
                if len(beats) == 1:
                    ctrl_c(after=0)
            return wait(*args)

        monkeypatch.setattr(channel, "wait", interrupt_once_at_work)
        with pytest.raises(KeyboardInterrupt):
            work(box, table)
        assert box.decrypt(table["x"].sum()) == 4950
        assert table.budget.epsilon == (0.5 if work is private_steps else 1)


HOST = """
import sys, numpy as np, glovebox as gb
sys.path[:0] = sys.argv[1:3]
import test_stopping
box = gb.Enclave.connect(sys.argv[3], trust_key=sys.argv[4])
table, ballast = box.load(sys.argv[5], grant=sys.argv[6]), box.encrypt(np.ones(90 << 20, bool))
print(flush=True)
getattr(test_stopping, sys.argv[7])(box, table)
"""


@pytest.mark.parametrize("work", WORK)
def test_a_killed_host_gives_back_its_memory_in_the_middle_of_a_request(lent, work):
    server, sealed, grant = lent
    places = ROOT / "tests", ROOT / "tests" / "enclave"
    words = *places, server.address, server.fingerprint, sealed, grant, work.__name__
    with subprocess.Popen([sys.executable, "-c", HOST, *words], stdout=subprocess.PIPE) as host:
        try:
            host.stdout.readline()
            assert is_at_work(server)
            assert host.poll() is None
        finally:
            host.kill()
    with server.connect() as box:
        one = box.encrypt(True)

        def has_room():
            try:
                return box.compute(~gb.broadcast_to(one, (120 << 20,))).size
            except gb.EnclaveError:
                return False

        assert eventually(has_room)
        assert box.decrypt(box.load(sealed, grant=grant)["x"].sum()) == 4950
