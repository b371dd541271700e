"""Moves that take sealed files in and out, whole or in blocks."""

import math
from unittest import mock

import numpy as np
from leaks.moves.common import (
    blob,
    described,
    first_table,
    keep_values,
    move,
    rare,
    some,
    some_inputs,
)
from leaks.moves.values import run
from leaks.programs import encoded, shaped
from leaks.sight import header_of
from leaks.worlds import with_many_names

import glovebox as gb
from glovebox.core.secret import placeholder
from glovebox.core.types import BOOL, FLOAT32, FLOAT64, INT32, TensorType, named_dtype
from glovebox.sealed.description import describe_result
from glovebox.sealed.header import header_size
from glovebox.sealed.offsets import block_span
from glovebox.sealed.owner_grant import seal_grant
from glovebox.sealed.records import CHUNK_SIZE, TAG_SIZE
from glovebox.wire import codec


def column_types(header, rows):
    return [TensorType((rows, *c.shape), named_dtype(c.dtype)) for c in header.columns]


def upload(host, held, body):
    """The rest of a file, in pieces. Returns whether the enclave took all of it."""
    cuts = sorted(host.dice.randint(1, len(body)) for _ in range(host.dice.randint(0, 2)))
    for piece in [*filter(len, np.split(blob(body), cuts)), blob(b"")]:
        yield
        if host.ask(held, "load_data", data=piece) is None:
            return False
    return True


@move(6)
def load(host, held, table=None):
    dice = host.dice
    table, streamed = table or dice.choice(host.tables), dice.random() < 0.3
    header = table.header
    types = [*column_types(header, header.rows), TensorType((len(header.columns), 2), FLOAT64)]
    grant = host.grant(dice.choice(host.tables) if dice.random() < host.lying else table)
    ids = host.new_ids(2 if streamed else len(types))
    if host.checkpoints and dice.random() < host.lying / 2:
        header = header_of(dice.choice(host.checkpoints))
    # A host may keep back whose the rows are.
    persons = host.persons[grant] if dice.random() < 0.85 else b""
    start = {"grant": grant, "header": header.raw, "ids": ids, "persons": persons}
    if host.ask(held, "load", streamed=streamed, **start) is None:
        return
    file = (dice.choice(host.tables) if dice.random() < host.lying / 2 else table).file
    start = block_span(header, 0)[0] if header.kind == "table" else len(header.raw)
    if (yield from upload(host, held, file[start:] or b"0")):
        if streamed:
            held.sources[ids[0]] = header, file
        else:
            held.columns.append(dict(zip(ids[:-1], types, strict=False)))
        keep_values(held, ids[streamed:], types[-len(ids[streamed:]) :])


