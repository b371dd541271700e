"""When the lead is lost, the driver's values are made again on the next member."""

import gc

import numpy as np
import pytest
from pool_stand_in import ThreadPool, lend_to
from support import people

import glovebox as gb
from glovebox.client.connection import Connection
from glovebox.client.parcels import unseal
from glovebox.core.lower import lower
from glovebox.host import runtime_of
from glovebox.pooling import lead
from glovebox.rows.source import Spool

MEMORY = 8 << 20


class Deaths:
    """Kills the lead just before its `nth` request of each of these kinds, in turn."""

    def __init__(self, pool, monkeypatch, *moments):
        self.left, send, self.seen = list(moments), Connection.request, 0
        ranks = {member.address: member.rank for member in pool.members}
        seats = [seat.session.connection for seat in pool.threads.seats]

        def request(connection, message):
            if self.left and connection not in seats and message.get("type") == self.left[0][0]:
                self.seen += 1
                if self.seen == self.left[0][1]:
                    pool.kill(ranks[connection.address])
                    self.left, self.seen = self.left[1:], 0
            return send(connection, message)

        monkeypatch.setattr(Connection, "request", request)


def test_the_lead_may_die_in_the_middle_of_any_request(owner, monkeypatch):
    rows = people(200_000)
    moments = [
        ("names", 1),
        ("load_data", 3),
        ("fetch_data", 2),
        ("run", 1),
        ("load_data", 2),  # While another member is catching up.
        ("export_data", 2),
        ("read", 1),
    ]
    with ThreadPool(len(moments) + 1, memory=MEMORY) as pool:
        runtime, deaths = runtime_of(pool), Deaths(pool, monkeypatch, *moments)
        table = pool.load(owner.seal(rows), key=owner.key)
        assert table["age"]._node.streamed
        older = pool.compute(table["age"][:150_000:2] + pool.encrypt(np.int64(1)))
        pool.export({"age": older[:40], "job": table["job"][:40]}, path := owner.path())
        (values,) = runtime.session.download(runtime.handles([older]))
        assert deaths.left == []
        assert pool.team.alive() == [len(moments)]
    np.testing.assert_array_equal(values, rows["age"][:150_000:2] + 1)
    np.testing.assert_array_equal(owner.open(path)["age"], values[:40])
    np.testing.assert_array_equal(owner.open(path)["job"], rows["job"][:40])


def test_values_come_back_with_their_labels_and_are_not_paid_for_twice(owner, monkeypatch):
    monkeypatch.setattr(lead, "_SAVE_REQUESTS", 20)
    rows = people()
    with ThreadPool(3) as pool:
        runtime, table = runtime_of(pool), lend_to(pool, owner, rows, reveal_bytes=48)
        plain, total = pool.encrypt(np.int64(0)), table["age"].sum()
        for _ in range(105):
            plain, total = runtime.materialize([plain + 1, total + plain])
        parcel = pool.team.seal(runtime, {"x": runtime.handles([total * 2])[0]})
        restored = runtime.stored(unseal(runtime.session, parcel)["x"])
        # One run that both keeps a value and releases one.
        program, sources = lower([total + 1, total - 1])
        kept, _ = runtime.session.run(program, sources, [total._node.type, None])
        assert table.budget.reveal_bytes == 40

        runs, send = [], Connection.request
        monkeypatch.setattr(Connection, "request", lambda c, m: runs.append(m) or send(c, m))
        pool.kill(0)
        expected = rows["age"].sum() + sum(range(105))
        assert pool.decrypt([plain, restored, runtime.stored(kept)]) == [
            105,
            2 * expected,
            expected + 1,
        ]
        assert sum(message.get("type") == "run" for message in runs) < 30  # Not from the start.
        assert table.budget.reveal_bytes == 16


def test_what_only_the_lead_could_open_gets_a_clear_error(owner):
    with ThreadPool(2) as pool:
        runtime, table = runtime_of(pool), pool.load(owner.seal(rows := people()), key=owner.key)
        spool = Spool(runtime.session, [table["age"][0]._node.type], 40)
        spool.append(runtime.handles([table["age"]]))
        spool.finish()
        derived = pool.compute(runtime.stored(spool.fetch([0], range(40))[0]) + 1)
        pool.kill(0)
        for use in lambda: spool.fetch([0], range(3)), lambda: pool.decrypt(derived):
            with pytest.raises(gb.EnclaveError, match=r"lost with a member .* temporary file"):
                use()
        np.testing.assert_array_equal(pool.decrypt(table["age"]), rows["age"])


def test_a_connection_that_ctrl_c_broke_costs_no_member(threads):
    x = threads.compute(threads.encrypt(np.arange(4)) * 2)
    threads._lead._mirrors[0].connection.close("the connection was interrupted mid-message")
    assert list(threads.decrypt(x)) == [0, 2, 4, 6]
    assert threads.team.alive() == [0, 1]


def test_the_journal_forgets_what_is_dropped(threads):
    def held():
        gc.collect()
        runtime_of(threads).session.flush()
        return len(threads._lead.journal.lineages), len(threads._lead._mirrors[0].present)

    def work():
        threads.decrypt(threads.compute(threads.encrypt(np.arange(4)) * 2))

    work()
    before = held()
    for _ in range(10):
        work()
    assert held() == before


def test_the_leads_connection_has_its_own_form_of_all_that_needs_a_socket():
    inherited = vars(Connection).keys() - vars(lead.LeadConnection).keys()
    assert {name for name in inherited if not name.startswith("_")} == {"call"}
