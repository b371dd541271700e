"""What a host does in a session. A move pauses between its requests, so that moves interleave."""

import numpy as np
from leaks.host import HELLO, Host
from leaks.lies import ENDLESS, altered
from leaks.programs import encoded, grow, plain, shaped
from leaks.sight import Line
from leaks.worlds import MEMORY

import glovebox as gb
from glovebox.core.secret import placeholder
from glovebox.core.types import BOOL, FLOAT32, FLOAT64, INT64, TensorType, named_dtype
from glovebox.enclave.server import MAX_CONNECTIONS
from glovebox.sealed import header_size, parse_header
from glovebox.sealed.records import block_span
from glovebox.wire import codec

MOVES, WEIGHTS = [], []
_LARGEST = 20_000


def move(weight):
    def register(function):
        MOVES.append(function)
        WEIGHTS.append(weight)
        return function

    return register


def play(world, seed):
    """One session, and the Host that holds what it saw."""
    host = Host(world, seed)
    dice, going = host.dice, []
    try:
        first = host.connect()
        for table in host.tables:
            list(load(host, first, table))
        mix_tables(host, first)
        for _ in range(dice.randint(10, 60)):
            if not going or (len(going) < 3 and dice.random() < 0.3):
                held = dice.choice(host.lines[:1] + host.lines) if host.lines else host.connect()
                going.append(dice.choices(MOVES, WEIGHTS)[0](host, held) or iter(()))
            if next(chosen := dice.choice(going), "done"):
                going.remove(chosen)
        _ask_after_grants(host)
    finally:
        for held in list(host.lines):
            host.hang_up(held)
    return host


def _ask_after_grants(host):
    """Which are void, and what is left of the others."""
    for held in host.lines[1:]:
        host.hang_up(held)
    held = host.lines[0] if host.lines else host.connect()
    host.ask(held, "reserve", True, id=-3, bytes=0)
    host.ask(held, "free", True, ids=host.ids)
    for table, grant in host.grants:
        start = {"grant": grant, "header": table.header.raw, "ids": [-1, -2], "streamed": True}
        if host.ask(held, "load", True, **start) is not None:
            for data in table.file[len(table.header.raw) :], b"":
                host.ask(held, "load_data", True, data=_blob(data))
            host.ask(held, "budget", True, ids=[-1])


def _blob(data):
    return np.frombuffer(data, np.uint8)


def _described(types):
    return [(type.dtype.name, type.shape) for type in types]


def _column_types(header, rows):
    return [TensorType((rows, *c.shape), named_dtype(c.dtype)) for c in header.columns]


def _some(host, held, most):
    """Ids of values, which may repeat. The newest are the likeliest."""
    ids = list(held.values)
    return host.dice.choices(ids + ids[-3:], k=host.dice.randint(1, most)) if ids else []


def _keep(held, ids, types):
    pairs = zip(ids, types, strict=True)
    held.values.update((id, t) for id, t in pairs if id is not None and t.size <= _LARGEST)


def _upload(host, held, body):
    """The rest of a file, in pieces. Returns whether the enclave took all of it."""
    cuts = sorted(host.dice.randint(1, len(body)) for _ in range(host.dice.randint(0, 2)))
    for piece in [*filter(len, np.split(_blob(body), cuts)), _blob(b"")]:
        yield
        if host.ask(held, "load_data", data=piece) is None:
            return False
    return True


@move(6)
def load(host, held, table=None):
    dice = host.dice
    table, streamed = table or dice.choice(host.tables), dice.random() < 0.3
    header = table.header
    types = [*_column_types(header, header.rows), TensorType((len(header.columns), 2), FLOAT64)]
    grant = host.grant(dice.choice(host.tables) if dice.random() < host.lying else table)
    ids = host.new_ids(2 if streamed else len(types))
    if host.ask(held, "load", grant=grant, header=header.raw, ids=ids, streamed=streamed) is None:
        return
    file = (dice.choice(host.tables) if dice.random() < host.lying / 2 else table).file
    if (yield from _upload(host, held, file[len(header.raw) :] or b"0")):
        if streamed:
            held.sources[ids[0]] = header, file
        else:
            held.columns.append(dict(zip(ids[:-1], types, strict=False)))
        _keep(held, ids[streamed:], types[-len(ids[streamed:]) :])


def _run(host, held, ids, inputs, outputs, loop=None, failing=False):
    """Define a program and run it. `ids` are what its `inputs` stand for."""
    dice = host.dice
    define, constants = encoded(outputs, inputs, failing)
    types = [y._node.type for y in outputs]
    if loop:
        types[loop[1] :] = [TensorType((loop[0], *t.shape), t.dtype) for t in types[loop[1] :]]
    (program,) = host.new_ids(1)
    fields = {"program": program, "inputs": [*ids, *constants], "loop": loop}
    if dice.random() < 0.15:
        known = [None if isinstance(id, np.ndarray) else id for id in fields["inputs"]]
        host.ask(held, "routes", **fields | {"inputs": known}, define=define)
    held.runs.append((fields, types))
    held.others.append(program)
    again(host, held, define=define)