@move(4)
def read_names(host, held):
    """A table's names record, which later moves compute on, read and export like any value."""
    dice = host.dice
    table, (id,) = dice.choice(host.tables), host.new_ids(1)
    grant = host.grant(dice.choice(host.tables) if dice.random() < host.lying else table)
    data = table.file[len(table.header.raw) : block_span(table.header, 0)[0]]
    fields = {"header": table.header.raw, "grant": grant, "chunk": 0, "data": blob(data)}
    if host.ask(held, "names", id=id, **fields) is not None:
        keep_values(held, [id], [TensorType((table.header.names_size // 4,), INT32)])
        host.ask(held, "read", ids=[id])


@move(3)
def mix_tables(host, held):
    """Seal columns of several tables in one file, side by side or added up."""
    dice = host.dice
    ids = [dice.choice(list(table)) for table in held.columns[-4:] if dice.random() < 0.8]
    ids = [id for id in ids if id in held.values]
    if ids and dice.random() < 0.5:
        inputs = [placeholder(held.values[id]) for id in ids]
        total = sum(shaped(dice, x, TensorType((3,), FLOAT32)) for x in inputs)
        run(host, held, ids, inputs, [total])
        ids = [host.ids[-1], *ids[: dice.randint(0, 1)]]
    export(host, held, ids)


@move(4)
def export(host, held, ids=None):
    if file := checkpoint(host, held, ids or some(host, held, 4)):
        host.checkpoints += [file] * 5


def checkpoint(host, held, ids, honest=False):
    """The whole file, or None. At times its arrays are offered each other's values."""
    names, (id,) = [f"v{place}" for place in range(len(ids))], host.new_ids(1)
    if not (start := host.ask(held, "export", honest, id=id, names=names, ids=ids)):
        return None
    file = start["header"]
    values = ids[::-1] if not honest and host.dice.random() < host.lying else ids
    for place, array in enumerate(header_of(file).arrays):
        part = {"array": place, "value": values[place % len(values)], "start": 0}
        reply = host.ask(held, "export_data", True, id=id, stop=math.prod(array.shape), **part)
        if not reply:
            return None
        file += reply["data"].tobytes()
    host.ask(held, "free", True, ids=[id])
    host.note_file(file, whole=True)
    return file


@move(5)
def restore(host, held):
    """A checkpoint from any line, or at times a result."""
    if not host.checkpoints:
        return
    file = host.dice.choice(host.checkpoints)
    header = header_of(file)
    ids = host.new_ids(len(header.arrays))
    if host.ask(held, "restore", header=header.raw, ids=ids) is None:
        return
    if (yield from upload(host, held, file[len(header.raw) :])):
        keep_values(held, ids, [TensorType(a.shape, named_dtype(a.dtype)) for a in header.arrays])


@move(5)
def export_in_parts(host, held):
    dice, ids = host.dice, some(host, held, 2)
    types, (id,) = [held.values[id] for id in ids], host.new_ids(1)
    under = dice.choice([ids, ids, ids[:1], some(host, held, 1)])
    names = [f"v{place}" for place in range(len(ids))]
    fields = {"names": names, "types": described(types), "under": under}
    # The enclave copies a description unread, whether or not it is true or even well formed.
    fields["description"] = dice.choice([b"", describe_result(["date", "id"]), dice.randbytes(9)])
    start = host.ask(held, "export_start", id=id, **fields)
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
    host.checkpoints.append(file)


@move(4)
def spool(host, held):
    """Its label grows with each part, and its blocks can be fetched before it is full."""
    dice = host.dice
    types = [TensorType(dice.choice([(), (3,)]), dice.choice([FLOAT32, BOOL])) for _ in "ab"]
    (id,), parts = host.new_ids(1), dice.choices([1, 4, 9], k=2)
    start = {"types": described(types), "rows": sum(parts), "block_size": dice.choice([1, 40])}
    if not (reply := host.ask(held, "spool", id=id, **start)):
        return
    file = reply["data"].tobytes()
    header = header_of(file)
    for rows in parts:
        ids, inputs = some_inputs(host, held, 1)
        wanted = [TensorType((rows, *type.shape), type.dtype) for type in types]
        outputs = [shaped(dice, inputs[0], type) for type in wanted]
        run(host, held, ids, inputs, outputs)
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
        fields = {"blocks": list(blocks[part]), "picks": picks[part], "data": blob(data)}
        if host.ask(held, "fetch_data", id=id, ids=ids, **fields) is None:
            return
    types = [column_types(header, rows)[place] for place in places]
    keep_values(held, ids, types)
    held.columns.append(dict(zip(ids, types, strict=True)))


@rare
def seal_many_chunks(host, held):
    """A value that is longer than one chunk of a file: as a checkpoint, back, and in parts."""
    ids, inputs = some_inputs(host, held, 1, first_table(held))
    type = TensorType((CHUNK_SIZE // 4 + 9,), FLOAT32)
    wide = gb.broadcast_to(shaped(host.dice, inputs[0], TensorType((1,), FLOAT32)), type.shape)
    define, constants = encoded([wide], inputs)
    program, id, export = host.new_ids(3)
    host.ask(held, "run", True, program=program, define=define, inputs=ids + constants, keep=[id])
    if file := checkpoint(host, held, [id], honest=True):
        start = header_size(file)
        host.ask(held, "restore", True, header=file[:start], ids=[id])
        yield from upload(host, held, file[start:])
    start = {"names": ["v"], "types": described([type]), "under": [id]}
    if header := host.ask(held, "export_start", True, id=export, **start):
        part = {"array": 0, "value": id, "start": 0, "stop": type.size}
        if reply := host.ask(held, "export_data", True, id=export, **part):
            host.note_file(header["header"] + reply["data"].tobytes())
        host.ask(held, "export_data", True, id=export, **part)
    many = [id] * (codec.CAPS.arrays // CHUNK_SIZE)  # More than one message holds.
    host.ask(held, "read", True, ids=many)
    host.ask(held, "export", True, id=export, names=list(map(str, range(len(many)))), ids=many)
    host.ask(held, "free", True, ids=[id, export])


@rare
def load_many_names(host, held):
    """Category names that take several chunks. One may be bad."""
    table = host.tables[0]
    header, file = with_many_names(table, host.world.number)
    body = bytearray(file[len(header.raw) : block_span(header, 0)[0]])
    body[host.dice.randrange(len(body))] ^= host.dice.choice([0, 1])
    (id,), step = host.new_ids(1), CHUNK_SIZE + TAG_SIZE
    start = {"id": id, "grant": host.grant(table), "header": header.raw}
    for chunk, at in enumerate(range(0, len(body), step)):
        host.ask(held, "names", True, chunk=chunk, data=blob(bytes(body[at:][:step])), **start)
        host.ask(held, "free", True, ids=[id])
        yield


@rare
def fail_while_exporting(host, held):
    host.lying = 0
    yield from load(host, held := host.connect(), host.tables[0])
    if not (columns := first_table(held)):
        return
    column, type, (export,) = columns[0], held.values[columns[0]], host.new_ids(1)
    start = {"names": ["v"], "types": described([type]), "under": [column]}
    if host.ask(held, "export_start", True, id=export, **start):
        host.may_fail = True
        part = {"array": 0, "value": column, "start": 0, "stop": type.size}
        host.ask(held, "export_data", True, id=export, breaks="on plaintext", **part)


@rare
def load_under_a_later_policy(host, held):
    table = host.tables[0]
    with mock.patch("glovebox.sealed.owner_grant.encode_policy", return_value={"later": True}):
        grant = seal_grant(table.key, table.policy, host.world.grant_key)
    host.ask(held, "load", True, grant=grant, header=table.header.raw, ids=[])
