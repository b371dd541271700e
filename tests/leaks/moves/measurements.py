"""A private call, and its measurements."""

from leaks.moves.common import blob, first_table, move, some, some_inputs
from leaks.moves.files import column_types
from leaks.programs import encoded, grow, plain, shaped

import glovebox as gb
from glovebox.core.autodiff import full
from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT32, FLOAT64, INT32, INT64, TensorType
from glovebox.primitives.index import scatter_add
from glovebox.sealed.offsets import block_span

_CHEATS = ["column", "constant", "fail", "tables", "twice", "share", *[None] * 14]


@move(9)
def measure_privately(host, held):
    """The row's program is any at all. The cheats are those that would undo the bound."""
    dice, (call,) = host.dice, host.new_ids(1)
    if held.sources and dice.random() < 0.5:
        table = dice.choice(list(held.sources))
        chunks = _fetched_chunks(host, held, table)
    else:
        chunks = _whole_columns(host, held)
        table = chunks and next(iter(chunks[0]))
    if not chunks:
        return
    privacy = dice.choice([(0.2, 2e-6), (0.2, 2e-6), (0.5, 2e-6), (1.5, 2e-6), (1 + 1e-12, 1e-5)])
    for share in dice.choice([[1.0], [0.5, 0.5], [0.25, 0.5, 0.5]]):
        cheat = dice.choice(_CHEATS)
        columns = _columns(host, held, chunks, cheat)
        start = _program(host, held, [type for _, type in columns[0]], cheat)
        start |= {"share": 1.0 if cheat == "share" else share, "norm": dice.choice([1.0, 1e-3])}
        start |= {"rows": dice.choice([1, 5, 16, 200]), "spare": dice.choice([0, 1000])}
        if host.ask(held, "measure", id=call, table=table, privacy=privacy, **start) is None:
            return
        privacy = None
        held.others.append(call)
        for chunk in columns:
            yield
            operands = [operand for operand, _ in chunk]
            host.ask(held, "measure_rows", id=call, columns=operands, last=chunk is columns[-1])


def _whole_columns(host, held):
    """One chunk, as the types of its columns by id."""
    if not held.columns:
        return []
    table = host.dice.choice(held.columns)
    return [{id: table[id] for id in host.dice.choices(list(table), k=2)}]


def _fetched_chunks(host, held, source):
    """Up to three blocks of a streamed table or a spool, mostly in their stored order."""
    dice, (header, file), chunks = host.dice, held.sources[source], []
    places = dice.choices(range(len(header.columns)), k=2)
    blocks = dice.sample(range(header.blocks), min(3, header.blocks))
    for block in sorted(blocks) if dice.random() < 0.9 else blocks:
        rows = header.record_size(1 + block) // header.row_size
        (id, *ids), (start, size) = host.new_ids(3), block_span(header, block)
        data = {"blocks": [block], "picks": [None], "data": blob(file[start:][:size])}
        host.ask(held, "fetch", True, id=id, source=source, columns=places, rows=rows)
        if host.ask(held, "fetch_data", True, id=id, ids=ids, **data) is not None:
            types = [column_types(header, rows)[place] for place in places]
            chunks.append(dict(zip(ids, types, strict=True)))
    return chunks


def _columns(host, held, chunks, cheat):
    """For each chunk that is to be sent: its operands, each with its type."""
    dice, extra = host.dice, []
    if cheat == "column":
        extra = [(id, held.values[id]) for id in some(host, held, 1)]
    if cheat == "tables" and held.columns:
        extra = [dice.choice(list(dice.choice(held.columns).items()))]
    columns = [[*chunk.items(), *extra] for chunk in chunks + chunks[-1:] * (cheat == "twice")]
    if dice.random() < 0.3:  # A public entry for each row.
        for chunk in columns:
            type = TensorType(chunk[0][1].shape[:1], INT32)
            chunk.append((plain(dice, type), type))
    return columns


def _program(host, held, types, cheat):
    """Sums by key, as the honest host asks for them, or else any vector."""
    dice, index = host.dice, placeholder(TensorType((1,), INT64))
    row = [placeholder(TensorType((1, *type.shape[1:]), type.dtype)) for type in types]
    known, others = (
        some_inputs(host, held, 1, first_table(held)) if cheat == "constant" else ([], [])
    )
    values = grow(dice, [index, *others, *row], dice.randint(0, 3), small=True)
    outputs = []
    for value in dice.sample([values[-1], row[0]], dice.randint(1, 2)):
        size, width = dice.choice([(1, 1), (1, 3), (4, 1), (20, 2)])
        dtype = dice.choice([FLOAT32, FLOAT64])
        term = shaped(dice, value, TensorType((1, width), dtype))
        term = gb.erf(term) if cheat == "fail" else term
        if dice.random() < 0.7:
            key = shaped(dice, dice.choice(values), TensorType((1,), dice.choice([INT32, INT64])))
            key = dice.choice([key, key % size])
            term = scatter_add(full(TensorType((size, width), dtype), 0), key, term)
        outputs.append(term)
    define, constants = encoded(outputs, [index, *row, *others], cheat == "fail")
    return {"define": define, "columns": len(row), "constants": known + constants}
