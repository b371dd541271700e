"""A product that may leave for workers."""

import numpy as np
from leaks.moves.common import first_table, move, rare, some_inputs
from leaks.moves.values import run
from leaks.programs import plain, shaped
from leaks.worlds import MEMORY

from glovebox.core.secret import as_secret, placeholder
from glovebox.core.types import FLOAT32, TensorType
from glovebox.primitives.product import GRADIENT, LAYER, Matmul

_LIES = ["top bit", "low bit", "wrong shape", "too large", "no list"]
_FAULTS = [*_LIES, "refuse", "full", "hang up"]


@move(3)
def multiply(host, held, mode=None, cramped=False, uneven=False):
    """A product for the workers, of whom one may misbehave."""
    dice = host.dice
    ids, inputs = some_inputs(host, held, 2, first_table(held) if dice.random() < 0.7 else None)
    rows, inner, columns = dice.choices([32, 40, 70], k=3)
    types = TensorType((rows, inner), FLOAT32), TensorType((inner, columns), FLOAT32)
    a, b = (shaped(dice, dice.choice(inputs), type) for type in types)
    a, b = dice.choice([(a, b), (plain(dice, types[0]), b), (a, plain(dice, types[1]))])
    if uneven:  # Too much so to be rounded.
        b = np.ones(types[1].shape, FLOAT32)
        b[::2, ::2] = 1e-9
    worker = host.world.workers[0] if mode else dice.choice(host.world.workers)
    mode = mode or dice.choice(["record", "record", dice.choice(_FAULTS)])
    host.note_workers()
    worker.act(mode)
    cramped |= dice.random() < 0.1
    rival = _crowd_out(host, dice.randint(50_000, 120_000)) if cramped else None
    times = Matmul(GRADIENT if inner == 40 else LAYER if (rows, inner) == (70, 70) else 0)
    run(host, held, ids, inputs, [times(as_secret(a), as_secret(b))])
    if rival and rival.is_open:
        host.hang_up(rival)
    worker.act("record")
    host.note_workers(complete=mode == "record")
    fields, _ = held.runs[-1]
    known = [None if isinstance(id, np.ndarray) else id for id in fields["inputs"]]
    host.ask(held, "routes", **fields | {"inputs": known})


@rare
def meet_each_trouble(host, held):
    """On new lines, as only those greet the workers, and as a failed link stays down."""
    host.lying = 0
    multiply(host, line := host.connect(), "record", uneven=True)
    host.hang_up(line)
    for mode in "no worker", "refuse", "full", "hang up", *["record"] * 4, "low bit":
        multiply(host, line := host.connect(), mode, cramped=mode == "record")
        host.hang_up(line)


@rare
def multiply_with_ever_less_room(host, held):
    """At some point the product fits, and its shares do not."""
    host.lying, line = 0, host.connect()
    a, b = (np.ones(shape, FLOAT32) for shape in [(70, 32), (32, 70)])
    inputs = [placeholder(TensorType(x.shape, FLOAT32)) for x in (a, b)]
    for left in range(900_000, 600_000, -40_000):
        rival = _crowd_out(host, left)
        run(host, line, [a, b], inputs, [Matmul(0)(*inputs)])
        host.note_workers()
        host.hang_up(rival)
    host.hang_up(line)


def _crowd_out(host, left):
    """A new line, which reserves all the memory but for about `left` bytes."""
    rival = host.connect()
    if reply := host.ask(rival, "reserve", True, id=-4, bytes=0):
        host.ask(rival, "reserve", True, id=-5, bytes=max(0, MEMORY - reply["others"] - left))
    return rival