@move(4)
def again(host, held, **define):
    """Run a program that has been defined, at times on other values."""
    if not held.runs:
        return
    fields, types = held.runs[-1] if define else host.dice.choice(held.runs)
    if not define:
        alike = {type: id for id, type in held.values.items()}
        inputs = [
            alike[held.values[x]] if isinstance(x, int) and x in held.values else x
            for x in fields["inputs"]
        ]
        fields = fields | {"inputs": inputs}
    keep = [None if host.dice.random() < 0.15 else id for id in host.new_ids(len(types))]
    if host.ask(held, "run", **fields, **define, keep=keep) is not None:
        _keep(held, keep, types)


def _first_table(held):
    """Its columns, which are secret unless its load failed."""
    return [id for table in held.columns[:1] for id in table if id in held.values]


def _inputs(host, held, most, ids=None):
    """Ids or arrays, and a placeholder for each."""
    ids = ids or _some(host, held, most)
    if not ids or host.dice.random() < 0.2:
        ids.append(plain(host.dice, TensorType((host.dice.randint(0, 9),), FLOAT32)))
    types = [held.values[x] if isinstance(x, int) else TensorType(x.shape, x.dtype) for x in ids]
    return ids, list(map(placeholder, types))


@move(22)
def compute(host, held):
    dice = host.dice
    ids, inputs = _inputs(host, held, 3)
    values = grow(dice, inputs, dice.randint(0, 4))
    outputs = [values[-1], *dice.choices(values, k=dice.randint(0, 2))]
    if dice.random() < 0.3:  # Small enough for a grant of some bytes.
        outputs[0] = shaped(dice, outputs[0], TensorType((), dice.choice([BOOL, FLOAT32])))
    _run(host, held, ids, inputs, outputs)


@move(5)
def loop(host, held):
    """Labels pass from one carried value to the next. An endless loop is stopped."""
    dice = host.dice
    ids, inputs = _inputs(host, held, 3)
    steps, carried = dice.choice([1, 2, 3, 5, 5, ENDLESS]), len(ids)
    if scanned := int(steps < ENDLESS and dice.random() < 0.5):
        ids.append(plain(dice, TensorType((steps, 3), FLOAT32)))
        inputs.append(placeholder(TensorType((3,), FLOAT32)))
    values = grow(dice, inputs, dice.randint(0, 2), small=True)
    outputs = [shaped(dice, dice.choice(values), x._node.type) for x in inputs[:carried]]
    outputs += values[-1:] * (steps < ENDLESS)
    _run(host, held, ids, inputs, outputs, [steps, carried, scanned])


@move(1)
def fail(host, held):
    """Void the grants of some values."""
    ids, inputs = _inputs(host, held, 2)
    _run(host, held, ids, inputs, [gb.erf(inputs[0].astype(FLOAT32))], failing=True)


@move(2)
def crowd(host, held):
    """Ask for about as much memory as there is."""
    ids, inputs = _inputs(host, held, 1)
    length = int(MEMORY * host.dice.choice([0.1, 0.3, 0.4, 0.8, 2])) // 4
    wide = gb.broadcast_to(shaped(host.dice, inputs[0], TensorType((1,), FLOAT32)), (length,))
    _run(host, held, ids, inputs, [host.dice.choice([wide, gb.cumsum(wide)[:1]])])


@move(2)
def multiply(host, held):
    """A product for the workers, of whom one may misbehave."""
    dice = host.dice
    ids, inputs = _inputs(host, held, 2, _first_table(held) if dice.random() < 0.5 else None)
    rows, inner, columns = dice.choices([32, 40, 70], k=3)
    types = TensorType((rows, inner), FLOAT32), TensorType((inner, columns), FLOAT32)
    a, b = (shaped(dice, dice.choice(inputs), type) for type in types)
    a, b = dice.choice([(a, b), (plain(dice, types[0]), b), (a, plain(dice, types[1]))])
    faults = ["top bit", "low bit", "wrong shape", "too large", "no list", "refuse", "hang up"]
    modes = ["record"] * 3
    modes[dice.randrange(3)] = dice.choice(["record", dice.choice(faults)])
    for worker, mode in zip(host.world.workers, modes, strict=True):
        worker.act(mode)
    _run(host, held, ids, inputs, [gb.matmul(a, b)])
    for worker in host.world.workers:
        worker.act("honest")
    host.note_workers()


@move(4)
def read(host, held):
    host.ask(held, "read", ids=_some(host, held, 2))


