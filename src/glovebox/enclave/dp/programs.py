"""The programs for batches that the enclave derives from the host's per-example program."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from glovebox.core.expr import Expr, node_of, placeholder, type_of
from glovebox.core.node import ancestors
from glovebox.core.op import Batched
from glovebox.core.program import check, program_of
from glovebox.core.types import FLOAT64, Array, DType, TensorType
from glovebox.enclave.dp.batching import Batch
from glovebox.enclave.dp.clipping import Clipped
from glovebox.enclave.dp.per_example import PerExampleProgram
from glovebox.enclave.executor import Frame
from glovebox.enclave.planner import plan
from glovebox.enclave.stopping import Stop
from glovebox.primitives.random import Normal, Uniform
from glovebox.primitives.select import mask

_BYTES_PER_DRAW = 48  # The temporary arrays behind one random number.


class PlannedStep:
    """The body of a loop. Its caller fills the `slots` for each step; `fixed` inputs stay.

    The first `guarded` of all those are guarded. Without slots, `begin` computes the outputs.
    """

    def __init__(
        self, outputs: list[Expr], slots: list[Expr], fixed: list[Expr], guarded: int = 0
    ) -> None:
        program, self._own_constants = program_of(outputs, [*slots, *fixed])
        self.plan = plan(program, check(program), len(slots), guarded=range(guarded))
        self.bytes = sum(self.plan.sizes) + self.plan.scratch

    def begin(self, stop: Stop, fixed: Sequence[Array], state: Sequence[Array] = ()) -> Frame:
        unset = [np.empty(0)] * (self.plan.owned - len(state))
        frame = Frame(self.plan, [*state, *unset, *fixed, *self._own_constants], stop=stop)
        frame.begin(len(state))
        return frame


def _batch(
    example: PerExampleProgram,
    indices: Expr,
    values: Iterable[tuple[int, Expr]],
    draw: Callable[[Uniform, TensorType], Expr] = lambda op, type: placeholder(type),
) -> tuple[Batch, list[Expr]]:
    """The program for the rows with these indices and values, and its own inputs' placeholders."""
    inputs, rows = list(map(placeholder, example.program.inputs)), len(indices)
    given = {value: Batched(x, False) for value, x in enumerate(inputs)}
    for value, x in [(example.row.start, indices), *values]:
        given[value] = Batched(x.reshape(rows, *example.types[value].shape), True)
    return Batch(example.program, example.types, rows, given, draw), inputs


def _for_rows(example: PerExampleProgram, values: Iterable[int], rows: int) -> list[Expr]:
    types = [example.types[value] for value in values]
    return [placeholder(TensorType((rows, type.size), type.dtype)) for type in types]


def plan_features(example: PerExampleProgram, rows: int, guarded: bool) -> PlannedStep:
    """To the features of `rows` rows. Slots: their columns, then their public indices."""
    indices, *columns = _for_rows(example, example.row, rows)
    batch, inputs = _batch(example, indices, zip(example.row[1:], columns, strict=True))
    outputs, constants = list(map(batch.each, example.features[0])), inputs[example.row.stop :]
    return PlannedStep(outputs, [*columns, indices], constants, guarded * len(columns))


class ClippedSum(PlannedStep):
    """Adds `rows` rows to the clipped sum and the exact sums, which it carries.

    Further slots: the rows' indices, of which -1 is padding; their `values`; random numbers for the
    ops in `draws`, as normal values or else as integers; and the parameters in `reads`.
    """

    def __init__(
        self,
        example: PerExampleProgram,
        values: Sequence[int],
        rows: int,
        norm: float,
        guarded: bool,
    ) -> None:
        drawn: list[tuple[Uniform, Expr]] = []

        def draw(op: Uniform, type: TensorType) -> Expr:
            dtype = FLOAT64 if isinstance(op, Normal) else np.dtype(f"i{type.dtype.itemsize}")
            drawn.append((op, numbers := placeholder(TensorType(type.shape, dtype))))
            return numbers.astype(type.dtype) if dtype == FLOAT64 else uniform(numbers, type.dtype)

        indices, *own = _for_rows(example, [example.row.start, *values], rows)
        batch, inputs = _batch(example, indices, zip(values, own, strict=True), draw)
        present = indices.reshape(rows) >= 0
        self.rows, self.clipped = rows, Clipped(batch, example.vector, present, norm)
        parts = [self.clipped.total]
        for x in map(batch.each, example.exact):
            part = mask(x, present.reshape(rows, *[1] * (x.ndim - 1))).sum(0)
            parts.append(part.astype(x.dtype))
        used = set(ancestors([node_of(y) for y in parts], lambda node: node.inputs))
        self.reads = [value for value in range(example.row.start) if node_of(inputs[value]) in used]
        drawn = [(op, numbers) for op, numbers in drawn if node_of(numbers) in used]
        self.draws = [op for op, _ in drawn]
        self.draw_bytes = _BYTES_PER_DRAW * max((numbers.size for _, numbers in drawn), default=0)
        sums = [placeholder(type_of(part)) for part in parts]
        secret = [*sums, indices, *own, *(x for _, x in drawn)]
        outputs = [total + part for total, part in zip(sums, parts, strict=True)]
        slots = [*secret, *(inputs[value] for value in self.reads)]
        super().__init__(outputs, slots, inputs[example.row.stop :], guarded * len(secret))


def uniform(words: Expr, dtype: DType) -> Expr:
    """Random integers as floats in [0, 1)."""
    digits = np.finfo(dtype).nmant + 1
    return (words & ((1 << digits) - 1)).astype(dtype) * 2.0**-digits
