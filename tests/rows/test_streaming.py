"""Expressions, exports and the rules of release, on a table that the enclave cannot hold."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from streamed import COLUMNS, LABEL, ROWS, TOWN, X, split_rows
from support import Served, people, record_requests, source_of

import glovebox as gb
from glovebox.client.session import Handle
from glovebox.core.types import FLOAT32, TensorType
from glovebox.rows.shuffle import Shuffle, window_bounds
from glovebox.rows.source import Spool

same = np.testing.assert_array_equal


@pytest.fixture
def table(cramped, small):
    return cramped.load(small, open=True)


def test_slices_and_reductions_need_no_whole_column(table, small):
    x, (_, held_out) = table["x"], split_rows(0.9, 3)
    same(small.decrypt(x[:10]), X[:10], strict=True)
    same(small.decrypt(x[-1]), X[-1])
    same(small.decrypt(x[::-97, 3]), X[::-97, 3])
    same(small.decrypt(x[[7, 20_000, 7]]), X[[7, 20_000, 7]])
    same(small.decrypt(table.split(0.9, seed=3)[1]["x"]), X[held_out])
    found = small.decrypt([x.mean(0), x.std(), x.max(0), x.min(), x.sum(1), (x > 0).sum()])
    wide = X.astype(float)
    expected = [wide.mean(0), wide.std(), X.max(0), X.min(), wide.sum(1), (X > 0).sum()]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5)


def test_columns_that_fit_come_in_whole_and_make_way_when_memory_is_short(
    table, small, monkeypatch
):
    same(small.decrypt(gb.sort(-table["row"])), np.arange(1 - ROWS, 1))
    requests = record_requests(small, monkeypatch)
    same(small.decrypt(table["row"].cumsum()), np.arange(ROWS).cumsum())
    assert [request["type"] for request in requests] == ["run"]
    (handle,) = source_of(table).resident([list(table).index("label")])
    same(small._session.download([handle])[0], LABEL)
    del handle
    assert small.encrypt(np.ones(1_950_000, bool)).size


def test_what_cannot_stream_says_so_and_harms_nothing(table, small):
    for attempt in (lambda x: small.decrypt(gb.sort(x, 0)[0]), small.decrypt, small.compute):
        with pytest.raises(gb.EnclaveError, match=r"all rows of a streamed.*serve --memory"):
            attempt(table["x"])
    same(small.decrypt(table["x"][:2]), X[:2])


def test_a_streamed_table_that_fits_takes_any_expression(owner, box, monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr(box._session, "sizes", box._session.sizes._replace(resident=1))
    columns = people()
    hours = owner.lend(columns, box)["hours"]
    assert hours._node.streamed
    centred = hours
    for _ in range(300):
        centred = centred - centred.mean() / 2
    np.testing.assert_allclose(
        box.decrypt(centred.max()), np.max(columns["hours"] - columns["hours"].mean())
    )
    weight = tf.Variable(2.0, dtype="float64")
    with tf.GradientTape() as tape:
        total = box.decrypt(gb.sum(hours * weight))
    np.testing.assert_allclose(tape.gradient(total, weight), columns["hours"].sum())
    same(box.decrypt(gb.sort(hours)), np.sort(columns["hours"]))


def test_small_tables_are_streamed_once_the_enclave_is_full(cramped, small):
    sealed = cramped.owner.seal({"x": X[:5000]})
    tables = [cramped.load(small, sealed, open=True) for _ in range(4)]
    assert [table["x"]._node.streamed for table in tables] == [False, False, False, True]


def test_export_streams_every_kind_of_value_into_one_result(cramped, small):
    table = cramped.load(small)
    part, (rows, _) = table.split(0.9, seed=0)[0], split_rows(0.9, 0)
    plain = np.arange(ROWS * 20.0).reshape(ROWS, 20)
    found = cramped.exported(
        small,
        centred=table["x"] - table["x"].mean(0),
        mixed=plain + table["label"][:, None],
        towns=part.features(["town"]),
        part=part["x"],
        flags=part["flag"],
        top=table["label"].max(),
        nothing=table["label"][:0],
    )
    np.testing.assert_allclose(found["centred"], X - X.mean(0, float), atol=1e-5)
    same(found["mixed"], plain + LABEL[:, None])
    same(found["towns"], np.eye(100, dtype=np.float32)[TOWN[rows]], strict=True)
    same(found["part"], X[rows])
    same(found["flags"], COLUMNS["flag"][rows], strict=True)
    assert (found["top"], found["nothing"].shape) == (3, (0,))


def test_the_file_may_be_deleted_or_replaced_but_not_altered(cramped, small):
    shutil.copy(cramped.sealed, path := cramped.owner.path())
    table = cramped.load(small, path, open=True)
    with path.open("r+b") as file:
        gb.owner.seal(people(), cramped.owner.key, path)
        same(small.decrypt(table["x"][-3:]), X[-3:])
        path.unlink()
        same(small.decrypt(table["x"][-3:]), X[-3:])
        os.pwrite(file.fileno(), b"altered", os.fstat(file.fileno()).st_size - 1000)
        with pytest.raises(gb.IntegrityError, match="has changed"):
            small.export({"x": table["x"]}, result := cramped.owner.path())
        assert not [name for name in os.listdir(result.parent) if result.name in name]
        file.truncate(1 << 20)
        with pytest.raises(gb.IntegrityError, match="cut short"):
            small.decrypt(table["x"][-3:])
    same(small.decrypt(table["x"][:3]), X[:3])


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b + b"0", lambda b: b[:-9999] + b"altered" + b[-9992:]]
)
def test_load_checks_the_whole_file(cramped, small, damage):
    (path := cramped.owner.path()).write_bytes(damage(cramped.sealed.read_bytes()))
    with pytest.raises(gb.IntegrityError, match="cannot load"):
        small.load(path, grant=cramped.owner.grant(cramped.sealed, cramped))


def spooled(box, secret):
    spool = Spool(box._session, [TensorType(secret.shape[1:], FLOAT32)], len(secret))
    spool.append(box._runtime.handles([secret]))
    spool.finish()
    return spool


def test_wrong_blocks_are_refused_and_void_nothing(cramped, table, small, monkeypatch):
    twin = source_of(cramped.load(small, cramped.owner.seal(COLUMNS), open=True))
    spool, other = (spooled(small, table["x"][:100]) for _ in range(2))
    source, read = source_of(table), source_of(table)._read
    for victim, wrong in [
        (source, read([1])),
        (source, twin._read([0])),
        (source, read([0])[:-1]),
        (source, read([0, 1])),
        (source, np.zeros_like(read([0]))),
        (spool, other._read([0])),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(victim, "_read", lambda _, wrong=wrong: wrong)
            with pytest.raises(gb.IntegrityError):
                victim.fetch([0], range(5))
    same(small._session.download(spool.fetch([0], range(5)))[0], X[:5])
    assert table.budget.open


def test_malformed_requests_are_refused_and_void_nothing(table, small):
    session, source = small._session, source_of(table)
    (rows,) = source.fetch([0], range(4))
    ids = {"id": -1, "ids": [-2], "source": source.handle.id, "value": rows.id, "under": [rows.id]}
    block = {"blocks": [0], "picks": [np.arange(4)], "data": source._read([0])}
    types = {"types": [("float32", (4, 48))], "names": ["x"]}
    for start, then in [
        ({"type": "fetch", "columns": [0], "rows": 4}, {"type": "fetch_data", **block}),
        (
            {"type": "spool", "types": [("float32", (48,))], "rows": 4, "block_size": 999},
            {"type": "spool_data", "ids": [rows.id]},
        ),
        (
            {"type": "export_start", **types},
            {"type": "export_data", "array": 0, "start": 0, "stop": 192},
        ),
    ]:
        pair = [{**ids, **start}, {**ids, **then}]
        odd = [None, -1, 0, 3, 2**62, "", b"", [], [-1], [99], [None], [("bool", (0,))]]
        odd += [np.zeros(3), [np.array([-1])], [np.array([10**6])], [np.zeros(4)], [np.arange(5)]]
        for place, name in [(p, name) for p in (0, 1) for name in pair[p] if name != "type"]:
            for value in odd:
                if name == "id" and type(value) is int and value in (ids["source"], ids["value"]):
                    continue  # That is well formed: it replaces what has this id.
                try:
                    for at, request in enumerate(pair):
                        session.request({**request, name: value} if at == place else request)
                except gb.Error as error:
                    assert "internal error" not in str(error), (name, value)  # noqa: PT017
        for request in pair:
            session.request(request)
        with pytest.raises(gb.Error):  # It is complete, so no nonce is used again.
            session.request(pair[1])
    assert table.budget.open


def test_fetched_and_spooled_rows_keep_their_label_and_their_budget(cramped, small):
    table, session = cramped.load(small, reveal_bytes=400), small._session
    spool = Spool(session, [TensorType((48,), FLOAT32)], 2)
    spool.append(session.upload([X[:1]]))
    spool.append(small._runtime.handles([table["x"][1:2]]))
    spool.finish()
    same(session.download(spool.fetch([0], range(1, 2)))[0], X[1:2])
    same(small.decrypt(table["x"][9]), X[9])
    assert table.budget.reveal_bytes == 400 - 2 * 192
    for source in spool, source_of(table):
        with pytest.raises(gb.PolicyError, match="16 left"):
            session.download(source.fetch([0], range(1)))
    with pytest.raises(gb.PolicyError):
        small.decrypt(table["x"].mean(0))
    with cramped.connect() as other, pytest.raises(gb.EnclaveError, match="holds no source"):
        other._session.request(
            {"type": "fetch", "source": spool.handle.id, "id": -1, "columns": [0], "rows": 1}
        )


def test_a_result_takes_no_value_of_a_table_that_it_is_not_sealed_under(cramped, table, small):
    hidden = cramped.owner.lend(people(), small, cramped)["age"]._node.handle()
    result, request = Handle(small._session), small._session.request
    start = {"names": ["x"], "types": [("int64", (40,))], "under": [source_of(table).handle.id]}
    request({"type": "export_start", "id": result.id, **start})
    part = {"array": 0, "value": hidden.id, "start": 0, "stop": 40}
    with pytest.raises(gb.PolicyError, match="not sealed under"):
        request({"type": "export_data", "id": result.id, **part})


def test_the_traffic_depends_on_no_value(cramped, monkeypatch):
    def sizes(item):
        if isinstance(item, dict):
            return {key: sizes(value) for key, value in item.items()}
        return len(item) if isinstance(item, bytes | np.ndarray) else item

    def traffic(x):
        with cramped.connect() as box:
            replies, send = [], box._session.connection.request
            keep = lambda message: replies.append(send(message)) or replies[-1]  # noqa: E731
            monkeypatch.setattr(box._session.connection, "request", keep)
            x = cramped.load(box, cramped.owner.seal({"x": x})).split(0.9, seed=0)[0]["x"]
            cramped.exported(box, y=gb.log(x) / x.max(0))
            return list(map(sizes, replies))

    assert traffic(X) == traffic(np.resize(np.float32([np.nan, 0, -np.inf]), X.shape))


@pytest.mark.parametrize("rows", [range(7, 50_007), range(50_000, 0, -1), split_rows(0.7, 0)[0]])
@pytest.mark.parametrize("block_rows", [1, 100, 5000])
def test_every_window_is_a_fair_sample_of_a_sorted_file(rows, block_rows):
    np.random.seed(0)
    shuffle, stored = Shuffle(rows, block_rows, window_bounds(len(rows), 4000, 32)), np.array(rows)
    first, second = list(shuffle.epoch()), list(shuffle.epoch())
    same(np.sort(np.concatenate(first)), np.arange(len(rows)))
    assert set(first[0]) != set(second[0])
    assert not any(len(window) % 32 for window in first[:-1])
    for window in first:
        shares = np.bincount(4 * stored[window] // (stored.max() + 1)) / len(window)
        np.testing.assert_allclose(shares, 0.25, atol=0.07)


def test_a_column_that_was_kept_does_not_stop_a_later_pass(owner):
    x = np.random.default_rng(0).normal(size=(25_000, 40)).astype("f4")
    with Served("--memory", "8M") as served, served.connect() as box:
        secret = owner.lend({"x": x}, box, served, open=True)["x"]
        box.decrypt(secret.argmax(0))
        same(box.decrypt((secret > 0).sum(0)), (x > 0).sum(0))


def test_threads_take_turns_at_passes(table, small):
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda k: small.decrypt((table["x"] > k).sum(0)), range(-4, 4)))
    same(found, [(k < X).sum(0) for k in range(-4, 4)])


def test_cross_entropy_streams(table, small):
    loss = gb.nn.sparse_softmax_cross_entropy_with_logits(table["label"], table["x"]).mean()
    expected = np.log(np.exp(X).sum(1)) - X[np.arange(ROWS), LABEL]
    np.testing.assert_allclose(small.decrypt(loss), expected.mean(), rtol=1e-5)
