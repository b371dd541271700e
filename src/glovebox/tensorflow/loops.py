"""Unrolls a TensorFlow `While`, whose number of turns must follow from shapes and constants.

A loop that only counts, reads an item of some lists and writes an item of others is a scan, as
Keras's recurrent layers are. Its body is replayed once and then copied. Any other loop is replayed
turn by turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.secret import Secret, as_secret, node_of, placeholder, type_of
from glovebox.errors import UnsupportedError
from glovebox.ops.shape import stack
from glovebox.tensorflow.internals import function_graph
from glovebox.tensorflow.row_counts import reads_mask
from glovebox.tensorflow.rules.tensor_lists import Unstacked
from glovebox.training.scan import Turn, scan

_MAX_UNROLLED = 10_000

# Replays the loop's "cond" or its "body" on some values.
Run = Callable[[str, Sequence[Any]], list[Any]]


def unroll(op: Any, inputs: list[Any], run: Run, has_effect: Callable[[Any], bool]) -> list[Any]:
    """The loop's results. `has_effect` tells whether an op does more than give its outputs."""
    graphs = [function_graph(op, name) for name in ("cond", "body")]
    is_pure = not any(has_effect(inner) for graph in graphs for inner in graph.get_operations())
    if is_pure and (roles := _roles(graphs[1], inputs)):
        count = _count(graphs[0].outputs[0], graphs[0].inputs, inputs, roles)
        if count and count < _MAX_UNROLLED and (results := _as_scan(roles, count, inputs, run)):
            return results
    for _ in range(_MAX_UNROLLED):
        (keep_going,) = run("cond", inputs)
        if not isinstance(keep_going, np.ndarray):
            raise UnsupportedError("a loop whose length depends on data")
        if not keep_going:
            return inputs
        inputs = run("body", inputs)
    raise UnsupportedError(f"a loop of more than {_MAX_UNROLLED} turns")


@dataclass
class _Roles:
    """The positions of a scan's variables. Those that no list here has are never changed."""

    # Integers that go up by one from zero, and serve only as the index of a list.
    counters: list[int] = field(default_factory=list)
    state: list[int] = field(default_factory=list)
    read: list[int] = field(default_factory=list)
    # For each list that is written: whether at the counter, or else always at zero.
    written: dict[int, bool] = field(default_factory=dict)


