"""A byte budget only goes down, whatever the host tries."""

import threading

import numpy as np
import pytest
from support import people

import glovebox as gb


def test_each_release_is_debited_in_full_and_a_refusal_costs_nothing(owner, remote, served):
    table = owner.lend(people(), remote, served, reveal_bytes=21)
    mean = table["hours"].mean()
    assert (table.budget.open, table.budget.reveal_bytes) == (False, 21)
    assert remote.decrypt([mean, remote.encrypt(np.ones(99))])[0] == pytest.approx(
        people()["hours"].mean()
    )
    with pytest.raises(gb.PolicyError, match=r"16 bytes .* has 13 left"):
        remote.decrypt([mean, mean])
    remote.export({"all": remote.compute(table["age"] + 1)}, owner.path())
    assert table.budget.reveal_bytes == 13
    remote.decrypt([mean, mean.astype("float32"), mean > 0])
    with pytest.raises(gb.PolicyError, match="has 0 left"):
        remote.decrypt(mean > 0)


def test_a_value_of_two_tables_is_debited_from_both_or_from_neither(owner, remote, served):
    rich, poor = (owner.lend(people(), remote, served, reveal_bytes=n) for n in (100, 10))
    both = rich["age"][0] + poor["age"][0]
    remote.decrypt(both)
    with pytest.raises(gb.PolicyError):
        remote.decrypt([rich["age"][0], both])
    assert (rich.budget.reveal_bytes, poor.budget.reveal_bytes) == (92, 2)


def test_loading_a_grant_again_does_not_refill_it(owner, served):
    grant = owner.grant(sealed := owner.seal(people()), served, reveal_bytes=20)
    for left in (20, 12):
        with served.connect() as box:
            first, second = (box.load(sealed, grant=grant) for _ in range(2))
            assert first.budget.reveal_bytes == left
            box.decrypt(second["age"][0])
            assert first.budget.reveal_bytes == left - 8


def test_a_loop_is_debited_for_all_that_it_collects(owner, remote, served):
    table = owner.lend(people(), remote, served, reveal_bytes=100)
    define = [[["int64", [40]]], [["sum", [[0]], [0]]], [1]]
    request = {"type": "run", "program": -1, "define": define, "keep": [None], "loop": [13, 0, 0]}
    with pytest.raises(gb.PolicyError, match="104 bytes"):
        remote._session.request({**request, "inputs": [table["age"]._node.handle().id]})


def test_connections_that_race_get_the_budget_once_between_them(owner, served):
    grant = owner.grant(sealed := owner.seal(people()), served, reveal_bytes=8 * 150)
    start, got = threading.Barrier(4), []

    def race():
        with served.connect() as box:
            cell = box.load(sealed, grant=grant)["age"][0]
            start.wait(20)
            for _ in range(100):
                try:
                    got.append(box.decrypt(cell))
                except gb.PolicyError:
                    return

    threads = [threading.Thread(target=race) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(got) == 150
