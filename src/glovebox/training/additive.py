"""Tells from a loop's program whether its steps can be taken apart, and their effects combined."""

from glovebox.core.op import Op
from glovebox.core.program import Program, check
from glovebox.core.types import TensorType

# What a value is, if it is not one piece of the state plus terms that depend on none of it.
_APART, _MIXED = -1, -2


def additive_state(program: Program, carried: int) -> list[bool] | None:
    """For each piece of state: True if a step only adds to it, and False if it only overwrites it.

    None if what a step adds, writes or gives out depends on the state, as with a running maximum,
    a random seed or a stateful recurrent layer.
    """
    types = check(program)
    found = [*range(carried), *[_APART] * (len(program.inputs) - carried)]
    for op, args in program.instructions:
        own = [found[arg] for arg in args]
        found.append(_after(op, own, [types[arg] for arg in args], types[len(found)]))
    outputs = [found[output] for output in program.outputs]
    if any(own != _APART for own in outputs[carried:]):
        return None
    if any(own not in (place, _APART) for place, own in enumerate(outputs[:carried])):
        return None
    return [own != _APART for own in outputs[:carried]]


def _after(op: Op, operands: list[int], types: list[TensorType], result: TensorType) -> int:
    """Which piece of state a result has exactly once, element for element."""
    used = [place for place, own in enumerate(operands) if own != _APART]
    if not used:
        return _APART
    if len({operands[place] for place in used}) > 1:
        return _MIXED
    match op.name, used:
        case ("add", [0] | [1]) | ("subtract" | "scatter_add" | "slice_add", [0]):
            keeps = types[used[0]] == result and result.dtype.kind != "b"
        case "where", [1, 2]:
            keeps = types[1] == types[2] == result
        case _:
            keeps = op.name == "reshape"
    return operands[used[0]] if keeps else _MIXED
