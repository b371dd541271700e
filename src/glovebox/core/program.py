"""Programs: typed, straight-line lists of registered ops, as plain data."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from glovebox.core.expr import Expr, node_of
from glovebox.core.node import Constant, ancestors
from glovebox.core.op import OPS, Op
from glovebox.core.types import Array, TensorType, check_shape, named_dtype, require
from glovebox.errors import ShapeError, UnsupportedError

MAX_VALUES = 2_000_000


class Instruction(NamedTuple):
    op: Op
    args: tuple[int, ...]


class Program(NamedTuple):
    """Values are numbered in order: first the inputs, then one for each instruction."""

    inputs: tuple[TensorType, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]


def program_of(outputs: Sequence[Expr], inputs: Sequence[Expr]) -> tuple[Program, list[Array]]:
    """A program whose inputs are these placeholders and then its constants, and those constants.

    Equal constants become one, so that the planner merges equal expressions of them. For Secrets,
    see `lower`.
    """
    nodes = ancestors(map(node_of, outputs), lambda node: node.inputs)
    sources = list(map(node_of, inputs))
    numbers = {node: number for number, node in enumerate(sources)}
    known: dict[object, int] = {}
    for node in (node for node in nodes if isinstance(node.op, Constant)):
        numbers[node] = known.setdefault((node.type, node.op.value.tobytes()), len(sources))
        if numbers[node] == len(sources):
            sources.append(node)
    steps = [node for node in nodes if node.inputs]
    numbers |= {node: number for number, node in enumerate(steps, len(sources))}
    instructions = tuple(Instruction(y.op, tuple([numbers[x] for x in y.inputs])) for y in steps)
    results = tuple(numbers[node_of(y)] for y in outputs)
    program = Program(tuple(node.type for node in sources), instructions, results)
    return program, [node.op.value for node in sources[len(inputs) :]]


def check(program: Program) -> list[TensorType]:
    """The type of every value. Raises ShapeError unless the program is well formed."""
    types = list(program.inputs)
    for type in types:
        check_shape(type.shape)
    signatures: set[tuple[str, int]] = set()
    known: dict[object, TensorType] = {}  # An unrolled loop repeats a few ops on the same types.
    for op, args in program.instructions:
        try:
            require(all(0 <= arg < len(types) for arg in args), "an input is not yet defined")
            if (op.name, len(args)) not in signatures:
                _check_arity(op, args)
                signatures.add((op.name, len(args)))
            operands = [types[arg] for arg in args]
            if (result := known.get(key := (op.name, op, *operands))) is None:
                known[key] = result = op.infer(*operands)
                check_shape(result.shape)
        except ShapeError as error:
            raise ShapeError(f"value {len(types)} of the program, {op.name}: {error}") from None
        types.append(result)
    require(all(0 <= out < len(types) for out in program.outputs), "an output is not defined")
    return types


def _check_arity(op: Op, args: tuple[int, ...]) -> None:
    try:
        inspect.signature(op.infer).bind(*args)
    except TypeError:
        raise ShapeError(f"it does not take {len(args)} inputs") from None


def decode(data: Any) -> Program:
    """Parse untrusted data, whose sequences are tuples. The result still needs `check`."""
    inputs, instructions, outputs = _sequence(data, 3)
    count = len(_sequence(inputs)) + len(_sequence(instructions)) + len(_sequence(outputs))
    require(count <= MAX_VALUES, f"a program has at most {MAX_VALUES} values; use box.compute")
    return Program(
        tuple(decode_type(item) for item in inputs),
        tuple(_decode_instruction(item) for item in instructions),
        _ints(outputs),
    )


def decode_type(data: Any) -> TensorType:
    name, shape = _sequence(data, 2)
    require(isinstance(name, str), "malformed program: a dtype is not a name")
    return TensorType(_ints(shape), named_dtype(name))


def _decode_instruction(data: Any) -> Instruction:
    name, attributes, args = _sequence(data, 3)
    if not isinstance(name, str) or name not in OPS:
        raise UnsupportedError(
            f"this enclave has no op {name!r:.60}; use the same Glovebox version on both sides"
        )
    fields = dataclasses.fields(OPS[name])  # type: ignore[arg-type]
    for field, value in zip(fields, _sequence(attributes, len(fields)), strict=True):
        if field.type in (int, str):
            require(type(value) is field.type, f"malformed program: {name}'s {field.name}")
        else:
            _ints(value)
    return Instruction(OPS[name](*attributes), _ints(args))


def _sequence(data: Any, length: int | None = None) -> tuple[Any, ...]:
    if not isinstance(data, tuple) or length not in (None, len(data)):
        raise ShapeError("malformed program: a list is missing or has the wrong length")
    return data


def _ints(data: Any) -> tuple[int, ...]:
    require(all(type(item) is int for item in _sequence(data)), "malformed program: not integers")
    return tuple(data)


def total_cost(program: Program, types: list[TensorType]) -> int:
    pairs = zip(program.instructions, types[len(program.inputs) :], strict=True)
    return sum(op.cost(out, *[types[arg] for arg in args]) for (op, args), out in pairs)
