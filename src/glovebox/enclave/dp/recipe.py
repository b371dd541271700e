"""The host's program for one row, and the checks that it is no more than that."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from glovebox.core.op import View
from glovebox.core.program import Program
from glovebox.core.types import INT64, TensorType, require
from glovebox.errors import PolicyError
from glovebox.ops.random import Uniform


@dataclass(frozen=True)
class PerExampleProgram:
    """Inputs: the state; each gradient's noisy mean; the row's place and its columns; constants.

    Outputs: the next state; the row's gradients; and figures, which are added up over the rows.
    """

    program: Program
    types: list[TensorType]
    states: int
    gradients: int
    columns: int

    def __post_init__(self) -> None:
        require(min(self.states, self.gradients - 1, self.columns - 1) >= 0, "malformed counts")
        inputs, outputs = self.program.inputs, [self.types[y] for y in self.program.outputs]
        require(self.row.stop <= len(inputs), "the program has too few inputs")
        paired = slice(self.means.stop)
        require(
            outputs[paired] == list(inputs[paired]), "state and gradients must keep their types"
        )
        require(all(inputs[i].dtype.kind == "f" for i in self.means), "gradients must be floats")
        require(all(t.dtype.kind != "b" for t in outputs[paired.stop :]), "figures must be numbers")
        require(inputs[self.row.start] == ((1,), INT64), "a row's place must be int64[1]")
        if not self._reached(self.row).isdisjoint(self.new_state):
            raise PolicyError(
                "this model learns from a row other than through its clipped gradient, as "
                "BatchNormalization does with its statistics. Use LayerNormalization or "
                "GroupNormalization, or freeze the layer"
            )
        apart = self._reached(self.means).isdisjoint(self.program.outputs[self.states :])
        require(apart, "a row's gradient cannot depend on the batch's")

    @property
    def means(self) -> range:
        return range(self.states, self.states + self.gradients)

    @property
    def row(self) -> range:
        return range(self.means.stop, self.means.stop + 1 + self.columns)

    @property
    def constants(self) -> range:
        return range(self.row.stop, len(self.program.inputs))

    @property
    def new_state(self) -> tuple[int, ...]:
        return self.program.outputs[: self.states]

    @property
    def row_gradients(self) -> tuple[int, ...]:
        return self.program.outputs[self.states : self.means.stop]

    @property
    def figures(self) -> tuple[int, ...]:
        return self.program.outputs[self.means.stop :]

    @cached_property
    def features(self) -> list[int]:
        """What the rest of the program needs of a row, and is the same in every step."""
        first, instructions = len(self.program.inputs), self.program.instructions
        drawn = [v for v, (op, _) in enumerate(instructions, first) if isinstance(op, Uniform)]
        changing = self._reached([*range(self.means.stop), *drawn])
        fixed = self._reached(self.row) - changing
        needed = {
            arg for value in changing if value >= first for arg in instructions[value - first].args
        }
        found = set()
        for value in fixed.intersection([*needed, *self.program.outputs]):
            while value >= first and isinstance(instructions[value - first].op, View):
                (value,) = instructions[value - first].args
            found.add(value)
        return sorted(found)

    def _reached(self, sources: Iterable[int]) -> set[int]:
        """Those values, and all that depend on them."""
        found = set(sources)
        for value, (_, args) in enumerate(self.program.instructions, len(self.program.inputs)):
            if not found.isdisjoint(args):
                found.add(value)
        return found
