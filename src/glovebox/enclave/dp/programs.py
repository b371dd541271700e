"""The programs that the enclave writes for a private run, from the host's one for a row."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from glovebox.core.graph import ancestors
from glovebox.core.lower import lower
from glovebox.core.program import check
from glovebox.core.secret import Secret, node_of, placeholder
from glovebox.core.types import FLOAT64, INT64, Array, TensorType
from glovebox.enclave.dp.batching import Batch, Value
from glovebox.enclave.dp.clipping import Clipped
from glovebox.enclave.dp.recipe import PerExampleProgram
from glovebox.enclave.executor import Frame
from glovebox.enclave.planner import plan
from glovebox.enclave.stopping import Stop
from glovebox.ops.index import gather
from glovebox.ops.random import Uniform
from glovebox.ops.select import mask


class Compiled:
    """A planned loop. Its caller fills the `slots` for each step; `fixed` inputs stay."""

    def __init__(
        self, outputs: Sequence[Secret], slots: Sequence[Secret], fixed: Sequence[Secret]
    ) -> None:
        program, sources = lower(outputs, [*slots, *fixed])
        self.plan = plan(program, check(program), len(slots))
        self.bytes = sum(self.plan.sizes) + self.plan.scratch
        self._own_constants = sources[len(slots) + len(fixed) :]

    def begin(self, stop: Stop, fixed: Sequence[Array], state: Sequence[Array] = ()) -> Frame:
        unset = [np.empty(0)] * (self.plan.owned - len(state))
        frame = Frame(self.plan, [*state, *unset, *fixed, *self._own_constants], stop=stop)
        frame.begin(len(state))
        return frame


def _inputs(recipe: PerExampleProgram) -> list[Secret]:
    return list(map(placeholder, recipe.program.inputs))


def _batch(
    recipe: PerExampleProgram,
    inputs: list[Secret],
    rows: int,
    by_row: dict[int, Secret],
    draw: Callable[[Uniform, TensorType], Secret] = lambda op, type: placeholder(type),
) -> Batch:
    given = {value: Value(secret, False) for value, secret in enumerate(inputs)}
    for value, secret in by_row.items():
        given[value] = Value(secret.reshape(rows, *recipe.types[value].shape), True)
    return Batch(recipe.program, recipe.types, rows, given, draw)


class Rows:
    """Where a run finds its rows: the arrays of `types`, which give the recipe's `values`.

    These are either the rows' stored numbers and the table's columns, or features made of them.
    """

    def __init__(self, values: Sequence[int], types: Sequence[TensorType], stored: bool) -> None:
        self._values, self._stored = values, stored
        self.arrays = list(map(placeholder, types))

    def at(self, places: Secret) -> dict[int, Secret]:
        if not self._stored:
            return {v: gather(x, places) for v, x in zip(self._values, self.arrays, strict=True)}
        numbers, *columns = self.arrays
        found = [places, *(gather(column, gather(numbers, places)) for column in columns)]
        return dict(zip(self._values, found, strict=True))


def featuring(recipe: PerExampleProgram, source: Rows, rows: int) -> Compiled:
    """From the places of `rows` rows to their features. Fixed: the source, then the constants."""
    inputs, places = _inputs(recipe), placeholder(TensorType((rows,), INT64))
    batch = _batch(recipe, inputs, rows, source.at(places))
    fixed = [*source.arrays, *inputs[recipe.row.stop :]]
    return Compiled(list(map(batch.each, recipe.features)), [places], fixed)


class Summing(Compiled):
    """From `rows` places, of which -1 is empty, to their clipped sum and their figures.

    Slots: the places, the states in `reads`, then random numbers for the ops in `draws`.
    """

    def __init__(self, recipe: PerExampleProgram, source: Rows, rows: int, norm: float) -> None:
        inputs, places = _inputs(recipe), placeholder(TensorType((rows,), INT64))
        drawn: list[tuple[Uniform, Secret]] = []

        def draw(op: Uniform, type: TensorType) -> Secret:
            drawn.append((op, placeholder(type)))
            return drawn[-1][1]

        batch, present = _batch(recipe, inputs, rows, source.at(places), draw), places >= 0
        self.rows, self.clipped = rows, Clipped(batch, recipe.row_gradients, present, norm)
        outputs = [self.clipped.total]
        for figure in map(batch.each, recipe.figures):
            outputs.append(mask(figure, present.reshape(rows, *[1] * (figure.ndim - 1))).sum(0))
        used = set(ancestors([node_of(y) for y in outputs], lambda node: node.inputs))
        self.reads = [state for state in range(recipe.states) if node_of(inputs[state]) in used]
        drawn = [(op, numbers) for op, numbers in drawn if node_of(numbers) in used]
        self.draws = [op for op, _ in drawn]
        self.largest_draw = max((numbers.size for _, numbers in drawn), default=0)
        slots = [places, *(inputs[state] for state in self.reads), *(x for _, x in drawn)]
        super().__init__(outputs, slots, [*source.arrays, *inputs[recipe.row.stop :]])


def updating(recipe: PerExampleProgram) -> Compiled:
    """From the state and the flat noisy mean to the next state. It sees nothing with a label."""
    values, types = _inputs(recipe), [recipe.types[value] for value in recipe.means]
    ends = list(itertools.accumulate(type.size for type in types))
    flat = placeholder(TensorType((ends[-1],), FLOAT64))
    for value, type, end in zip(recipe.means, types, ends, strict=True):
        values[value] = flat[end - type.size : end].astype(type.dtype).reshape(type.shape)
    for op, args in recipe.program.instructions:
        values.append(op(*[values[arg] for arg in args]))
    outputs, fixed = [values[y] for y in recipe.new_state], [values[c] for c in recipe.constants]
    return Compiled(outputs, [*values[: recipe.states], flat], fixed)
