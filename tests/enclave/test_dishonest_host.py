"""A host that speaks the raw protocol to our own server learns nothing under the default policy."""

import contextlib
import io
import random

import numpy as np
import psutil
import pytest
from support import Owner, people

import glovebox as gb
from glovebox.client.session import Handle
from glovebox.core.lower import encode, lower
from glovebox.enclave.policy import INTERNAL_ERROR
from glovebox.sealed.files import read_header
from glovebox.sealed.keys import TableKey
from glovebox.sealed.owner_key import OwnerKey
from glovebox.training.checkpoint import Checkpoint
from glovebox.training.checkpoint import write_checkpoint as save
from glovebox.wire import codec
from glovebox.wire.requests import ExportDataRequest, ExportRequest


def restore(session, path):
    return Checkpoint(session, path).values


def exchange(box, message):
    """The reply as bytes, refusals included."""
    channel = box._session.connection._channel
    channel.send(codec.encode(message))
    while (reply := channel.receive()) is None:
        pass
    for name in {"header", "data"} & set(reply):  # Random, so only the length may be compared.
        reply[name] = len(reply[name])
    return b"".join(codec.encode(reply))


STEPS = [
    lambda a, b: a / b,
    lambda a, b: a.astype("int32") ** b.astype("int32"),
    lambda a, b: a.astype("int64") // b.astype("int64"),
    lambda a, b: gb.take(a, b.astype("int64")),
    lambda a, b: gb.log(a) + gb.sqrt(b),
    lambda a, b: gb.where(a > b, a, gb.exp(b)),
    lambda a, b: gb.sort(a) * gb.argmax(b),
    lambda a, b: gb.nn.softmax(a) + gb.erf(b).sum(),
    lambda a, b: gb.linalg.inv(a.reshape(4, 4)).ravel(),
    lambda a, b: gb.linalg.cholesky(a.reshape(4, 4)).ravel() * gb.linalg.det(b.reshape(4, 4)),
    lambda a, b: gb.nn.dropout(a, b[0].astype(float), seed=b[:2].astype("int64")),
    lambda a, b: gb.grad(gb.prod((x := a.astype(float)) * b), x),
    lambda a, b: gb.nn.sparse_softmax_cross_entropy_with_logits(a.astype("int32"), a[:, None] * b),
]


def transcript(owner, served, columns, seed):
    """Every reply to a seeded series of random programs, each asked for in every way."""
    dice, replies = random.Random(seed), []
    with served.connect() as box:
        table = owner.lend(columns, box, served)
        for number in range(1000, 1400, 10):
            values = [table["x"], table["n"], table["kind"], box.encrypt(np.arange(16.0))]
            for _ in range(dice.randint(1, 5)):
                values.append(dice.choice(STEPS)(*dice.choices(values, k=2)))
            program, sources = lower([values[-1], dice.choice(values)])
            inputs = [getattr(source, "id", source) for source in sources]
            run = {"type": "run", "program": number, "inputs": inputs}
            run["define"], kept = encode(program), [number + 1, number + 2]
            for keep in ([None, None], [kept[0], None], kept):
                replies.append(exchange(box, {**run, "keep": keep}))
            replies.append(exchange(box, {"type": "budget", "ids": kept}))
            start = {"type": "export", "id": number + 3, "names": ["a", "b"], "ids": kept}
            part = {"array": 0, "value": kept[0], "start": 0, "stop": values[-1].size}
            replies.append(exchange(box, start))
            replies.append(exchange(box, {"type": "export_data", "id": number + 3, **part}))
    return replies


@pytest.mark.parametrize("seed", range(3))
def test_two_tables_of_one_schema_give_byte_identical_replies(owner, served, seed):
    ordinary = np.random.default_rng(seed)
    tame = {"x": ordinary.random(16) + 1, "n": np.arange(16), "kind": np.resize(["a", "b"], 16)}
    wild = {
        "x": np.resize([np.nan, np.inf, 0, -1e308, 5e-324], 16),
        "n": np.resize([0, -1, 2**63 - 1, -(2**63)], 16),
        "kind": np.array(["a much longer name"] * 15 + ["z"]),
    }
    first, second = (transcript(owner, served, columns, seed) for columns in (tame, wild))
    assert first == second
    kinds = [b"PolicyError", b"values", b"header", b"data"]
    assert all(sum(kind in reply for reply in first) >= 30 for kind in kinds)
    assert not any(INTERNAL_ERROR.encode() in reply for reply in first)


@pytest.fixture
def both(owner, remote, served, tmp_path):
    """The owner's table under the default policy, and the host's own under an open one."""
    host = Owner(tmp_path / "host")
    return (
        owner.lend(people(), remote, served),
        host.lend(people(seed=1), remote, served, open=True),
        host,
    )


def test_the_hosts_own_table_opens_neither_an_export_nor_a_checkpoint(both, remote, served, owner):
    theirs, own, host = both
    values = {"theirs": theirs["age"], "own": own["age"], "mixed": theirs["age"] + own["age"]}
    remote.export(values, result := host.path())
    handles = dict(zip(values, remote._runtime.handles(list(values.values())), strict=True))
    save(remote._session, handles, saved := host.path())
    for path in (result, saved):
        with pytest.raises(gb.IntegrityError):
            host.open(path)

    restored = restore(remote._session, saved)
    assert remote._session.download([restored["own"]])[0].tolist() == people(seed=1)["age"].tolist()
    for name in ("theirs", "mixed"):
        with pytest.raises(gb.PolicyError):
            remote._session.download([restored[name]])
    with served.connect() as other:
        host.lend(people(), other, served, open=True)
        with pytest.raises(gb.PolicyError, match="live grant for each table"):
            restore(other._session, saved)


