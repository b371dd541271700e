"""Dishonest and failing workers."""

import contextlib
import os
import signal

import numpy as np
import pytest
from crew import Spy, error, keys, normal, serving

import glovebox as gb
from glovebox.enclave.memory import Memory
from glovebox.enclave.shares import links
from glovebox.enclave.shares.exchange import WrongAnswer, exchange
from glovebox.enclave.shares.weights import WeightCache

X, W = normal(48, 64), normal(64, 40)


def attempt(team, weights=None, a=X, b=W):
    out = np.full((len(a), b.shape[1]), 7, np.float32)
    return exchange(team, weights or WeightCache(Memory(1 << 20)), a, b, b, False, out), out


@pytest.fixture
def team(workers):
    for worker in workers:
        worker.act("honest")
    return [links.Link(worker.address, None) for worker in workers]


@pytest.mark.parametrize("mode", ["top bit", "low bit", "replay"])
def test_a_lie_is_caught_1000_times_in_1000_and_blamed_rightly(workers, team, mode, monkeypatch):
    monkeypatch.setattr(
        links.tls, "deadline", lambda *_: contextlib.nullcontext()
    )  # Saves threads.
    weights, a, b, caught = WeightCache(Memory(1 << 20)), X[:5, :9], W[:9, :6], 0
    for count, liar in [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]:
        assert attempt(team[:count], weights, a, b)[0]
        workers[liar].act(mode)
        for _ in range(200):
            with pytest.raises(WrongAnswer) as wrong:
                attempt(team[:count], weights, a, b)
            caught += wrong.value.links == [team[liar]]
        workers[liar].act("honest")
    assert caught == 1000


@pytest.mark.parametrize("mode", ["wrong shape", "wrong dtype"])
def test_an_answer_of_another_type_is_a_lie(workers, team, mode):
    workers[1].act(mode)
    with pytest.raises(WrongAnswer) as wrong:
        attempt(team)
    assert wrong.value.links == [team[1]]


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_odd_values_change_no_verdict(workers, team, value):
    a = np.full_like(X, value)
    with np.errstate(all="ignore"):
        assert attempt(team[:2], a=a)[0]
        workers[0].act("low bit")
        with pytest.raises(WrongAnswer):
            attempt(team[:2], a=a)


@pytest.mark.parametrize("mode", ["too large", "no list", "refuse", "hang up", "stall"])
def test_a_failing_worker_ends_only_its_own_link(workers, team, mode, monkeypatch):
    if mode == "stall":  # It sends heartbeats all the while.
        monkeypatch.setattr(links, "_TILE_SECONDS", 1.0)
    workers[0].act(mode)
    done, out = attempt(team)
    workers[0].act("honest")
    monkeypatch.undo()
    assert not done
    assert (out == 7).all()
    assert team[0].failure in ("has stopped answering", "has failed")
    done, out = attempt(team[1:])
    assert done
    assert error(out, X @ W) < 2e-4


def test_a_silent_worker_is_dropped_and_later_tried_again(workers, monkeypatch):
    monkeypatch.setattr(links, "_SILENCE_SECONDS", 0.5)
    pool = links.Links(links.Workers([worker.address for worker in workers[:2]]))
    pool.connect()
    workers[1].act("honest")
    workers[1].process.send_signal(signal.SIGSTOP)
    os.waitpid(workers[1].process.pid, os.WUNTRACED)
    try:
        assert not attempt(pool.usable(None))[0]
    finally:
        workers[1].process.send_signal(signal.SIGCONT)
    pool.connect()
    assert f"the worker at {workers[1].address} has stopped answering" in pool.warnings()
    assert not pool.warnings()
    monkeypatch.setattr(links, "_SILENCE_SECONDS", 20)
    monkeypatch.setattr(links, "_RETRY_SECONDS", 0)
    pool.connect()
    assert len(team := pool.usable(None)) == 2
    assert attempt(team)[0]


def test_a_liar_is_banned_for_all_and_the_grant_holds(workers, owner, caplog):
    with serving([worker.address for worker in workers]) as server:
        sealed = owner.seal({"x": X})
        grant = owner.grant(sealed, server, open=True, workers=keys(workers))
        with server.connect() as box, server.connect() as other:
            x, again = (each.load(sealed, grant=grant)["x"] for each in (box, other))
            other.decrypt(again @ W)
            workers[0].act("top bit")
            with pytest.raises(gb.IntegrityError, match=workers[0].fingerprint):
                box.decrypt(x @ W)
            workers[0].act("record")
            for worker in workers:
                worker.seen()
            assert error(box.decrypt(x @ W), X @ W) < 2e-4
            assert error(other.decrypt(again @ W), X @ W) < 2e-4
            assert [len(worker.seen()) for worker in workers] == [0, 2, 2]
            assert error(box.decrypt(x @ x.T), X @ X.T) < 1e-6  # Two are too few for this.
        assert f"{workers[0].address} is banned" in caplog.text
        assert server.stop() == b""


def test_when_a_worker_dies_the_enclave_says_so_and_goes_on(workers, owner, tmp_path, caplog):
    with Spy(tmp_path) as mortal, serving([mortal.address, workers[0].address]) as server:
        sealed, x, w = owner.seal({"x": normal(48, 600)}), normal(48, 600), normal(600, 40)
        grant = owner.grant(sealed, server, open=True, workers=keys([mortal, workers[0]]))
        with server.connect() as box:
            secret = box.load(sealed, grant=grant)["x"]
            assert 1e-5 < error(box.decrypt(secret @ w), x @ w) < 2e-4
            mortal.act("die")
            for _ in range(2):
                assert error(box.decrypt(secret @ w), x @ w) < 1e-6
        assert caplog.text.count(f"the worker at {mortal.address} has stopped answering") == 1
        with server.connect() as box:
            assert error(box.decrypt(box.load(sealed, grant=grant)["x"] @ w), x @ w) < 1e-6
        assert f"the worker at {mortal.address} cannot be reached" in caplog.text


def test_without_memory_for_shares_the_product_stays(workers, owner, caplog):
    x, addresses = normal(256, 256), [worker.address for worker in workers]
    with serving(addresses, "--memory", "3M") as server, server.connect() as box:
        secret = owner.lend({"x": x}, box, server, open=True, workers=keys(workers))["x"]
        for _ in range(2):
            assert error(box.decrypt(secret @ x), x @ x) < 1e-6
    assert caplog.text.count("lacks the memory for shares") == 1
    assert not any(worker.seen() for worker in workers)
