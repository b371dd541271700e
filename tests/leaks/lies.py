"""Turns an honest request into a dishonest one, the same way in both worlds."""

import msgpack
import numpy as np
from leaks.worlds import MEMORY

from glovebox.sealed.header import COLUMN_KEYS, MAC_SIZE, MAGIC, PREAMBLE_SIZE, Column

# No loop of so many steps ends by itself.
ENDLESS = 10**9
_STRAYS = [None, True, -1, 0, 1, 2, ENDLESS, 2**62, 0.5, np.nan, "", "float32", b"", [], [0], {}]


def _per_example(request, dtypes, outputs, size=1):
    inputs = [(dtype, (1 if place == 1 else size,)) for place, dtype in enumerate(dtypes.split())]
    return {"define": [inputs, [], outputs], "states": 0, "columns": request["columns"][:1]}


def _program(*instructions, outputs=(0,)):
    return {"define": [[("float32", (1,))], instructions, outputs]}


def _measured(*instructions, outputs):
    define = [[("int64", (1,)), ("float32", (1,))], instructions, outputs]
    return {"define": define, "columns": 1, "rows": 1, "share": 1.0}


def _picks(rows):
    return {"blocks": [0], "picks": [np.array(rows)]}


def _repacked(header, packed):
    size = len(packed).to_bytes(4, "little")
    return header[: PREAMBLE_SIZE - 4] + size + packed + header[-MAC_SIZE:]


def _body(header):
    return msgpack.unpackb(header[PREAMBLE_SIZE:-MAC_SIZE])


def with_fields(header, **changes):
    """A header that says otherwise, with its old MAC."""
    return _repacked(header, msgpack.packb(_body(header) | changes))


def _headers(request, *changes):
    header = request["header"]
    bodies = [msgpack.packb(_body(header) | change) for change in changes]
    bodies.append(msgpack.Packer().pack_map_pairs([("kind", 0)] * 2))
    later = MAGIC + b"\x09" + header[len(MAGIC) + 1 :]
    return [{"header": raw} for raw in (later, *(_repacked(header, body) for body in bodies))]


_COLUMN = {
    key: getattr(Column("c", "category", "int32", (), 1), key) for key in COLUMN_KEYS.split()
}
_ODD_COLUMNS = [
    *([_COLUMN | {"dtype": "int8"}], [_COLUMN | {"kind": "text"}]),
    *([_COLUMN | {"category_names": ["a", "b"]}], [_COLUMN, _COLUMN]),
]
_ONE_BACK = {"inputs": [np.ones(1, np.float32)], "keep": [None], "loop": None}
_TWINS = {"arrays": [{"name": "v", "dtype": "bool", "shape": []}] * 2}
_SHORT = {"breaks": "for memory"}

