"""From Secrets to the program that computes them, given what is in the enclave already."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.expr import Expr, node_of
from glovebox.core.graph import Alias, Constant, Node, Streamed, ancestors
from glovebox.core.node import ExprNode
from glovebox.core.op import Op
from glovebox.core.program import Instruction, Program, check
from glovebox.core.types import Array

# Equal constants up to this size share one input, so equal expressions of them merge too.
_SHARED_BYTES = 64


class Lowered(NamedTuple):
    program: Program
    # For each input: an array, a handle, a Streamed, or a placeholder's or foreign tensor's Node.
    sources: list[Any]


def lower(outputs: Sequence[Expr], first: Sequence[Expr] = ()) -> Lowered:
    """The program for `outputs`. Its inputs start with the placeholders `first`, used or not."""
    handles: dict[ExprNode, Any] = {}

    def needs(node: ExprNode) -> tuple[ExprNode, ...]:
        if isinstance(node, Node) and (handle := node.handle()) is not None:
            handles[node] = handle
            return ()
        return node.inputs[:1] if isinstance(node.op, Alias) else node.inputs

    nodes = ancestors([node_of(value) for value in outputs], needs)
    sources: list[Any] = [node_of(value) for value in first]
    numbers = {node: index for index, node in enumerate(sources)}
    types = [node.type for node in sources]
    known: dict[object, int] = {}
    for node in nodes:
        if node in numbers or (node.inputs and node not in handles):
            continue
        source, key = handles.get(node, node), object()
        if node in handles:
            key = source
        elif isinstance(node.op, Streamed):
            source = node.op
        elif isinstance(node.op, Constant):
            source = node.op.value
            if source.nbytes <= _SHARED_BYTES:
                key = (node.type, source.tobytes())
        numbers[node] = known.setdefault(key, len(sources))
        if numbers[node] == len(sources):
            sources.append(source)
            types.append(node.type)

    instructions: dict[Instruction, int] = {}
    for node in nodes:
        if node in numbers:
            continue
        if isinstance(node.op, Op):
            instruction = Instruction(node.op, tuple([numbers[arg] for arg in node.inputs]))
            numbers[node] = instructions.setdefault(instruction, len(types) + len(instructions))
        else:
            numbers[node] = numbers[node.inputs[0]]
    results = tuple(numbers[node_of(value)] for value in outputs)
    return Lowered(Program(tuple(types), tuple(instructions), results), sources)


def encode(program: Program) -> list[Any]:
    """The form in which a program is sent, and which `glovebox.core.program.decode` parses."""
    return [
        [[type.dtype.name, type.shape] for type in program.inputs],
        [[op.name, tuple(vars(op).values()), args] for op, args in program.instructions],
        program.outputs,
    ]


def interpret(program: Program, inputs: Sequence[Array]) -> list[Array]:
    """Run a program on plain values in this process, one op at a time, with no planning."""
    types = check(program)
    values = list(inputs)
    with np.errstate(all="ignore"):
        for op, args in program.instructions:
            out = np.empty(*types[len(values)])
            op.kernel(*[values[arg] for arg in args], out=out)
            values.append(out)
    return [values[output] for output in program.outputs]
