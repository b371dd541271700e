"""The host's program for one row, which the mechanism turns into programs for batches."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from glovebox.core.op import View
from glovebox.core.program import Program
from glovebox.core.types import INT64, TensorType, require
from glovebox.primitives.random import Uniform


@dataclass(frozen=True)
class PerExampleProgram:
    """Its inputs are public parameters, which may change between steps; the `row`; and constants.

    The row is its index and then its columns. The values in `vector` are clipped together, summed
    over the rows and noised. Those in `exact` are only summed, and so keep their label.
    """

    program: Program
    types: list[TensorType]
    row: range
    vector: tuple[int, ...]
    exact: tuple[int, ...]

    def __post_init__(self) -> None:
        require(
            all(self.types[y].dtype.kind == "f" for y in self.vector), "gradients must be floats"
        )
        require(all(self.types[y].dtype.kind != "b" for y in self.exact), "figures must be numbers")
        require(self.types[self.row.start] == ((1,), INT64), "a row's place must be int64[1]")

    @cached_property
    def features(self) -> tuple[list[int], int]:
        """The values that depend on the row, are the same in every step, and feed the rest.

        With them comes their cost, which caching them would save.
        """
        first, instructions = len(self.program.inputs), self.program.instructions
        drawn = [v for v, (op, _) in enumerate(instructions, first) if isinstance(op, Uniform)]
        changing = self.dependents([*range(self.row.start), *drawn])
        fixed = self.dependents(self.row) - changing
        needed = {
            arg for value in changing if value >= first for arg in instructions[value - first].args
        }
        found = set()
        for value in fixed.intersection([*needed, *self.vector, *self.exact]):
            while value >= first and isinstance(instructions[value - first].op, View):
                (value,) = instructions[value - first].args
            found.add(value)
        return sorted(found), sum(
            op.cost(self.types[value], *[self.types[arg] for arg in args])
            for value, (op, args) in enumerate(instructions, first)
            if value in fixed
        )

    def dependents(self, sources: Iterable[int]) -> set[int]:
        """Those values, and all that depend on them."""
        found = set(sources)
        for value, (_, args) in enumerate(self.program.instructions, len(self.program.inputs)):
            if not found.isdisjoint(args):
                found.add(value)
        return found