# For checks that chance would seldom reach: from a request, changes that each meet one of them.
WRONG = {
    "private": lambda request: [
        *({name: -1.0} for name in ("epsilon", "delta", "clip_norm", "rate")),
        *({name: -1} for name in ("steps", "spare", "states")),
        *({name: []} for name in ("columns", "state")),
        *({"rows": np.array(rows)} for rows in ([0.5], [-1])),
        *({"gradients": 99}, {"epsilon": 1e-9, "delta": 1e-15, "rate": 1.0, "steps": ENDLESS}),
        _per_example(request, "float32 int64 float32", [1]),
        _per_example(request, "int32 int64 float32", [0]),
        _per_example(request, "float32 int64 bool", [0, 2]),
        _per_example(request, "float32 int32 float32", [2]),
        _per_example(request, "float32 int64 float32", [0]),
        _per_example(request, "float32 int64 float32", [2], size=2),
        _SHORT,
    ],
    "private_steps": lambda request: [{"keep": []}, {"state": []}, _SHORT],
    "measure": lambda request: [
        *({name: -1.0} for name in ("share", "norm")),
        *({name: -1} for name in ("rows", "spare", "columns")),
        *({"privacy": odd} for odd in (None, (-1.0, 1e-6), (0.1, 0.0), (1e-12, 1e-15))),
        _measured(outputs=[]),
        _measured(("broadcast", ((1 << 14,),), (1,)), outputs=[2]) | {"privacy": (0.2, 1e-15)},
        _SHORT,
    ],
    "measure_rows": lambda request: [{"columns": []}, _SHORT],
    "run": lambda request: [
        _program(("add", (), (0,))),
        _program(("add", (), (0, 5))),
        _program(("later", (), (0,))),
        _program(("matmul", (0,), (0,))),
        _program(("cast", (7,), (0,))),
        _program(("broadcast", ((1 << 50,),), (0,))),
        _program(("broadcast", ((1 << 31,),), (0,)), outputs=[1]) | _ONE_BACK,
        _program() | _ONE_BACK | {"loop": [1 << 50, 0, 0]},
        _program() | _ONE_BACK | {"loop": [MEMORY * 13 // 64, 0, 0]},
        {"define": [[("float32", (-1,))], [], []]},
        _program(outputs=[5]),
        _program() | {"loop": [1, 2, 0]},
        _program(("cast", ("int32",), (0,)), outputs=[1]) | _ONE_BACK | {"loop": [1, 1, 0]},
        _program(outputs=[]) | {"loop": [1, 1, 0]},
    ],
    "routes": lambda request: [{"inputs": [*request["inputs"], None]}],
    "reserve": lambda request: [{"bytes": -1}],
    "load": lambda request: [
        *({"grant": b"glovebox-grant/2\n"}, {"ids": []}),
        *_headers(request, {"kind": "later"}, *({"columns": odd} for odd in _ODD_COLUMNS)),
    ],
    "names": lambda request: [{"chunk": -1}, {"chunk": 1}, {"data": b""}],
    "restore": lambda request: [{"ids": []}, *_headers(request, {"labels": []}, _TWINS)],
    "export_start": lambda request: [{"names": [], "types": []}, {"types": [("bool", (-1,))]}],
    "export_data": lambda request: [_SHORT],
    "spool_data": lambda request: [_SHORT],
    "export": lambda request: [{"names": [], "ids": []}, {"names": []}],
    "spool": lambda request: [
        *({"block_size": 0}, {"rows": 0}),
        {"types": [("float32", (1 << 27,))] * 2},
    ],
    "fetch_data": lambda request: [
        _picks([0.5]),
        _picks([-1]),
        _picks([0] * 999),
        {"blocks": [], "picks": [], "data": b"0"},
    ],
}


def altered(dice, value, ids):
    """`value` with one part changed. `ids` are those that the host has used."""
    if isinstance(value, dict | list | tuple) and value and dice.random() < 0.95:
        return _within(dice, value, ids)
    if dice.random() < 0.25 and not isinstance(value, dict):
        return dice.choice(_STRAYS)
    match value:
        case bool():
            return not value
        case int():
            return dice.choice([value + 1, value - 1, -value, ENDLESS, *dice.choices(ids, k=3)])
        case float():
            return dice.choice([0.0, -value, value * 2, value / 2, 1e-9, 1e300, np.inf])
        case bytes() if value.startswith(MAGIC) and dice.random() < 0.7:
            return _repacked(value, msgpack.packb(_within(dice, _body(value), ids)))
        case bytes():
            return _array(dice, np.frombuffer(value, np.uint8)).tobytes()
        case np.ndarray():
            return _array(dice, value)
        case str():
            return dice.choice(["int32", "float64", "add", "inv", "c0", value + "x"])
    return value


def _within(dice, whole, ids):
    copy = dict(whole) if isinstance(whole, dict) else list(whole)
    places = list(copy) if isinstance(copy, dict) else range(len(copy))
    place, other, roll = dice.choice(places), dice.choice(places), dice.random()
    if roll < 0.1:
        del copy[place]
    elif roll < 0.2:
        copy[place], copy[other] = copy[other], copy[place]
    elif roll < 0.25 and isinstance(copy, list):
        copy.append(copy[place])
    else:
        copy[place] = altered(dice, copy[place], ids)
    return copy


def _array(dice, array):
    flat = array.ravel()
    if not flat.size or dice.random() < 0.5:
        cut = dice.randint(0, flat.size)
        return dice.choice([flat[:cut], flat[cut:], np.concatenate([flat, flat[:cut]])])
    raw = flat.view(np.uint8).copy()
    raw[dice.randrange(dice.choice([min(20, raw.size), raw.size]))] ^= 1 << dice.randrange(8)
    return raw.view(array.dtype).reshape(array.shape)