def test_a_grant_that_copies_the_tables_id_restores_nothing(
    owner, remote, served, tmp_path, monkeypatch
):
    sealed = owner.seal(people())
    table = remote.load(sealed, grant=owner.grant(sealed, served))
    save(remote._session, {"age": table["age"]._node.handle()}, saved := owner.path())
    (copied,) = read_header(io.BytesIO(sealed.read_bytes())).tables
    derive = OwnerKey.table_key
    monkeypatch.setattr(OwnerKey, "table_key", lambda key, id: derive(key, copied))
    with served.connect() as other:
        Owner(tmp_path / "host").lend(people(), other, served, open=True)
        with pytest.raises(gb.IntegrityError):
            restore(other._session, saved)


def test_a_secret_cannot_take_the_place_of_a_checkpoints_freer_array(both, remote):
    theirs, own, _ = both
    session, stream = remote._session, Handle(remote._session)
    handles = remote._runtime.handles([theirs["age"], own["age"], remote.encrypt(np.arange(40))])
    session.call(ExportRequest(stream.id, ["a", "b", "c"], [handle.id for handle in handles]))
    for place in (1, 2):
        with pytest.raises(gb.PolicyError, match="not sealed under"):
            session.call(ExportDataRequest(stream.id, place, handles[0].id, 0, 40))


def test_a_checkpoints_header_does_not_compare_the_owners_key_with_the_hosts(
    owner, served, tmp_path, monkeypatch
):
    sealed, host, labels = owner.seal(people()), Owner(tmp_path / "host"), []
    grant = owner.grant(sealed, served)
    (copied,) = read_header(io.BytesIO(sealed.read_bytes())).tables
    for guess in bytes(32), b"\xff" * 32:  # One is below the owner's key, and the other above.
        key = TableKey(copied, guess)
        monkeypatch.setattr(OwnerKey, "table_key", lambda *_, key=key: key)
        with served.connect() as box:
            tables = box.load(sealed, grant=grant), host.lend(people(), box, served, open=True)
            handles = dict(zip("ab", box._runtime.handles([t["age"] for t in tables]), strict=True))
            save(box._session, handles, saved := host.path())
            labels.append(read_header(io.BytesIO(saved.read_bytes())).labels)
            with pytest.raises(gb.PolicyError):
                box._session.download([restore(box._session, saved)["a"]])
    assert labels[0] == labels[1]


def test_no_edit_of_a_checkpoints_header_is_taken(both, remote):
    theirs, own, host = both
    handles = {"a": theirs["age"]._node.handle(), "b": own["age"]._node.handle()}
    save(remote._session, handles, saved := host.path())
    data = saved.read_bytes()
    for place in range(len(read_header(io.BytesIO(data)).raw)):
        saved.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with pytest.raises((gb.IntegrityError, gb.PolicyError, gb.UnsupportedError)):
            restore(remote._session, saved)


ODD = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    2**31,
    2**62,
    -(2**63),
    1.5,
    "",
    "float32",
    "sum",
    b"",
    [],
    [0],
    [[]],
]


def mutate(dice, value):
    if isinstance(value, dict):
        key = dice.choice(list(value))
        return {**value, key: mutate(dice, value[key])}
    if isinstance(value, list | tuple) and value and dice.random() < 0.93:
        items, place = list(value), dice.randrange(len(value))
        if dice.random() < 0.1:
            return (
                items[:place] + items[place : place + 1] * dice.choice([0, 2]) + items[place + 1 :]
            )
        return [*items[:place], mutate(dice, items[place]), *items[place + 1 :]]
    return dice.choice(ODD)


def valid_requests(box):
    x = box.encrypt(np.arange(16.0))
    for step in STEPS:
        program, sources = lower([step(x + 0, x)])
        inputs = [
            source if isinstance(source, np.ndarray) else np.arange(16.0) for source in sources
        ]
        define = encode(program)
        yield {"type": "run", "program": -1, "define": define, "inputs": inputs, "keep": [-2]}


def test_fuzzed_programs_get_clear_answers(remote, served):
    dice, requests, refused = random.Random(0), list(valid_requests(remote)), 0
    before = psutil.Process(served.process.pid).memory_info().rss
    for _ in range(4000):
        request = dice.choice(requests)
        part = dice.choice(["define"] * 4 + ["inputs", "keep", "program"])
        mutant = {**request, part: mutate(dice, request[part])}
        reply = exchange(remote, mutant)
        assert INTERNAL_ERROR.encode() not in reply, mutant
        refused += b"error" in reply
    assert 2000 < refused < 4000
    assert psutil.Process(served.process.pid).memory_info().rss - before < 200 << 20
    assert remote.decrypt(remote.encrypt(1) + 1) == 2


def test_fuzzed_frames_get_clear_refusals_and_the_next_client_is_answered(remote, served):
    dice = random.Random(0)
    frames = [b"".join(codec.encode(request)[1:2]) for request in valid_requests(remote)]
    outcomes = set()
    for number in range(5000):
        frame = bytearray(dice.choice(frames))
        for _ in range(dice.randint(1, 3)):
            frame[dice.randrange(len(frame))] = dice.randrange(256)
        try:
            _, arrays = codec.decode(frame, codec.Caps(1 << 16, 1 << 20))
            outcomes.add(sum(array.nbytes for array in arrays) <= 1 << 20)
        except gb.EnclaveError:
            outcomes.add("refused")
        if number < 25:  # The server gets these cut short, too.
            with served.connect() as box, contextlib.suppress(OSError):
                box._session.connection._channel.send([codec.LENGTH.pack(len(frame)), bytes(frame)])
    assert outcomes == {True, "refused"}
    with served.connect() as box:
        assert box.decrypt(box.encrypt(1) + 1) == 2
