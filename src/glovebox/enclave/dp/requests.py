"""The two requests of a private run. Everything that can refuse it comes before the debit."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from glovebox.core import program as programs
from glovebox.core.types import INT64, Array, TensorType, require
from glovebox.enclave import policy
from glovebox.enclave.dp.recipe import PerExampleProgram
from glovebox.enclave.dp.run import DPParams, Run
from glovebox.enclave.memory import Lease, Reservation
from glovebox.enclave.policy import PUBLIC, void_grants_on_error
from glovebox.enclave.store import OVERHEAD, Store, Value
from glovebox.errors import PolicyError
from glovebox.wire.codec import Message, field, items

_BYTES_PER_VALUE = 4096
_MOST_ROOM = 64 << 20
_MOST_STEPS = 10**9


def _begin(store: Store, request: Message) -> Message:
    """Check and plan a run, reserve all the memory that it will need, and debit all of it.

    The connection also gets `spare` bytes, for the host's own requests between the run's steps.
    """
    id, terms = field(request, "id", int), _terms(request)
    spare = field(request, "spare", int) if "spare" in request else 0
    require(spare >= 0, "the spare bytes cannot be negative")
    columns = _columns(store, request)
    label, rows = columns[0].label, _rows(request, len(columns[0].array))
    epsilon, delta = policy.affordable(label, terms.epsilon, terms.delta)
    terms = terms._replace(epsilon=epsilon, delta=delta)

    program = programs.decode(request.get("define"))
    counts = field(request, "states", int), field(request, "gradients", int), len(columns)
    recipe = PerExampleProgram(program, programs.check(program), *counts)
    one_row = [TensorType((1, *x.array.shape[1:]), x.array.dtype) for x in columns]
    if [recipe.types[value] for value in recipe.row[1:]] != one_row:
        raise PolicyError(
            "a private run takes a program for one row, of which the enclave makes the batches. "
            "Give each column a first axis of size 1"
        )
    _public(store, request, "state", recipe, range(recipe.states))
    constants = _public(store, request, "constants", recipe, recipe.constants)
    sent = sum(x.array.nbytes for x in constants if x.lease is None) + rows.nbytes
    lease = store.lease(sent + _BYTES_PER_VALUE * len(recipe.types))
    arrays = [rows, *(column.array for column in columns)]
    room = min(_MOST_ROOM, store.pool.limit // 8)
    run = Run(recipe, terms, label, arrays, [x.array for x in constants], store, room)
    run.held += [lease, Reservation(store.pool, spare), *(x.lease for x in (*columns, *constants))]
    run.probe()

    policy.authorize_training(label, terms.epsilon, terms.delta, debit=True)
    store.put_stream(id, run)
    return {"noise": run.noise}


def _advance(store: Store, request: Message) -> Message:
    """Take some of a run's steps. The new state and then the figures are kept under `keep`."""
    run, steps = store.get_stream(field(request, "id", int), Run), field(request, "steps", int)
    recipe, keep = run.recipe, items(request, "keep", int)
    if not 0 < steps <= run.steps_left:
        raise PolicyError(f"this private run has {run.steps_left} steps left; start another")
    state = _public(store, request, "state", recipe, range(recipe.states))
    require(len(keep) == len(run.results), f"the run has {len(run.results)} results")
    leases = [Lease(run.pool, type.nbytes + OVERHEAD) for type in run.results]
    run.probe()
    run.steps_left -= steps
    with void_grants_on_error(run.label):
        new, figures = run.advance(steps, [value.array for value in state])
    labels = [PUBLIC] * len(new) + [run.label] * len(figures)
    for id, array, label, lease in zip(keep, new + figures, labels, leases, strict=True):
        store.put(id, Value(array, label, lease))
    return {"free": list(map(policy.is_free, labels))}


def _terms(request: Message) -> DPParams:
    numbers = [field(request, name, float) for name in DPParams._fields[:-1]]
    terms = DPParams(*numbers, field(request, "steps", int))  # type: ignore[call-arg, arg-type]
    require(0 < terms.epsilon < math.inf, "epsilon must be a positive number")
    require(1e-15 <= terms.delta < 1, "delta must lie between 1e-15 and 1")
    require(1e-12 <= terms.clip_norm <= 1e12, "clip_norm must lie between 1e-12 and 1e12")
    require(1e-12 <= terms.rate <= 1, "the sampling rate must lie between 1e-12 and 1")
    require(0 < terms.steps <= _MOST_STEPS, f"a private run has 1 to {_MOST_STEPS:,} steps")
    return terms


def _columns(store: Store, request: Message) -> list[Value]:
    columns = list(map(store.get, items(request, "columns", int)))
    require(columns, "a private run needs a column of a sealed table")
    if not all(column.is_column for column in columns):
        raise PolicyError(
            "a private run reads a table's columns as they were sealed. A computed value, such as "
            "x - mean(x) or one row copied into others, may mix rows: put what is computed from "
            "one row into the program for that row"
        )
    if len({column.label for column in columns}) > 1:
        raise PolicyError(
            "a private run reads one table under one grant; seal the columns together"
        )
    return columns


def _rows(request: Message, stored: int) -> Array:
    """The stored numbers of the rows to train on. The host chooses them, so they are public."""
    if request.get("rows") is None:
        return np.arange(stored)
    rows: Array = field(request, "rows", np.ndarray)
    require(rows.dtype == INT64 and rows.ndim == 1 and len(rows), "malformed rows")
    require(rows.min() >= 0 and rows.max() < stored, "the table has no such row")
    if not np.diff(np.sort(rows)).all():
        raise PolicyError(
            "one row is copied into others, so it would count more than once. Take each row at "
            "most once. To favour rare rows, give the others a class_weight below 1"
        )
    return rows


def _public(
    store: Store, request: Message, name: str, recipe: PerExampleProgram, places: Sequence[int]
) -> list[Value]:
    values = [
        Value(item, PUBLIC) if isinstance(item, np.ndarray) else store.get(item)
        for item in items(request, name, int, np.ndarray)
    ]
    found = [(value.array.shape, value.array.dtype) for value in values]
    require(found == [recipe.types[place] for place in places], f"the {name} must fit the program")
    if any(value.label for value in values):
        raise PolicyError(
            "a private run starts from public values, but some of these weights, optimizer states, "
            "hyperparameters or statistics depend on a sealed table. Start from a model that has "
            "been trained on it only with privacy=, and give table.features public `ranges`"
        )
    return values


HANDLERS: dict[str, Callable[[Store, Message], Message]] = {
    "private": _begin,
    "private_steps": _advance,
}
