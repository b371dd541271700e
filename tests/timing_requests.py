"""Every request that touches cells, and the arithmetic of shares, as calls in this process."""

import dataclasses
import itertools

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from timing_cases import Trial, filled
from whole_files import seal_checkpoint

import glovebox as gb
from glovebox.client.runtime import Runtime
from glovebox.client.session import Handle
from glovebox.core.autodiff import full
from glovebox.core.lower import encode, lower
from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT32, FLOAT64, INT32, INT64, TensorType, named_dtype
from glovebox.enclave.dp.sgd import SGDRun
from glovebox.enclave.memory import Memory
from glovebox.enclave.session import EnclaveSession
from glovebox.enclave.shares import arithmetic, outliers, passes
from glovebox.enclave.state import EnclaveState
from glovebox.ops.categories import as_category
from glovebox.ops.names import PublicNames
from glovebox.primitives.index import scatter_add
from glovebox.rows.reductions import reduce_streams
from glovebox.sealed.grant import Policy
from glovebox.sealed.header import Column, byte_size, parse_header
from glovebox.sealed.keys import TableKey, combine, derive
from glovebox.sealed.owner_grant import seal_grant
from glovebox.sealed.owner_table import OwnerTableWriter
from glovebox.sealed.person_grant import seal_persons
from glovebox.sealed.records import RecordCipher, encode_array
from glovebox.sealed.table import BLOCK_SIZE
from glovebox.wire import requests as wire
from glovebox.wire.replies import parse_reply

# These take only ids, shapes, headers and grants.
WITHOUT_CELLS = {
    *("memory", "reserve", "routes", "free", "budget"),
    *("restore", "fetch", "spool", "export", "export_start", "private", "measure"),
}
_CATEGORIES = 12
_COLUMNS = [
    Column("features", "number", "float32", (8,)),
    Column("job", "category", "int32", (), _CATEGORIES),
    Column("flag", "number", "bool"),
    Column("weight", "number", "float64"),
    Column("count", "number", "int64"),
]
ROW_BYTES = sum(map(byte_size, _COLUMNS))
_IDS = list(range(len(_COLUMNS)))
_STATISTICS, _STREAM, _OTHER = range(len(_IDS), len(_IDS) + 3)
_NEW = [100 + id for id in _IDS]


