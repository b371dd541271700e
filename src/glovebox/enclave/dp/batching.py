"""Makes a program for one row into one for a batch, in which no row can see another."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.op import Op
from glovebox.core.program import Program
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT64, Shape, TensorType
from glovebox.errors import UnsupportedError
from glovebox.ops.elementwise import Elementwise
from glovebox.ops.index import Gather, ScatterAdd, Slice, SliceAdd, gather, scatter_add
from glovebox.ops.order import Argmax, Argsort
from glovebox.ops.patches import Patches, PatchesAdd
from glovebox.ops.product import Matmul, matmul
from glovebox.ops.random import Uniform
from glovebox.ops.reduce import Cumsum, Reduction
from glovebox.ops.select import Bitcast, Cast, Mask, Where, where
from glovebox.ops.shape import Broadcast, Concatenate, Reshape, Transpose, broadcast_to, concatenate


class Value(NamedTuple):
    """A value of the program. If it differs from row to row, it has a first axis for the rows."""

    secret: Secret
    by_row: bool


class Batch:
    """A program's `values` for `rows` rows. `given` has its inputs, and may have further values.

    `draw` stands in for each random op, which gives every row numbers of its own.
    """

    def __init__(
        self,
        program: Program,
        types: Sequence[TensorType],
        rows: int,
        given: Mapping[int, Value],
        draw: Callable[[Uniform, TensorType], Secret],
    ) -> None:
        self._program, self._given, self.types, self.rows = program, given, types, rows
        self.values = [given[value] for value in range(len(program.inputs))]
        drawn: dict[object, Secret] = {}
        for value, (op, args) in enumerate(program.instructions, len(program.inputs)):
            operands, type = [self.values[arg] for arg in args], types[value]
            if value in given:
                found = given[value]
            elif isinstance(op, Uniform):
                if (op, args) not in drawn:
                    drawn[op, args] = draw(op, TensorType((rows, *type.shape), type.dtype))
                found = Value(drawn[op, args], True)
            elif any(x.by_row for x in operands):
                found = Value(self._apply(op, operands, [types[a] for a in args], type.shape), True)
            else:
                found = Value(op(*[x.secret for x in operands]), False)
            assert found.secret.shape == (rows,) * found.by_row + type.shape
            self.values.append(found)

    def made_by(self, value: int) -> tuple[Op | None, tuple[int, ...]]:
        """The instruction behind a value, unless it was given."""
        if value in self._given:
            return None, ()
        return self._program.instructions[value - len(self._program.inputs)]

    def each(self, value: int) -> Secret:
        """A value with an axis for the rows, even if it is the same for all."""
        return self._spread(self.values[value])

    def _spread(self, x: Value) -> Secret:
        return x.secret if x.by_row else broadcast_to(x.secret, (self.rows, *x.secret.shape))

    def _aligned(self, x: Value, rank: int) -> Secret:
        """Ready to broadcast against operands that have `rank` axes in one row."""
        if not x.by_row or x.secret.ndim == 1 + rank:
            return x.secret
        own = x.secret.shape[1:]
        return x.secret.reshape(self.rows, *[1] * (rank - len(own)), *own)

    def _apply(self, op: Op, inputs: list[Value], types: list[TensorType], shape: Shape) -> Secret:
        first, whole = inputs[0], (self.rows, *shape)
        match op:
            case Elementwise() | Mask() | Where() | Cast() | Bitcast():
                return op(*[self._aligned(x, len(shape)) for x in inputs])
            case Matmul():
                return matmul(*[self._aligned(x, len(shape)) for x in inputs])
            case Broadcast():
                return broadcast_to(self._aligned(first, len(shape)), whole)
            case Reshape():
                return first.secret.reshape(whole)
            case Transpose():
                return Transpose((0, *_shifted(op.axes)))(first.secret)
            case Slice():
                return Slice((0, *op.starts), (1, *op.steps), whole)(first.secret)
            case SliceAdd():
                return SliceAdd((0, *op.starts), (1, *op.steps))(*map(self._spread, inputs))
            case Reduction():
                return type(op)(_shifted(op.axes))(first.secret)
            case Argmax() | Argsort() | Concatenate() | Cumsum():
                return type(op)(op.axis + 1)(*map(self._spread, inputs))
            case Patches() | PatchesAdd():
                return op(*[_merged(self._spread(x)) for x in inputs]).reshape(whole)
            case Gather() if not first.by_row:
                return gather(first.secret, inputs[1].secret)
            case Gather() | ScatterAdd():
                table, ids, *updates = map(self._spread, inputs)
                ids = own_rows(ids, table.shape[1])
                found = (scatter_add if updates else gather)(_merged(table), ids, *updates)
                return found.reshape(whole)
            case _ if hasattr(op, "matrix_op"):
                stack, outputs = op.matrix_op._output_types(types)
                found = op(*[self._aligned(x, len(stack) + 2) for x in inputs])
                return found if len(outputs) == 1 else self._regrouped(found, outputs)
        raise UnsupportedError(f"private training has no rule for the op {op.name}")

    def _regrouped(self, packed: Secret, outputs: Sequence[TensorType]) -> Secret:
        """Several outputs lie one after another, each with all its rows."""
        parts, start = [], 0
        for type in outputs:
            parts.append(
                packed[start : start + self.rows * type.size].reshape(self.rows, type.size)
            )
            start += self.rows * type.size
        return concatenate(parts, 1)


def own_rows(ids: Secret, size: int) -> Secret:
    """Each row's ids into its own table of `size`, as ids into all tables laid end to end.

    One that is out of range must stay so, or it would reach into another row's table.
    """
    starts = np.arange(len(ids)).reshape(-1, *[1] * (ids.ndim - 1)) * size
    ids = ids.astype(INT64)
    return where((ids >= 0) & (ids < size), ids + constant(starts), -1)


def _merged(x: Secret) -> Secret:
    return x.reshape(math.prod(x.shape[:2]), *x.shape[2:])


def _shifted(axes: Shape) -> Shape:
    return tuple(axis + 1 for axis in axes)
