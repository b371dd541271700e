"""Removes dead code and repeated subexpressions, and hoists loop invariants."""

from glovebox.core.op import Op
from glovebox.core.program import Instruction, Program
from glovebox.core.types import TensorType


class Empty(Op):
    """Stands for any value without elements, which needs nothing to be computed."""

    shape: tuple[int, ...]
    dtype: str


def simplify(
    program: Program, types: list[TensorType], varying: int
) -> tuple[Program, list[TensorType], int, dict[int, int]]:
    """An equal program, its types, how many of its instructions are constant, and the new numbers.

    The constant ones stand first, and depend on none of the first `varying` inputs. A program has
    no literals: its constants are inputs, and so they are folded once for each run.
    """
    first = len(program.inputs)
    live = set(program.outputs)
    for value in reversed(range(first, len(types))):
        if value in live and types[value].size:
            live.update(program.instructions[value - first].args)
    changing = set(range(varying))
    groups: tuple[list[int], list[int]] = ([], [])
    for value, (_, args) in enumerate(program.instructions, first):
        if value in live:
            if varying and not changing.isdisjoint(args):
                changing.add(value)
            groups[value in changing].append(value)

    numbers = {value: value for value in range(first)}
    known: dict[Instruction, int] = {}
    new_types, counts = types[:first], []
    for group in groups:
        for value in group:
            op, args = program.instructions[value - first]
            if not types[value].size:
                op, args = Empty(types[value].shape, types[value].dtype.name), ()
            instruction = Instruction(op, tuple([numbers[arg] for arg in args]))
            numbers[value] = known.setdefault(instruction, len(new_types))
            if numbers[value] == len(new_types):
                new_types.append(types[value])
        counts.append(len(known))
    outputs = tuple(numbers[output] for output in program.outputs)
    return Program(program.inputs, tuple(known), outputs), new_types, counts[0], numbers