@move(4)
def budget(host, held):
    host.ask(held, "budget", ids=_some(host, held, 3) + list(held.sources)[:1])


@move(3)
def free(host, held):
    ids = _some(host, held, 2) + held.others[host.dice.randint(0, 9) :][:2]
    if host.ask(held, "free", ids=ids) is not None and host.dice.random() > host.lying:
        for id in ids:
            held.values.pop(id, None)


@move(3)
def reserve(host, held):
    (id,), size = host.new_ids(1), host.dice.choice([0, 1000, MEMORY // 3, MEMORY - 50_000, MEMORY])
    host.ask(held, "memory")
    host.ask(held, "reserve", id=id, bytes=size)
    for _ in range(host.dice.randint(0, 6)):
        yield
    host.ask(held, "free", ids=[id])


@move(3)
def mix_tables(host, held):
    """Seal columns of several tables in one file, side by side or added up."""
    dice = host.dice
    ids = [dice.choice(list(table)) for table in held.columns[-4:] if dice.random() < 0.8]
    ids = [id for id in ids if id in held.values]
    if ids and dice.random() < 0.5:
        inputs = [placeholder(held.values[id]) for id in ids]
        total = sum(shaped(dice, x, TensorType((3,), FLOAT32)) for x in inputs)
        _run(host, held, ids, inputs, [total])
        ids = [host.ids[-1], *ids[: dice.randint(0, 1)]]
    export(host, held, ids)


@move(4)
def export(host, held, ids=None):
    ids, checkpoint = ids or _some(host, held, 4), host.dice.random() < 0.6
    names = [f"v{place}" for place in range(len(ids))]
    if reply := host.ask(held, "export", names=names, ids=ids, checkpoint=checkpoint):
        host.checkpoints += [reply["file"].tobytes()] * (5 if checkpoint else 1)


@move(5)
def restore(host, held):
    """A checkpoint from any line, or at times a result."""
    if not host.checkpoints:
        return
    file = host.dice.choice(host.checkpoints)
    header = parse_header(file[: header_size(file)])
    ids = host.new_ids(len(header.arrays))
    if host.ask(held, "restore", header=header.raw, ids=ids) is None:
        return
    if (yield from _upload(host, held, file[len(header.raw) :])):
        _keep(held, ids, [TensorType(a.shape, named_dtype(a.dtype)) for a in header.arrays])


@move(5)
def export_in_parts(host, held):
    dice, ids = host.dice, _some(host, held, 2)
    types, (id,) = [held.values[id] for id in ids], host.new_ids(1)
    under = dice.choice([ids, ids, ids[:1], _some(host, held, 1)])
    names = [f"v{place}" for place in range(len(ids))]
    start = host.ask(held, "export_start", id=id, names=names, types=_described(types), under=under)
    if start is None:
        return
    file = start["header"]
    for place, (value, type) in enumerate(zip(ids, types, strict=True)):
        cut = dice.randint(0, type.size)
        for first, last in dict.fromkeys([(0, cut), (cut, type.size)]):
            yield
            part = {"array": place, "value": value, "start": first, "stop": last}
            if reply := host.ask(held, "export_data", id=id, **part):
                file += reply["data"].tobytes()
    host.note_file(file)


@move(4)
def spool(host, held):
    """Its label grows with each part, and its blocks can be fetched before it is full."""
    dice = host.dice
    types = [TensorType(dice.choice([(), (3,)]), dice.choice([FLOAT32, BOOL])) for _ in "ab"]
    (id,), parts = host.new_ids(1), dice.choices([1, 4, 9], k=2)
    start = {"types": _described(types), "rows": sum(parts), "block_size": dice.choice([1, 40])}
    if not (reply := host.ask(held, "spool", id=id, **start)):
        return
    file = reply["data"].tobytes()
    header = parse_header(file[: header_size(file)])
    for rows in parts:
        ids, inputs = _inputs(host, held, 1)
        wanted = [TensorType((rows, *type.shape), type.dtype) for type in types]
        outputs = [shaped(dice, inputs[0], type) for type in wanted]
        _run(host, held, ids, inputs, outputs)
        if reply := host.ask(held, "spool_data", id=id, ids=host.ids[-2:]):
            file += reply["data"].tobytes()
            held.sources[id] = header, file
        yield


@move(7)
def fetch(host, held):
    dice = host.dice
    if not held.sources:
        return
    source = dice.choice(list(held.sources))
    header, _ = held.sources[source]
    places = dice.choices(range(len(header.columns)), k=dice.randint(1, 2))
    whole = header.blocks < 20 and dice.random() < 0.5
    blocks = range(header.blocks) if whole else [dice.randrange(header.blocks) for _ in "abc"]
    counts = [header.record_size(1 + block) // header.row_size for block in blocks]
    picks = [
        None if whole or dice.random() < 0.5 else np.array([dice.randrange(n) for _ in "ab"])
        for n in counts
    ]
    rows = sum(n if pick is None else len(pick) for n, pick in zip(counts, picks, strict=True))
    id, *ids = host.new_ids(1 + len(places))
    if host.ask(held, "fetch", id=id, source=source, columns=places, rows=rows) is None:
        return
    cut = dice.randrange(len(blocks))
    for part in slice(cut), slice(cut, None):
        yield
        spans = [block_span(header, block) for block in blocks[part]]
        data = b"".join(held.sources[source][1][start:][:size] for start, size in spans)
        fields = {"blocks": list(blocks[part]), "picks": picks[part], "data": _blob(data)}
        if host.ask(held, "fetch_data", id=id, ids=ids, **fields) is None:
            return
    types = [_column_types(header, rows)[place] for place in places]
    _keep(held, ids, types)
    held.columns.append(dict(zip(ids, types, strict=True)))


@move(7)
def train_privately(host, held):
    """The row's program is any at all. The cheats are those that would undo the bound."""
    dice = host.dice
    if not held.columns:
        return
    table = dice.choice(held.columns)
    columns = {id: table[id] for id in dice.choices(list(table), k=2)}
    cheat = dice.choice(["state", "column", "constant", "rows", "fail", *[None] * 15])
    if cheat == "column":
        columns.update((id, held.values[id]) for id in _some(host, held, 1))
    weights = TensorType((dice.choice([1, 5]),), dice.choice([FLOAT32, FLOAT64]))
    state, mean, place = map(placeholder, (weights, weights, TensorType((1,), INT64)))
    row = [placeholder(TensorType((1, *t.shape[1:]), t.dtype)) for t in columns.values()]
    known, others = _inputs(host, held, 1) if cheat == "constant" else ([], [])
    values = grow(dice, [place, state, *others, *row], dice.randint(0, 3), small=True)
    gradient = shaped(dice, values[-1], weights) * dice.choice([state, 1])
    gradient = gb.erf(gradient) if cheat == "fail" else gradient
    new = state - (gradient if cheat == "state" else mean)
    figure = shaped(dice, dice.choice(values), TensorType((), FLOAT32))
    inputs = [state, mean, place, *row, *others]
    define, constants = encoded([new, gradient, figure], inputs, cheat == "fail")

    stored = next(iter(table.values())).shape[0]
    rows = dice.choice([None, np.arange(stored)[:: dice.choice([-1, 2])].copy()])
    epsilon, rate, steps = dice.choice([(0.2, 0.5, 3), (0.5, 1.0, 1), (0.5, 0.1, 3), (1.5, 1.0, 1)])
    steps = ENDLESS if dice.random() < 0.05 else steps
    (id,), now = host.new_ids(1), [plain(dice, weights)]
    started = host.ask(
        held,
        "private",
        **{"id": id, "define": define, "states": 1, "gradients": 1, "columns": list(columns)},
        **{"state": now, "constants": known + constants, "spare": dice.choice([0, 1000])},
        **{"epsilon": epsilon, "delta": 2e-6, "clip_norm": 1.0, "rate": rate, "steps": steps},
        rows=np.zeros(2, np.int64) if cheat == "rows" else rows,
    )
    if started is None:
        return
    held.others.append(id)
    for count in dice.choice([[steps], [1, 2, 1]]):
        yield
        keep = host.new_ids(2)
        if host.ask(held, "private_steps", id=id, steps=count, state=now, keep=keep) is not None:
            _keep(held, keep, [weights, figure._node.type])
            host.ask(held, "read", ids=(now := keep[:1]))


@move(2)
def connect(host, held):
    if len(host.lines) < 3:
        yield from load(host, host.connect())


@move(0.7)
def greet_badly(host, held):
    dice = host.dice
    hellos = [HELLO | {"protocol": 1}, HELLO | {"token": "x"}, HELLO | {"nonce": bytes(32)}]
    host.connect(dice.choice([*hellos, altered(dice, HELLO, host.ids)]))


@move(0.02)
def open_too_many(host, held):
    for extra in filter(None, [host.connect() for _ in range(MAX_CONNECTIONS)]):
        host.hang_up(extra)


@move(0.5)
def hang_up(host, held):
    """Perhaps in the middle of a frame, or after one that is no message."""
    frames = [b"\x01\0\0\0\xc1", b"\x01\0\0\0\x07", b"\xff" * 4]
    fresh = host.dice.random() < 0.3
    line = Line(host.world.address) if fresh else held.line
    if host.dice.random() < 0.7:
        line.send(host.dice.choice(frames))
        host.note("a bad frame", line.receive())
    else:
        line.send(b"".join(codec.encode({"type": "memory"}))[:-1])
    line.close() if fresh else host.hang_up(held)