def _source(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _users(tensor: Any) -> list[Any]:
    """The ops that take this tensor, directly or through Identity ops."""
    return [
        user
        for op in tensor.consumers()
        for user in (_users(op.outputs[0]) if op.type == "Identity" else [op])
    ]


def _is_constant(tensor: Any, value: int) -> bool:
    op = _source(tensor).op
    return op.type == "Const" and np.array_equal(tf.make_ndarray(op.get_attr("value")), value)


def _takes_as_index(op: Any, tensor: Any) -> bool:
    positions = [p for p, x in enumerate(op.inputs) if _source(x) is tensor]
    return op.type in ("TensorListGetItem", "TensorListSetItem") and positions == [1]


def _roles(body: Any, values: list[Any]) -> _Roles | None:
    """None unless the body is that of a scan."""
    roles, results = _Roles(), list(map(_source, body.outputs))
    variables = list(enumerate(zip(body.inputs, results, values, strict=True)))

    def only_goes_on(old: Any, new: Any) -> bool:
        """Whether the new value serves the next turn alone, and the old one is not kept."""
        return not _users(new) and [y is new or y is old for y in results].count(True) == 1

    for position, (old, new, value) in variables:
        is_zero = isinstance(value, np.ndarray) and old.dtype.is_integer and not value.shape
        if is_zero and value == 0 and new.op.type == "AddV2" and _source(new.op.inputs[0]) is old:
            indexes = all(_takes_as_index(op, old) for op in _users(old) if op is not new.op)
            if indexes and _is_constant(new.op.inputs[1], 1) and only_goes_on(old, new):
                roles.counters.append(position)

    def is_counter(tensor: Any) -> bool:
        return any(_source(tensor) is body.inputs[position] for position in roles.counters)

    for position, (old, new, value) in variables:
        users = _users(old)
        if not isinstance(value, tuple):
            roles.state += [position] * (new is not old and position not in roles.counters)
        elif new is old and [y is old for y in results].count(True) == 1:
            if not all(op.type == "TensorListGetItem" and is_counter(op.inputs[1]) for op in users):
                return None
            roles.read += [position] * bool(users)
        elif new.op.type == "TensorListSetItem" and users == [new.op] and only_goes_on(old, new):
            roles.written[position] = is_counter(new.op.inputs[1])
            if not roles.written[position] and not _is_constant(new.op.inputs[1], 0):
                return None
        else:
            return None
    # A list that the body itself makes must not be indexed by a counter.
    lists = [body.inputs[position] for position in (*roles.read, *roles.written)]
    known = {*(results[p].op for p in roles.counters), *(op for x in lists for op in _users(x))}
    counted = (op for position in roles.counters for op in _users(body.inputs[position]))
    return roles if known.issuperset(counted) else None


def _count(condition: Any, variables: list[Any], values: list[Any], roles: _Roles) -> int | None:
    """The number of turns, if the condition only keeps counters below known limits."""

    def position(tensor: Any) -> int | None:
        return next((p for p, x in enumerate(variables) if x is _source(tensor)), None)

    op = _source(condition).op
    if op.type == "LogicalAnd":
        first, second = (_count(part, variables, values, roles) for part in op.inputs)
        return None if first is None or second is None else min(first, second)
    if op.type != "Less" or position(op.inputs[0]) not in roles.counters:
        return None
    limit, at = _source(op.inputs[1]).op, position(op.inputs[1])
    if limit.type == "Const":
        value = tf.make_ndarray(limit.get_attr("value"))
    else:
        value = None if at is None or at in roles.counters + roles.state else values[at]
    if not isinstance(value, np.ndarray) or value.shape:
        return None
    return max(0, int(value))


def _as_scan(roles: _Roles, count: int, inputs: list[Any], run: Run) -> list[Any] | None:
    """None if the values do not suit a scan, as when a state is known or changes its shape."""
    sequences = [_sequence(inputs[position], count) for position in roles.read]
    if any(x is None for x in sequences) or not roles.state + roles.read:
        return None
    # A turn on the real values makes the checks that depend on where they come from.
    after = run("body", inputs)
    if reads_mask(inputs, after):  # A turn on placeholders would count dropped rows.
        return None
    for position in roles.state:
        old, new = inputs[position], after[position]
        if not isinstance(old, Secret | np.ndarray) or not isinstance(new, Secret):
            return None
        if type_of(as_secret(old)) != type_of(new):
            return None

    state = [placeholder(type_of(after[position])) for position in roles.state]
    items = [placeholder(type_of(as_secret(inputs[position][0]))) for position in roles.read]
    given = dict(zip(roles.state + roles.read, [*state, *[(x,) for x in items]], strict=True))
    after = run("body", [given.get(position, value) for position, value in enumerate(inputs)])
    new_state = [after[position] for position in roles.state]
    outputs = [after[position][0] for position in roles.written]
    if not all(isinstance(y, Secret) for y in new_state + outputs):
        return None
    turn = Turn(state, items, new_state, outputs)
    if turn.has_custom_gradient():
        return None

    initial = [as_secret(inputs[position]) for position in roles.state]
    last, stacks = scan(turn, initial, [x for x in sequences if x is not None], count)
    results = dict[int, Any](zip(roles.state, last, strict=True))
    for (position, at_counter), found in zip(roles.written.items(), stacks, strict=True):
        own = found if at_counter else found[-1:]
        results[position] = (*own, *inputs[position][len(own) :])
    results |= {p: np.array(count, inputs[p].dtype) for p in roles.counters}
    return [results.get(position, value) for position, value in enumerate(inputs)]


def _sequence(items: tuple[Any, ...], count: int) -> Secret | None:
    """A list as one tensor, if it has an item of one shape for every turn."""
    # A placeholder would not say what a column's codes or dates stand for.
    if len(items) < count or not isinstance(items[0], Secret) or node_of(items[0]).meaning:
        return None
    if isinstance(items, Unstacked):
        return items.whole
    alike = all(isinstance(x, Secret) and x.shape == items[0].shape for x in items[:count])
    return stack(items[:count]) if alike else None
