"""Keeps images channels last between the layers of a model that holds them channels first.

Convolutions, pooling and normalisation work with channels last, between two transposes. Those are
views, and two in a row cancel. But an elementwise op writes its result in order, so an activation
between two layers would copy the images across and back. This pass transposes such ops instead.
"""

from collections import Counter

from glovebox.core.op import Op
from glovebox.core.program import Instruction, Program, check
from glovebox.core.types import TensorType
from glovebox.primitives.families import Broadcasting
from glovebox.primitives.shape import Broadcast, Reshape, Transpose


def to_last(rank: int) -> Transpose:
    """From [batch, channels, *space] to [batch, *space, channels]."""
    return Transpose((0, *range(2, rank), 1))


def to_first(rank: int) -> Transpose:
    """From [batch, *space, channels] to [batch, channels, *space]."""
    return Transpose((0, rank - 1, *range(1, rank - 1)))


def with_channels_last(program: Program) -> Program:
    """A program with the same inputs and outputs, which copies fewer transposed images."""
    transposes = {op for op, _ in program.instructions if isinstance(op, Transpose)}
    ranks = {len(op.axes) for op in transposes if len(op.axes) > 2}
    if not any({to_last(rank), to_first(rank)} <= transposes for rank in ranks):
        return program
    types = check(program)
    moved = _better_transposed(program, types)
    return _transposed(program, types, moved) if moved else program


def _regions(program: Program, types: list[TensorType]) -> dict[int, int]:
    """Connected elementwise ops of one shape form a region. Gives each such value its region."""
    parents: dict[int, int] = {}

    def root(value: int) -> int:
        while parents[value] != value:
            parents[value] = parents[parents[value]]
            value = parents[value]
        return value

    for value, (op, args) in enumerate(program.instructions, len(program.inputs)):
        if isinstance(op, Broadcasting) and len(types[value].shape) > 2:
            parents[value] = value
            for arg in args:
                if arg in parents and types[arg].shape == types[value].shape:
                    parents[root(value)] = root(arg)
    return {value: root(value) for value in parents}


def _better_transposed(program: Program, types: list[TensorType]) -> set[int]:
    """The values of each region that has more neighbours with channels last than without."""
    regions = _regions(program, types)
    ops = dict(enumerate((op for op, _ in program.instructions), len(program.inputs)))
    # A region, a value that enters or leaves it, and whether the other side has channels last.
    borders = {(regions[value], value, False) for value in program.outputs if value in regions}
    for value, (op, args) in enumerate(program.instructions, len(program.inputs)):
        for arg in args:
            shape, source = types[arg].shape, ops.get(arg)
            if arg in regions:
                if regions[arg] != regions.get(value):
                    borders.add((regions[arg], arg, op == to_last(len(shape))))
            elif isinstance(source, Broadcast):  # It suits any order.
                continue
            elif value in regions and shape == types[value].shape:
                borders.add((regions[value], arg, source == to_first(len(shape))))
    gains = Counter[int]()
    for region, _, is_last in borders:
        gains[region] += 1 if is_last else -1
    return {value for value, region in regions.items() if gains[region] > 0}


def _transposed(program: Program, types: list[TensorType], moved: set[int]) -> Program:
    """Each op that is `moved` stands between two transposes. The planner cancels most of them."""
    first = len(program.inputs)
    numbers = list(range(first))
    instructions: list[Instruction] = []
    channels_last: dict[tuple[int, int], int] = {}

    def emit(op: Op, *args: int) -> int:
        instructions.append(Instruction(op, args))
        return first + len(instructions) - 1

    def operand(arg: int, rank: int) -> int:
        shape, number = types[arg].shape, numbers[arg]
        if types[arg].size == 1:
            return number
        if (arg, rank) not in channels_last:
            if len(shape) < rank:
                number = emit(Reshape((1,) * (rank - len(shape)) + shape), number)
            channels_last[arg, rank] = emit(to_last(rank), number)
        return channels_last[arg, rank]

    for value, (op, args) in enumerate(program.instructions, first):
        if value in moved:
            rank = len(types[value].shape)
            channels_last[value, rank] = emit(op, *[operand(arg, rank) for arg in args])
            numbers.append(emit(to_first(rank), channels_last[value, rank]))
        else:
            numbers.append(emit(op, *[numbers[arg] for arg in args]))
    outputs = tuple(numbers[value] for value in program.outputs)
    return Program(program.inputs, tuple(instructions), outputs)
