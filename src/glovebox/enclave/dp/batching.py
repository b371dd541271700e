"""Makes a program for one row into one for a batch, in which no row can see another.

Each op's own `batch` rule does the work.
"""

from collections.abc import Callable, Mapping, Sequence

from glovebox.core.expr import Expr
from glovebox.core.op import Batched, Op
from glovebox.core.program import Program
from glovebox.core.types import TensorType
from glovebox.errors import UnsupportedError
from glovebox.primitives.random import Normal, Uniform


class Batch:
    """A program's `values` for `rows` rows. `given` has its inputs, and may have further values.

    `draw` stands in for each random op, which gives every row numbers of its own.
    """

    def __init__(
        self,
        program: Program,
        types: Sequence[TensorType],
        rows: int,
        given: Mapping[int, Batched],
        draw: Callable[[Uniform, TensorType], Expr],
    ) -> None:
        self._program, self._given, self.types, self.rows = program, given, types, rows
        self.values = [given[value] for value in range(len(program.inputs))]
        drawn: dict[object, Expr] = {}
        for value, (op, args) in enumerate(program.instructions, len(program.inputs)):
            operands, (shape, dtype) = [self.values[arg] for arg in args], types[value]
            if value in given:
                found = given[value]
            elif isinstance(op, Uniform):
                if type(op) not in (Uniform, Normal):  # The enclave's sampler draws no other.
                    raise UnsupportedError(f"private training has no rule for the op {op.name}")
                if (op, args) not in drawn:
                    drawn[op, args] = draw(op, TensorType((rows, *shape), dtype))
                found = Batched(drawn[op, args], True)
            elif any(x.by_row for x in operands):
                found = Batched(op.batch((rows, *shape), *operands), True)
            else:
                found = Batched(op(*[x.value for x in operands]), False)
            assert found.value.shape == (rows,) * found.by_row + shape
            self.values.append(found)

    def made_by(self, value: int) -> tuple[Op | None, tuple[int, ...]]:
        """The instruction behind a value, unless it was given."""
        if value in self._given:
            return None, ()
        return self._program.instructions[value - len(self._program.inputs)]

    def each(self, value: int) -> Expr:
        """A value with an axis for the rows, even if it is the same for all."""
        return self.values[value].spread(self.rows)
