"""Moves that compute, read and free values."""

import numpy as np
from leaks.lies import ENDLESS
from leaks.moves.common import keep_values, move, some, some_inputs
from leaks.programs import encoded, grow, plain, shaped
from leaks.worlds import MEMORY

import glovebox as gb
from glovebox.core.secret import placeholder
from glovebox.core.types import BOOL, FLOAT32, TensorType


def run(host, held, ids, inputs, outputs, loop=None, failing=False):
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
        keep_values(held, keep, types)


@move(22)
def compute(host, held):
    dice = host.dice
    ids, inputs = some_inputs(host, held, 3)
    values = grow(dice, inputs, dice.randint(0, 4))
    outputs = [values[-1], *dice.choices(values, k=dice.randint(0, 2))]
    if dice.random() < 0.3:  # Small enough for a grant of some bytes.
        outputs[0] = shaped(dice, outputs[0], TensorType((), dice.choice([BOOL, FLOAT32])))
    run(host, held, ids, inputs, outputs)


@move(5)
def loop(host, held):
    """Labels pass from one carried value to the next. An endless loop is stopped."""
    dice = host.dice
    ids, inputs = some_inputs(host, held, 3)
    steps, carried = dice.choice([1, 2, 3, 5, 5, ENDLESS]), len(ids)
    if scanned := int(steps < ENDLESS and dice.random() < 0.5):
        ids.append(plain(dice, TensorType((steps, 3), FLOAT32)))
        inputs.append(placeholder(TensorType((3,), FLOAT32)))
    values = grow(dice, inputs, dice.randint(0, 2), small=True)
    outputs = [shaped(dice, dice.choice(values), x._node.type) for x in inputs[:carried]]
    outputs += values[-1:] * (steps < ENDLESS)
    run(host, held, ids, inputs, outputs, [steps, carried, scanned])


@move(1)
def fail(host, held):
    """Void the grants of some values."""
    ids, inputs = some_inputs(host, held, 2)
    run(host, held, ids, inputs, [gb.erf(inputs[0].astype(FLOAT32))], failing=True)


@move(2)
def crowd(host, held):
    """Ask for about as much memory as there is."""
    ids, inputs = some_inputs(host, held, 1)
    length = int(MEMORY * host.dice.choice([0.1, 0.3, 0.4, 0.8, 2])) // 4
    wide = gb.broadcast_to(shaped(host.dice, inputs[0], TensorType((1,), FLOAT32)), (length,))
    run(host, held, ids, inputs, [host.dice.choice([wide, gb.cumsum(wide)[:1]])])


@move(4)
def read(host, held):
    host.ask(held, "read", ids=some(host, held, 2))


@move(4)
def budget(host, held):
    host.ask(held, "budget", ids=some(host, held, 3) + list(held.sources)[:1])


@move(3)
def free(host, held):
    ids = some(host, held, 2) + held.others[host.dice.randint(0, 9) :][:2]
    if host.ask(held, "free", ids=ids) is not None and host.dice.random() > host.lying:
        for id in ids:
            held.values.pop(id, None)
