"""What the moves share. A move is what a host does; it yields, so that moves interleave."""

import numpy as np
from leaks.programs import plain

from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT32, TensorType

MOVES, WEIGHTS, RARE = [], [], []
_LARGEST = 20_000


def move(weight):
    def register(function):
        MOVES.append(function)
        WEIGHTS.append(weight)
        return function

    return register


def rare(function):
    """A costly move, which starts one session in 200."""
    RARE.append(function)
    return function


def blob(data):
    return np.frombuffer(data, np.uint8)


def described(types):
    return [(type.dtype.name, type.shape) for type in types]


def some(host, held, most):
    """Ids of values, which may repeat. The newest are the likeliest."""
    ids = list(held.values)
    return host.dice.choices(ids + ids[-3:], k=host.dice.randint(1, most)) if ids else []


def keep_values(held, ids, types):
    pairs = zip(ids, types, strict=True)
    held.values.update((id, t) for id, t in pairs if id is not None and t.size <= _LARGEST)


def first_table(held):
    """Its columns, which are secret unless its load failed."""
    return [id for table in held.columns[:1] for id in table if id in held.values]


def some_inputs(host, held, most, ids=None):
    """Ids or arrays, and a placeholder for each."""
    ids = ids or some(host, held, most)
    if not ids or host.dice.random() < 0.2:
        ids.append(plain(host.dice, TensorType((host.dice.randint(0, 9),), FLOAT32)))
    types = [held.values[x] if isinstance(x, int) else TensorType(x.shape, x.dtype) for x in ids]
    return ids, list(map(placeholder, types))
