"""The programs for batches that the enclave derives from the host's per-example program."""

from collections.abc import Callable, Sequence

import numpy as np

from glovebox.core.expr import Expr, node_of, placeholder
from glovebox.core.node import ancestors
from glovebox.core.op import Batched
from glovebox.core.program import check, program_of
from glovebox.core.types import INT64, Array, TensorType
from glovebox.enclave.dp.batching import Batch
from glovebox.enclave.dp.clipping import Clipped
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.executor import Frame
from glovebox.enclave.planner import plan
from glovebox.enclave.stopping import Stop
from glovebox.primitives.index import gather
from glovebox.primitives.random import Uniform
from glovebox.primitives.select import mask


class PlannedStep:
    """The body of a loop. Its caller fills the `slots` for each step; `fixed` inputs stay."""

    def __init__(self, outputs: list[Expr], slots: list[Expr], fixed: list[Expr]) -> None:
        program, self._own_constants = program_of(outputs, [*slots, *fixed])
        self.plan = plan(program, check(program), len(slots))
        self.bytes = sum(self.plan.sizes) + self.plan.scratch

    def begin(self, stop: Stop, fixed: Sequence[Array], state: Sequence[Array] = ()) -> Frame:
        unset = [np.empty(0)] * (self.plan.owned - len(state))
        frame = Frame(self.plan, [*state, *unset, *fixed, *self._own_constants], stop=stop)
        frame.begin(len(state))
        return frame


class RowLookup:
    """Gathers some `values` of the per-example program, for given rows, from arrays of `types`.

    If `stored`, the arrays are the rows' indices in the table and its columns; otherwise features.
    """

    def __init__(self, values: Sequence[int], types: Sequence[TensorType], stored: bool) -> None:
        self._values, self._stored = values, stored
        self.arrays = list(map(placeholder, types))

    def at(self, indices: Expr) -> dict[int, Expr]:
        if not self._stored:
            return {v: gather(x, indices) for v, x in zip(self._values, self.arrays, strict=True)}
        in_table, *columns = self.arrays
        found = [indices, *(gather(column, gather(in_table, indices)) for column in columns)]
        return dict(zip(self._values, found, strict=True))


def _batch(
    example: PerExampleProgram,
    lookup: RowLookup,
    rows: int,
    draw: Callable[[Uniform, TensorType], Expr] = lambda op, type: placeholder(type),
) -> tuple[Batch, Expr, list[Expr]]:
    """The program for `rows` rows, and placeholders for their indices and for its own inputs."""
    inputs = list(map(placeholder, example.program.inputs))
    indices = placeholder(TensorType((rows,), INT64))
    given = {value: Batched(x, False) for value, x in enumerate(inputs)}
    for value, x in lookup.at(indices).items():
        given[value] = Batched(x.reshape(rows, *example.types[value].shape), True)
    return Batch(example.program, example.types, rows, given, draw), indices, inputs


def plan_features(example: PerExampleProgram, lookup: RowLookup, rows: int) -> PlannedStep:
    """From the indices of `rows` rows to their features. Fixed: the lookup's arrays, constants."""
    batch, indices, inputs = _batch(example, lookup, rows)
    fixed = [*lookup.arrays, *inputs[example.row.stop :]]
    return PlannedStep(list(map(batch.each, example.features)), [indices], fixed)


class ClippedSum(PlannedStep):
    """From `rows` indices, of which -1 is padding, to their clipped sum and their exact sums.

    Slots: the indices, the parameters in `reads`, then random numbers for the ops in `draws`.
    """

    def __init__(self, example: PerExampleProgram, lookup: RowLookup, rows: int, norm: float):
        drawn: list[tuple[Uniform, Expr]] = []

        def draw(op: Uniform, type: TensorType) -> Expr:
            drawn.append((op, placeholder(type)))
            return drawn[-1][1]

        batch, indices, inputs = _batch(example, lookup, rows, draw)
        present = indices >= 0
        self.rows, self.clipped = rows, Clipped(batch, example.vector, present, norm)
        outputs = [self.clipped.total]
        for x in map(batch.each, example.exact):
            outputs.append(mask(x, present.reshape(rows, *[1] * (x.ndim - 1))).sum(0))
        used = set(ancestors([node_of(y) for y in outputs], lambda node: node.inputs))
        self.reads = [value for value in range(example.row.start) if node_of(inputs[value]) in used]
        drawn = [(op, numbers) for op, numbers in drawn if node_of(numbers) in used]
        self.draws = [op for op, _ in drawn]
        self.largest_draw = max((numbers.size for _, numbers in drawn), default=0)
        slots = [indices, *(inputs[value] for value in self.reads), *(x for _, x in drawn)]
        super().__init__(outputs, slots, [*lookup.arrays, *inputs[example.row.stop :]])