class _Host:
    """A session that has loaded a table, both whole and as a stream."""

    def __init__(self, rows, guarded, by_person):
        enclave, self.key, self.rows = (
            EnclaveState(Memory(1 << 30), None),
            TableKey.generate(),
            rows,
        )
        self._session = EnclaveSession(enclave)
        policy = Policy(reveal_bytes=1 << 62, epsilon=100.0, delta=0.01, allow_timing=not guarded)
        self.store, self.grant_id, self._persons = self._session._state.store, b"", b""
        if by_person:
            policy = dataclasses.replace(policy, person="count", max_rows=rows)
            self.grant_id, self._persons = seal_persons(self.key, np.zeros(rows, INT32))
        enclave_key = enclave.grant_key.public_key().public_bytes_raw()
        self._grant = seal_grant(self.key, policy, enclave_key, self.grant_id)
        self.types = [TensorType((rows, *c.shape), named_dtype(c.dtype)) for c in _COLUMNS]
        self.header, pieces = self.seal("ordinary", np.random.default_rng(0))
        for load in self.load([_STREAM, _STATISTICS], True), self.load([*_IDS, _STATISTICS]):
            self.asks(load, *_uploads(_joined(pieces[1:])))()
        self.columns = [self.store.get(id).array for id in _IDS]
        for column in self.columns:
            column.flags.writeable = True

    def load(self, ids, streamed=False, persons=None):
        persons = self._persons if persons is None else persons
        return wire.LoadRequest(self.header.raw, self._grant, ids, streamed, persons)

    def asks(self, *requests):
        """A function that makes these requests, none of which may be refused."""
        messages = [as_decoded(request.to_message()) for request in requests]

        def ask():
            for message in messages:
                self.answer(message)

        return ask

    def answer(self, message):
        reply = self._session.answer(message)
        self._session.end_request()
        assert "error" not in reply, reply
        return reply

    def cells(self, kind, random):
        cells = [filled(kind, type, random) for type in self.types]
        cells[1] = (cells[1] % (_CATEGORIES + 1) - 1).astype(np.int32)
        return cells

    def persons(self, kind, random):
        """Whose each row is: all one person's, all left out, and much in between."""
        return np.clip(filled(kind, TensorType((self.rows,), INT32), random), -1, self.rows - 1)

    def seal(self, kind, random):
        """The table's header, which is always the same, and its records."""
        names = tuple(f"{code}{kind[: random.integers(9)]}" for code in range(_CATEGORIES))
        names = [names if column.categories else None for column in _COLUMNS]
        block = min(BLOCK_SIZE, self.rows * ROW_BYTES // 2)
        writer = OwnerTableWriter(self.key, _COLUMNS, self.rows, names, block)
        statistics = np.nan_to_num(filled(kind, TensorType((len(_IDS), 2), FLOAT64), random))
        statistics[:, 1] = abs(statistics[:, 1])
        _, start = writer.start()
        blocks = b"".join(writer.write(self.cells(kind, random)))
        return writer.header, [start, blocks, *writer.finish(statistics)]

    def on_cells(self, requests, before=()):
        """A trial of requests that read the stored columns."""
        return Trial(self.asks(*requests), self.columns, self.cells, self.asks(*before))

    def on_persons(self, trial, numbers):
        """That trial on the stored columns, with the enclave's person `numbers` varied too."""

        def make(*how):
            return [*self.cells(*how), self.persons(*how)]

        return trial._replace(buffers=[*self.columns, numbers], make=make)

    def on_bytes(self, sealed, requests, before):
        """A trial of `requests(data)`, where `sealed(kind, random)` gives the pieces of `data`."""

        def make(kind, random):
            return [_joined(sealed(kind, random))]

        (data,) = make("ordinary", np.random.default_rng(0))
        return Trial(self.asks(*requests(data)), [data], make, self.asks(before))


def as_decoded(x):
    if isinstance(x, dict):
        return {key: as_decoded(value) for key, value in x.items()}
    return tuple(map(as_decoded, x)) if isinstance(x, list | tuple) else x


def _joined(pieces):
    return np.frombuffer(bytearray().join(pieces), np.uint8)


def _uploads(data):
    return [wire.LoadDataRequest(data), wire.LoadDataRequest(b"")]


def _table(host, ids=(*_NEW, _OTHER), streamed=False):
    return host.on_bytes(lambda *how: host.seal(*how)[1][1:], _uploads, host.load(ids, streamed))


def _load_persons(host):
    cipher = AESGCM(derive(host.key.key, host.grant_id, "persons"))
    trial = host.on_bytes(
        lambda *how: [cipher.encrypt(bytes(12), host.persons(*how).tobytes(), None)],
        lambda data: [host.load(_NEW[:2], True, data)],
        wire.MemoryRequest(),
    )
    return trial._replace(before=host.store.persons.clear)


def _names(host):
    return host.on_bytes(
        lambda *how: host.seal(*how)[1][:1],
        lambda data: [wire.NamesRequest(_OTHER, host.header.raw, host._grant, 0, data)],
        wire.MemoryRequest(),
    )


def _checkpoint(host):
    names = [column.name for column in _COLUMNS]
    arrays = dict(zip(names, host.columns, strict=True))
    header = parse_header(next(seal_checkpoint(arrays, dict.fromkeys(names, (host.key,)))))
    cipher = RecordCipher(header, combine([host.key], header.salt))

    def sealed(*how):
        cells = enumerate(host.cells(*how))
        return [piece for index, x in cells for piece in cipher.seal(index, encode_array(x))]

    return host.on_bytes(sealed, _uploads, wire.RestoreRequest(header.raw, _NEW))


def _fetch(host, pick=None):
    blocks = list(range(host.header.blocks))
    rows = host.rows if pick is None else len(pick) * len(blocks)
    return host.on_bytes(
        lambda *how: host.seal(*how)[1][1:2],
        lambda data: [wire.FetchDataRequest(_OTHER, _NEW, blocks, [pick] * len(blocks), data)],
        wire.FetchRequest(_OTHER, _STREAM, _IDS, rows),
    )


def _spool(host):
    types = [(column.dtype, column.shape) for column in _COLUMNS]
    start = wire.SpoolRequest(_OTHER, host.rows, types, BLOCK_SIZE)
    return host.on_cells([wire.SpoolDataRequest(_OTHER, _IDS)], [start])


def _result(host):
    types = [(type.dtype.name, type.shape) for type in host.types]
    start = wire.ExportStartRequest(_OTHER, list(map(str, _IDS)), types, _IDS)
    parts = [wire.ExportDataRequest(_OTHER, id, id, 0, host.types[id].size) for id in _IDS]
    return host.on_cells(parts, [start])


def _saved(host):
    parts = [wire.ExportDataRequest(_OTHER, id, id, 0, host.types[id].size) for id in _IDS]
    return host.on_cells(parts, [wire.ExportRequest(_OTHER, list(map(str, _IDS)), _IDS)])


def _weights():
    weights = np.random.default_rng(0).normal(size=(_CATEGORIES, 8)).astype(FLOAT32)
    return weights, placeholder(TensorType(weights.shape, FLOAT32))


def _loss_and_gradient(table, features, job, flag, weight, count):
    """Of a logistic model with an embedding."""
    logits = gb.sum(gb.nn.embedding_lookup(table, job) * features, 1) + (count % 3).astype(FLOAT32)
    losses = gb.nn.sigmoid_cross_entropy_with_logits(flag.astype(FLOAT32), logits)
    loss = gb.sum(losses * weight.astype(FLOAT32))
    return loss, *gb.grad(loss, [table])


def _run(host, loop=None):
    (weights, table), columns = _weights(), list(map(placeholder, host.types))
    loss, gradient = _loss_and_gradient(table, *columns)
    program, sources = lower([table - gradient, loss], [table, *columns])
    fields = _OTHER, [weights, *_IDS, *sources[1 + len(_IDS) :]], _NEW[:2], loop
    host.asks(wire.RunRequest(*fields, encode(program)))()
    return host.on_cells([wire.RunRequest(*fields)])


class _Recorder:
    """Stands for a Connection to the host's session. It frees nothing, and keeps each `run`."""

    grant_key = b""

    def __init__(self, host):
        self._host, self.runs = host, []

    def request(self, message):
        if message["type"] == "run":
            self.runs.append(wire.parse_request(as_decoded(message | {"define": None})))
        return as_decoded(self._host.answer(as_decoded(message)))

    def call(self, request):
        return parse_reply(request, self.request(request.to_message()))

    def notify(self, message, at_once):
        return True

    def settle(self):
        pass

    def close(self):
        pass


def _trees(host):
    """All the runs of a fit with weights and an evaluation set, and then of its predictions."""
    runtime = Runtime(recorder := _Recorder(host), None, reduce_streams)
    handles = [Handle(runtime.session, type) for type in host.types]
    runtime.session.ids = itertools.count(max(_NEW) + 1)
    assert [handle.id for handle in handles] == _IDS
    features, job, flag, weight, count = map(runtime.stored, handles)
    names = PublicNames.of(list(map(str, range(_CATEGORIES))), "job")
    x = {"features": features[:, :2], "job": as_category(job, names), "count": count}
    model = gb.trees.BoostingClassifier(n_estimators=2, max_depth=2, max_bins=8, verbose=False)
    model.fit(x, flag, abs(weight), eval_set=(x, ~flag))
    runtime.handles([model.predict_proba(x), model.predict(x)])
    return host.on_cells(recorder.runs)


def _one_row(host):
    types = [TensorType((1, *type.shape[1:]), type.dtype) for type in host.types]
    return list(map(placeholder, [TensorType((1,), INT64), *types]))


def _private(host):
    (weights, table), (_, mean) = _weights(), _weights()
    place, *row = _one_row(host)
    loss, gradient = _loss_and_gradient(table, *row)
    program, sources = lower([table - mean, gradient, loss], inputs := [table, mean, place, *row])
    start = wire.PrivateRequest(
        *(_OTHER, encode(program), 1, 1, _IDS, None, [weights], sources[len(inputs) :]),
        **{"epsilon": 50.0, "delta": 1e-3, "clip_norm": 1.0, "steps": 10**7},
        rate=min(1 / 8, 64 / host.rows),
    )
    host.asks(start)()
    return host.on_cells([wire.PrivateStepsRequest(_OTHER, 1, [weights], _NEW[:2])])


def _private_by_person(host):
    trial, run = _private(host), host.store.get_stream(_OTHER, SGDRun)
    return host.on_persons(trial, *run.mechanism._source._sampler._numbers)


def _measure(host):
    """Sums by a category, by a key that may be out of range and by none, and a whole vector."""
    _, features, job, flag, weight, count = inputs = _one_row(host)
    keyed = [(job, _CATEGORIES, weight), (count, 300, features), (gb.where(flag, 0, -1), 1, weight)]
    vector = [features * 2]
    for key, size, values in keyed:
        zeros = full(TensorType((size, values.size), values.dtype), 0)
        vector.append(scatter_add(zeros, key, values.reshape(1, values.size)))
    program, sources = lower(vector, inputs)
    fields = encode(program), len(_IDS), sources[len(inputs) :], min(host.rows, 1024), 1e-7, 1.0
    host.asks(wire.MeasureRequest(_OTHER, _IDS[0], (50.0, 1e-3), *fields))()
    start = wire.MeasureRequest(_OTHER, _IDS[0], None, *fields)
    return host.on_cells([wire.MeasureRowsRequest(_OTHER, _IDS, True)], [start])


def _measure_by_person(host):
    ((label, stored),) = host.store.persons.items()
    host.store.persons[label] = stored._replace(array=(numbers := stored.array.copy()))
    return host.on_persons(_measure(host), numbers)


# Each name starts with the kind of request. Its end says if the grant protects persons.
TRIALS = {
    "run": _run,
    "run in a loop": lambda host: _run(host, (2, 1, 0)),
    "run of a whole fit of trees": _trees,
    "read": lambda host: host.on_cells([wire.ReadRequest(_IDS)]),
    "export_data of a result": _result,
    "export_data of a checkpoint": _saved,
    "load_data of a table": _table,
    "load_data of a streamed table": lambda host: _table(host, _NEW[:2], True),
    "load_data of a checkpoint": _checkpoint,
    "names": _names,
    "fetch_data": _fetch,
    "fetch_data of some rows": lambda host: _fetch(host, np.zeros(3, np.int64)),
    "spool_data": _spool,
    "private_steps": _private,
    "measure_rows": _measure,
    "load by person": _load_persons,
    "private_steps by person": _private_by_person,
    "measure_rows by person": _measure_by_person,
}


def trial(name, rows, guarded=True):
    return TRIALS[name](_Host(rows, guarded, name.endswith("by person")))


def share(a, b, parts, out):
    """The steps of `exchange`. What it says to workers and hears from them depends on no cell."""
    right, scales = arithmetic.split_right(b, *([1] if parts == 2 else [3, a]))
    left, bounds, local = arithmetic.split_left(a, scales, parts)
    for split in (right, left):
        split.whole()
    terms = outliers.product(a, b, local, passes.is_transposed(out))
    # Secret integers, as the sum of the answers is.
    answer = np.zeros_like(out, np.int32)
    answer[...] = a[:, : out.shape[1]].view(np.int32)
    arithmetic.combine([answer] * parts, bounds, scales, terms, True, out)
