"""Memory that an enclave has promised is there, whatever other clients do."""

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from privately import Sums
from support import Served, fill

import glovebox as gb
from glovebox.client.session import Handle
from glovebox.enclave.memory import Lease, Memory, MemoryPool, Reservation
from glovebox.wire.codec import NoRoomError

PRIVACY = gb.Privacy(1.0, 1e-5, 1.0)
BUDGET = {"epsilon": 1, "delta": 1e-5}


def test_a_reservation_serves_its_own_pool_and_no_other():
    memory = Memory(100)
    mine, theirs = MemoryPool(memory), MemoryPool(memory)
    before, reservation = Lease(mine, 10), Reservation(mine, 50)
    with pytest.raises(NoRoomError, match="has 40 of 100 free"):
        Lease(theirs, 41)
    rest = Lease(theirs, 40)
    for _ in range(2):  # What is given back stays reserved.
        inside = Lease(mine, 50)
        with pytest.raises(NoRoomError):
            Lease(mine, 1)
        del inside
        assert memory.used == 100
    del reservation
    assert memory.used == 50
    del before, rest
    assert memory.used == 0


def test_a_kernels_scratch_counts_towards_the_limit():
    """Both programs have the same values, but only one needs working copies of them."""
    with Served("--memory", "44M") as server, server.connect() as box:
        x = gb.broadcast_to(box.encrypt(1.0), (1000, 1000)) * box.encrypt(np.arange(1000.0))
        x = box.compute(x)
        assert box.decrypt((x @ x)[0, 0]) == 0
        held = box.compute(x + 1), box.compute(x + 2)
        assert box.decrypt((x @ x)[0, 0]) == 0
        with pytest.raises(gb.EnclaveError, match="this request needs"):
            box.decrypt(gb.linalg.inv(x)[0, 0])
        del held


def test_a_refusal_gives_all_that_a_run_needs():
    with Served("--memory", "64M") as server, server.connect() as box:
        large = gb.broadcast_to(box.encrypt(np.float32(1)), (9_000_000,)) + 1
        with pytest.raises(NoRoomError, match=r"needs 72,0\d\d,\d+ bytes.* has 67,"):
            box.compute(large)


def test_a_private_run_finishes_after_another_client_has_filled_the_memory(owner):
    with Served("--memory", "8M") as server, server.connect() as box, server.connect() as other:
        table = owner.lend({"x": np.ones((100, 3000), np.float32)}, box, server, **BUDGET)
        sums = Sums(box, [table["x"]], lambda x: [x], PRIVACY, steps=5)
        for _ in range(5):
            ballast = fill(other)
            (found,) = sums.step()
            assert np.isfinite(found).all()
            del ballast
        assert table.budget.epsilon == 0


def test_a_private_run_that_cannot_have_its_memory_costs_nothing(owner):
    with Served("--memory", "8M") as server, server.connect() as box, server.connect() as other:
        table = owner.lend({"x": np.ones((100, 3000), np.float32)}, box, server, **BUDGET)
        gap = other.encrypt(np.zeros(100_000, bool))
        ballast = fill(other)
        del gap
        other._session.request({"type": "memory"})
        with pytest.raises(NoRoomError):
            Sums(box, [table["x"]], lambda x: [x], PRIVACY)
        assert table.budget.epsilon == 1
        del ballast


def reserve(box, size):
    handle = Handle(box._session)
    box._session.request({"type": "reserve", "id": handle.id, "bytes": size})
    return handle


def test_a_client_waits_for_work_to_end_but_not_for_idle_values(monkeypatch):
    with Served("--memory", "8M") as server, server.connect() as box, server.connect() as other:
        workspace, refused = [reserve(other, 7 << 20)], threading.Event()
        monkeypatch.setattr("glovebox.client.session.time.sleep", lambda _: refused.set())
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(box.encrypt, np.ones(1 << 20, bool))
            assert refused.wait(60)
            assert not waiting.done()
            workspace.clear()
            other._session.flush()
            kept = waiting.result(60)
        ballast = fill(other)
        refused.clear()
        with pytest.raises(NoRoomError, match="drop Secrets"):
            box.compute(~kept)
        assert not refused.is_set()
        del ballast


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the limit of a running process")
def test_a_mean_is_streamed_if_other_clients_hold_the_room_for_its_column(owner):
    x = np.random.default_rng(0).standard_normal((40_000, 49), np.float32)
    with Served("--memory", "32M") as server, server.connect() as box, server.connect() as other:
        ballast = [other.encrypt(np.zeros(1 << 20, bool)) for _ in range(26)]
        table = owner.lend({"x": x}, box, server, open=True)
        np.testing.assert_allclose(box.decrypt(table["x"].mean(0)), x.mean(0), atol=1e-6)
        del ballast


@pytest.mark.parametrize("reduce", ["mean", "std", "max"])
def test_features_of_a_resident_table_are_reduced_in_chunks_if_they_do_not_fit(owner, reduce):
    codes = np.random.default_rng(0).integers(0, 400, 50_000)
    with Served("--memory", "32M") as server, server.connect() as box:
        table = owner.lend({"c": [f"{code:03}" for code in codes]}, box, server, open=True)
        x = table.features(["c"])
        assert not x._node.streamed
        expected = getattr(np.eye(400)[codes], reduce)(0)
        np.testing.assert_allclose(box.decrypt(getattr(gb, reduce)(x, 0)), expected, rtol=1e-5)
        with pytest.raises(NoRoomError, match="this request needs"):
            box.decrypt(gb.sort(x, 0).sum(0))


def test_a_machine_with_less_memory_than_the_limit_wastes_no_budget(owner):
    with Served("--memory", "4G") as server, server.connect() as box:
        policy = BUDGET | {"reveal_bytes": 8, "void_guarantee": True}
        table = owner.lend({"x": np.arange(9.0)}, box, server, **policy)
        process = server.process.pid
        used = int(Path(f"/proc/{process}/statm").read_text().split()[0]) * resource.getpagesize()
        resource.prlimit(process, resource.RLIMIT_AS, (used + (200 << 20), resource.RLIM_INFINITY))
        wide = lambda x, length: gb.cumsum(gb.broadcast_to(x[:1], (length,)))  # noqa: E731
        with pytest.raises(gb.EnclaveError, match="less memory than its limit"):
            box.decrypt(wide(table["x"], 50_000_000)[-1])
        with pytest.raises(gb.EnclaveError, match="less memory than its limit"):
            Sums(box, [table["x"]], lambda x: [wide(x, 50_000_000)[-1:]], PRIVACY)
        with pytest.raises(gb.EnclaveError, match="less memory than its limit"):
            box.encrypt(np.zeros(300 << 20, bool))
        assert table.budget.epsilon == 1
        assert box.decrypt(table["x"].sum()) == 36
