"""A private run."""

import numpy as np
from leaks.lies import ENDLESS
from leaks.moves.common import first_table, keep_values, move, some, some_inputs
from leaks.programs import encoded, grow, layer_gradient, plain, shaped

import glovebox as gb
from glovebox.core.secret import placeholder
from glovebox.core.types import FLOAT32, FLOAT64, INT64, TensorType


@move(9)
def train_privately(host, held):
    """The row's program is any at all. The cheats are those that would undo the bound."""
    dice = host.dice
    if not held.columns:
        return
    table = dice.choice(held.columns)
    columns = {id: table[id] for id in dice.choices(list(table), k=2)}
    cheat = dice.choice(["state", "column", "constant", "rows", "fail", "tables", *[None] * 12])
    if cheat == "column":
        columns.update((id, held.values[id]) for id in some(host, held, 1))
    if cheat == "tables":
        columns.update(dice.choice(list(other.items())) for other in held.columns[:3])
    # The longest makes the enclave cut a batch into parts.
    (shape,) = dice.choices([(1,), (5,), (4, 4), (4000,)], [4, 4, 11, 1])
    weights = TensorType(shape, dice.choice([FLOAT32, FLOAT64]))
    state, mean, place = map(placeholder, (weights, weights, TensorType((1,), INT64)))
    row = [placeholder(TensorType((1, *t.shape[1:]), t.dtype)) for t in columns.values()]
    known, others = (
        some_inputs(host, held, 1, first_table(held)) if cheat == "constant" else ([], [])
    )
    values = grow(dice, [place, state, *others, *row], dice.randint(0, 3), small=True)
    if len(shape) == 2:
        gradient = layer_gradient(dice, state, [values[-1], *row])
    else:
        gradient = shaped(dice, values[-1], weights) * dice.choice([state, 1])
    gradient = gb.erf(gradient) if cheat == "fail" else gradient
    new = state - (gradient if cheat == "state" else mean)
    metric = shaped(dice, dice.choice(values), TensorType((), FLOAT32))
    inputs = [state, mean, place, *row, *others]
    define, constants = encoded([new, gradient, metric], inputs, cheat == "fail")

    stored = next(iter(table.values())).shape[0]
    rows = dice.choice([None, np.arange(stored)[:: dice.choice([-1, 2])].copy()])
    params = [(0.2, 0.5, 3), (0.5, 1.0, 1), (0.5, 0.1, 3), (1.5, 1.0, 1), (1 + 1e-12, 1.0, 1)]
    epsilon, rate, steps = dice.choice(params)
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
            keep_values(held, keep, [weights, metric._node.type])
            host.ask(held, "read", ids=(now := keep[:1]))
