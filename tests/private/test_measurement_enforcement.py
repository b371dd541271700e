"""What the enclave refuses and charges for measurements, whatever a host sends."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
from privately import without
from streamed import COLUMNS, MEMORY
from support import Owner, Served, source_of, statistics_of

import glovebox as gb
from glovebox.core.lower import encode, lower
from glovebox.core.secret import constant, placeholder
from glovebox.core.types import FLOAT64, INT64, TensorType
from glovebox.enclave import policy
from glovebox.enclave.dp import requests
from glovebox.enclave.dp.measurement import MeasurementPlan
from glovebox.enclave.executor import Frame
from glovebox.enclave.memory import Memory, MemoryPool
from glovebox.enclave.stopping import Stopped
from glovebox.enclave.store import Store, Value
from glovebox.primitives.index import gather, scatter_add
from glovebox.rows.source import Spool
from glovebox.sealed.grant import Grant, Policy
from glovebox.sealed.keys import TableKey
from glovebox.wire.requests import MeasureRowsRequest, parse_request

CELL = TensorType((1,), INT64)


def program(row=lambda a, b: [a.astype(FLOAT64)]):
    inputs = [placeholder(CELL) for _ in range(3)]
    found, sources = lower(row(*inputs[1:]), inputs)
    return {"define": encode(found), "constants": sources[3:]}


def by_key(value, key, size=4):
    zeros = gb.broadcast_to(constant(0, FLOAT64), (size, 1))
    return scatter_add(zeros, key, value.astype(FLOAT64).reshape(1, 1))


FIRST = {"type": "measure", "id": -1, "privacy": (0.5, 1e-6), "columns": 2, "rows": 500}
FIRST |= {"share": 0.5, "norm": 1.0, **program()}


class Host:
    """Sends raw requests about one streamed table. The enclave adds no noise."""

    def __init__(self, server, box, grant):
        self.table = box.load(server.sealed, grant=grant)
        self.source, self.session, self.kept = source_of(self.table), box._session, []
        self.block = self.source.header.block_rows

    def begin(self, **changes):
        return self.session.request(FIRST | {"table": self.source.handle.id} | changes)

    def add(self, columns, last=False, id=-1):
        ids = [x if isinstance(x, np.ndarray) else x.id for x in columns]
        return self.session.call(MeasureRowsRequest(id, ids, last))

    def blocks(self, start, stop):
        """The columns `row` and `label`."""
        return self.source.fetch([2, 1], range(start * self.block, stop * self.block))

    def handle(self, secret):
        self.kept += self.table._runtime.handles([secret])
        return self.kept[-1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Served("--memory", str(MEMORY), command=without("noise")) as server:
        server.owner = Owner(tmp_path_factory.mktemp("measured"))
        server.sealed = server.owner.seal(COLUMNS)
        server.grant = functools.partial(server.owner.grant, server.sealed, server, again=True)
        yield server


@pytest.fixture(scope="module")
def shared_host(server):
    with server.connect() as box:
        host = Host(server, box, server.grant(epsilon=1000, delta=0.01))
        host.twin = Host(server, box, server.grant(epsilon=1, delta=1e-5))
        yield host


@pytest.fixture
def host(shared_host):
    yield shared_host
    shared_host.session.dropped.extend([-1, -2])
    shared_host.kept.clear()


def with_constant(host):
    inputs = [placeholder(CELL) for _ in range(4)]
    found, _ = lower([(inputs[1] * inputs[3]).astype(FLOAT64)], inputs)
    return {"define": encode(found), "constants": [host.handle(host.table["row"][:1]).id]}


BAD_STARTS = {
    **{f"share {x}": {"share": x} for x in (math.nan, -0.5, 0.0, 5e-324, 1.001, math.inf)},
    **{f"norm {x}": {"norm": x} for x in (math.nan, -1.0, 0.0, math.inf)},
    **{f"epsilon {x}": {"privacy": (x, 1e-6)} for x in (math.nan, -1.0, 1e9)},
    **{f"delta {x}": {"privacy": (0.5, x)} for x in (math.nan, -1e-6, 0.0, 0.5)},
    **{f"{x} rows": {"rows": x} for x in (0, -1, 1 << 40)},
    **{f"{x} columns": {"columns": x} for x in (0, -1, 1, 3)},
    "no call": {"privacy": None},
    "no output": program(lambda a, b: []),
    "an empty output": program(lambda a, b: [a.astype(FLOAT64)[:0]]),
    "integer sums": program(lambda a, b: [a]),
    "too much memory": program(lambda a, b: [by_key(a, b, 10**6)]),
    "too much spare": {"spare": MEMORY},
    "more sums than delta covers": {
        "privacy": (9.0, 1e-15),
        **program(lambda a, b: [by_key(a, b, 999)]),
    },
    "a secret constant": with_constant,
    "no table": lambda host: {"table": host.handle(constant(1.0)).id},
    "two grants": lambda host: {
        "table": host.handle(host.table["row"][:1] + host.twin.table["row"][:1]).id
    },
}


@pytest.mark.parametrize("changes", BAD_STARTS.values(), ids=BAD_STARTS)
def test_a_bad_start_is_refused_and_spends_nothing(host, changes):
    before, changes = host.table.budget, changes(host) if callable(changes) else changes
    with pytest.raises(gb.Error) as refusal:
        host.begin(**changes)
    assert "internal error" not in str(refusal.value)
    assert host.table.budget == before
    with pytest.raises(gb.EnclaveError, match="holds no call"):
        host.add(host.blocks(0, 1), last=True)


def spooled(host):
    spool = Spool(host.session, [TensorType((), INT64)] * 2, host.block)
    spool.append(host.blocks(1, 2))
    spool.finish()
    return spool.fetch([0, 1], range(host.block))


def with_a_gap(host):
    rows = np.r_[host.block : 2 * host.block, 3 * host.block : 4 * host.block]
    return host.source.fetch([2, 1], rows)


def computed(host):
    row, label = host.blocks(1, 2)
    return [host.handle(host.table._runtime.stored(row)[::-1]), label]


BAD_CHUNKS = {
    "the same again": lambda host: host.blocks(0, 1),
    "an overlap": lambda host: host.blocks(0, 2),
    "different rows": lambda host: [host.blocks(1, 2)[0], host.blocks(2, 3)[1]],
    "different lengths": lambda host: [host.blocks(1, 2)[0], host.blocks(1, 3)[1]],
    "a short public column": lambda host: [host.blocks(1, 2)[0], np.zeros(3, INT64)],
    "a public scalar": lambda host: [host.blocks(1, 2)[0], np.zeros((), INT64)],
    "another grant": lambda host: host.twin.blocks(1, 2),
    "two grants": lambda host: [host.blocks(1, 2)[0], host.twin.blocks(1, 2)[1]],
    "one row in every place": lambda host: host.source.fetch([2, 1], np.full(9, host.block)),
    "blocks with a gap": with_a_gap,
    "a spool": spooled,
    "a computed column": computed,
    "statistics": lambda host: [host.handle(statistics_of(host.table))] * 2,
    "only public columns": lambda host: [np.zeros(3, INT64)] * 2,
    "too few columns": lambda host: host.blocks(1, 2)[:1],
}


@pytest.mark.parametrize("chunk", BAD_CHUNKS.values(), ids=BAD_CHUNKS)
def test_a_bad_chunk_ends_the_measurement_and_releases_nothing(host, chunk):
    host.begin(share=1.0)
    assert not host.add(host.blocks(0, 1)).sums.size
    columns = chunk(host)
    with pytest.raises(gb.PolicyError, match=r"at most once|as sealed|for one row"):
        host.add(columns, last=True)
    with pytest.raises(gb.PolicyError, match="no measurement under way"):
        host.add(host.blocks(2, 3), last=True)
    host.begin(privacy=None, share=1.0)
    assert host.add(host.blocks(1, 2), last=True).sums == pytest.approx(host.block)


def test_a_block_that_is_fetched_twice_is_not_as_sealed(host):
    request = {"type": "fetch", "id": -3, "source": host.source.handle.id, "columns": [2, 1]}
    host.session.request(request | {"rows": 2 * host.block})
    request = {"type": "fetch_data", "id": -3, "ids": [-4, -5], "picks": [None, None]}
    host.session.request(request | {"blocks": [1, 1], "data": host.source._read([1, 1])})
    host.begin()
    with pytest.raises(gb.PolicyError, match="as sealed"):
        host.session.call(MeasureRowsRequest(-1, [-4, -5], True))


def wild(row):
    values = np.array([1e308, -1e155, 1e150, np.nan, np.inf, -np.inf, 1e-320, 3e38, 1e20])
    return gather(constant(values), row % len(values))


WILD_PROGRAMS = {
    "by key": lambda a, b: [by_key(wild(a), b)],
    "in one slot": lambda a, b: [by_key(wild(a), b, 1)],
    "whole": lambda a, b: [gb.where(b < 0, 0, wild(a))],
    "twice": lambda a, b: [by_key(a, b)] * 2,
    "at one key twice": lambda a, b: [by_key(a, b) + by_key(a, b)],
    "a wide key": lambda a, b: [by_key(a, b + a % 2 * 2**32)],
    "keys out of range": lambda a, b: [by_key(wild(a), a % 6 + 9 * b - 1)],
}


@pytest.mark.parametrize("row", WILD_PROGRAMS.values(), ids=WILD_PROGRAMS)
def test_no_row_moves_the_sums_by_more_than_the_norm(host, row):
    """The public column leaves one row out in turn."""
    column, _ = host.blocks(0, 1)
    host.begin(share=1e-3, **program(row))
    found = []
    for left_out in range(-1, 9):
        keys = np.where(np.arange(host.block) == left_out, -1, 0)
        host.begin(privacy=None, share=1e-3, **program(row))
        found.append(host.add([column, keys], last=True).sums)
    moves = np.linalg.norm(np.array(found[1:]) - found[0], axis=1)
    assert 0.99 < moves.max() < 1.002


def test_shares_add_up_and_calls_do_not_mix(host):
    before, one = host.table.budget.epsilon, program(lambda a, b: [(a >= 0).astype(FLOAT64)])
    host.begin(**one), host.begin(id=-2, **one)
    assert host.table.budget.epsilon == before - 1
    host.add(host.blocks(0, 1))
    host.add(host.blocks(0, 2), id=-2)
    host.begin(privacy=None, share=0.75, **one)  # The first is abandoned, and its rows are gone.
    first, second = host.add(host.blocks(0, 1), True), host.add(host.blocks(2, 3), True, id=-2)
    assert (first.sums, second.sums) == (host.block, 3 * host.block)
    assert first.deviation == pytest.approx(second.deviation * math.sqrt(0.5 / 0.75))
    with pytest.raises(gb.PolicyError, match="no measurement under way"):
        host.add(host.blocks(2, 3), True)
    with pytest.raises(gb.PolicyError, match=r"share of 0\.250000 left"):
        host.begin(privacy=None, share=0.2501)
    assert host.table.budget.epsilon == before - 1


def test_tiny_shares_run_out_of_the_delta_for_tails(host):
    wide, chunk = program(lambda a, b: [by_key(a, b, 2000)]), host.blocks(0, 1)
    host.begin(privacy=(1.0, 1e-15), share=0.01, **wide)
    host.add(chunk, last=True)
    host.begin(privacy=None, share=0.01, **wide)
    host.add(chunk, last=True)
    with pytest.raises(gb.PolicyError, match="delta is too small"):
        host.begin(privacy=None, share=0.01, **wide)


def test_of_racing_connections_only_those_that_the_budget_covers_start(server):
    grant = server.grant(epsilon=1, delta=1e-5)
    with server.connect() as a, server.connect() as b, server.connect() as c:
        hosts = [Host(server, box, grant) for box in (a, b, c)]
        with ThreadPoolExecutor(3) as threads:
            tries = [threads.submit(host.begin, rows=10) for host in hosts]
        assert sorted(type(one.exception()).__name__ for one in tries) == ["NoneType"] * 2 + [
            "PolicyError"
        ]
        assert hosts[0].table.budget.epsilon == 0


def test_a_measurement_that_is_stopped_half_way_cannot_go_on(monkeypatch):
    grant = Grant(bytes(16), TableKey.generate(), Policy(epsilon=1.0, delta=1e-5))
    label, store = frozenset([policy.Accounts().find(grant)]), Store(MemoryPool(Memory(1 << 28)))
    store.put(0, Value(np.arange(2000), label, first_row=0))
    state, last = SimpleNamespace(store=store), MeasureRowsRequest(-1, [0, 0], True)
    sent = {
        **FIRST,
        "table": 0,
        "define": msgpack.unpackb(msgpack.packb(FIRST["define"]), use_list=False),
    }
    requests.measure(state, parse_request(sent | {"constants": ()}))
    monkeypatch.setattr(Frame, "carry", lambda frame: store.stop.set())
    with pytest.raises(Stopped):
        requests.measure_rows(state, last)
    store.end_request()
    with pytest.raises(gb.PolicyError, match="no measurement under way"):
        requests.measure_rows(state, last)
    assert policy.privacy_left(label) == (0.5, 9e-6)


def test_the_bound_on_rounding_is_small_for_many_rows_and_grows_with_the_microbatches():
    inputs = [placeholder(CELL) for _ in range(3)]
    found, _ = lower([by_key(*inputs[1:])], inputs)
    plan = MeasurementPlan(Store(MemoryPool(Memory(1 << 28))), True, found, 2, 1 << 15, 1.0)
    assert plan.sum.clipped.error(10**7 >> 15) < 1e-4
    assert plan.sum.clipped.error(10**7) > 2.0**-52 * 10**7 * (10**7 << 15)
