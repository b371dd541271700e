"""A pool spends all of one budget, and no more."""

import json

import numpy as np
import pytest
from pool_stand_in import ThreadPool, grant_to, lend_to
from privately import Sums
from streamed import COLUMNS, MEMORY
from support import people

import glovebox as gb
from glovebox.host import runtime_of
from glovebox.training.measurements import KeyedSum, PrivateCall

X = np.arange(100, dtype="f4")


def test_one_release_may_take_from_every_member(threads, owner):
    table = lend_to(threads, owner, {"x": X}, reveal_bytes=160)
    assert table.budget.reveal_bytes == 160
    with pytest.raises(gb.PolicyError, match=r"164 bytes .* 160 left, .* as 80 \+ 80.* Nothing"):
        threads.decrypt(table["x"][:41])
    found = threads.decrypt([table["x"][:30].reshape(5, 6), threads.encrypt(X), table["x"][7] > 3])
    np.testing.assert_equal(found, [X[:30].reshape(5, 6), X, True])
    assert table.budget.reveal_bytes == 39
    runtime = runtime_of(threads)
    (last,) = runtime.session.download(runtime.handles([table["x"][-9:]]))
    np.testing.assert_array_equal(last, X[-9:])
    assert table.budget.reveal_bytes == 3


def test_the_members_together_release_no_more_than_the_one_budget(threads, owner):
    """Through the pool, and then straight from each member."""
    sealed, released = owner.seal({"x": X}), []
    grant = grant_to(threads, owner, sealed, reveal_bytes=96)

    def take(box, most=100):
        x = box.load(sealed, grant=grant)["x"]
        for row in range(most):
            released.append(box.decrypt(x[row]))

    take(threads, 15)
    threads.write_roster(roster := owner.path())
    for member in json.loads(roster.read_text())["members"]:
        where = {"trust_key": member["key"], "token": member["token"]}
        with gb.Enclave.connect(member["address"], **where) as box, pytest.raises(gb.PolicyError):
            take(box)
    with pytest.raises(gb.PolicyError, match="has 0 left"):
        take(threads)
    assert np.array(released).nbytes == 96


def test_each_table_and_each_grant_pays_for_its_own(threads, owner):
    sealed = owner.seal({"x": X})
    small = threads.load(sealed, grant=grant_to(threads, owner, sealed, reveal_bytes=16))
    again = threads.load(
        sealed, grant=grant_to(threads, owner, sealed, reveal_bytes=80, again=True)
    )
    large = lend_to(threads, owner, {"x": -X}, reveal_bytes=800)
    free = lend_to(threads, owner, {"x": X}, open=True)
    found = threads.decrypt([small["x"][:3] + free["x"][:3], large["x"], free["x"]])
    np.testing.assert_equal(found, [2 * X[:3], -X, X])
    assert [t.budget.reveal_bytes for t in (small, again, large)] == [4, 80, 400]
    assert free.budget.open


def test_a_grant_that_lets_nothing_back_refuses_as_one_enclave_does(threads, owner):
    closed = lend_to(threads, owner, people())
    counted = lend_to(threads, owner, people(), reveal_bytes=800)
    for values in closed["age"], [closed["age"], counted["age"]]:
        with pytest.raises(gb.PolicyError, match="lets nothing back"):
            threads.decrypt(values)
    assert (closed.budget.reveal_bytes, counted.budget.reveal_bytes) == (0, 800)


def test_a_lost_member_takes_its_part_with_it(owner):
    with ThreadPool(2) as pool:
        sealed = owner.seal({"x": X})
        grant = grant_to(pool, owner, sealed, reveal_bytes=80)
        table = pool.load(sealed, grant=grant)
        pool.decrypt(table["x"][:2])
        pool.kill(0)
        assert table.budget.reveal_bytes == 40
        assert pool.load(sealed, grant=grant).budget.reveal_bytes == 40
        np.testing.assert_array_equal(pool.decrypt(table["x"][:10]), X[:10])
        with pytest.raises(gb.PolicyError, match="has 0 left"):
            pool.decrypt(table["x"][0])


def test_a_private_call_stays_with_the_member_that_paid_and_is_never_replayed(owner):
    with ThreadPool(2, memory=MEMORY) as pool:
        table = lend_to(pool, owner, COLUMNS, epsilon=2, delta=2e-6)
        first, second = (PrivateCall(runtime_of(pool), gb.Privacy(1, 1e-6)) for _ in range(2))

        def check(call):
            (noisy,) = call.measure([KeyedSum(table["x"][:, 0] > 0)], 0.25)
            assert abs(noisy.values - (COLUMNS["x"][:, 0] > 0).sum()) < 7 * noisy.deviation

        for call in first, second, first, second:
            check(call)
        assert table.budget.epsilon == 0
        pool.kill(0)
        with pytest.raises(gb.EnclaveError, match=r"lost with a member .* call with privacy="):
            check(first)
        check(second)


def test_a_private_run_goes_to_a_member_that_can_pay_for_it(owner, caplog):
    with ThreadPool(2) as pool:
        table = lend_to(pool, owner, {"x": np.ones(20_000, "f4")}, epsilon=2, delta=2e-6)

        def run(epsilon):
            privacy = gb.Privacy(epsilon, 1e-6, 1)
            return Sums(pool, [table["x"]], lambda x: [x], privacy, steps=3)

        assert (table.budget.epsilon, table.budget.delta) == (2, 2e-6)
        with pytest.raises(gb.PolicyError, match=r"split .* \(1, 1e-06\), \(1, 1e-06\) left"):
            run(2)
        first, second = run(1), run(1)
        for sums in first, second, first:
            assert sums.step()[0] == pytest.approx(20_000, abs=200)
        assert table.budget.epsilon == 0
        with pytest.raises(gb.PolicyError, match="Nothing was spent"):
            run(0.1)
        assert caplog.text.count("a private run is not sharded") == 1

        pool.kill(0)
        with pytest.raises(gb.EnclaveError, match=r"lost with a member .* private run"):
            first.step()
        assert pool._session.download(first.state)[0] == pytest.approx(1, abs=0.01)
        assert second.step()[0] == pytest.approx(20_000, abs=200)
