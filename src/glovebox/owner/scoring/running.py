"""Runs a program for one row on many rows, with the enclave's planner and kernels.

The batches come of each op's own batching rule, so no row's scores depend on another row.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from glovebox.core.expr import Expr, constant, placeholder
from glovebox.core.op import Batched
from glovebox.core.program import Program, check
from glovebox.core.row_program import MAX_ROW_WORK, work
from glovebox.core.types import INT64, TensorType
from glovebox.enclave.dp.batching import Batch
from glovebox.enclave.dp.programs import PlannedStep
from glovebox.enclave.stopping import Stop
from glovebox.errors import ShapeError
from glovebox.primitives.random import Uniform
from glovebox.sealed.fields import malformed
from glovebox.sealed.scorer import require_within

MAX_ROW_MEMORY = 1 << 30
# What one batch aims at: rows, bytes, and work in the units of `Op.cost`.
_BATCH_ROWS, _BATCH_BYTES, _BATCH_WORK = 1024, 1 << 26, 1 << 28


class BatchRunner:
    """`program` takes its first `columns` inputs from each row, and then the `fixed` values.

    Making one plans it, and raises UnsupportedError if one row takes too much memory or work.
    """

    def __init__(self, program: Program, columns: int, fixed: Sequence[np.ndarray]) -> None:
        self._program, self._types, self._columns = program, check(program), columns
        self._batches = 0
        rows = min(_BATCH_ROWS, max(1, _BATCH_WORK // (1 + work(program, self._types))))
        step = self._plan(rows)
        # Memory grows at most in step with the rows, and a part of it is the same for any number.
        if rows > 1 and step.bytes > _BATCH_BYTES:
            step = self._plan(rows := max(1, rows * _BATCH_BYTES // step.bytes))
        if rows > 1 and step.bytes > MAX_ROW_MEMORY:
            step = self._plan(rows := 1)
        require_within(step.bytes, MAX_ROW_MEMORY, "bytes of working memory for each row")
        each = work(step.plan.program, step.plan.types) // rows
        require_within(each, MAX_ROW_WORK, "units of work for each row")
        self._rows, self._frame = rows, step.begin(Stop(), fixed)

    def scores(self, columns: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """The outputs for these rows, a batch at a time, each with the rows on its first axis."""
        seed, *slots = self._frame.slots
        shapes = [self._types[output].shape[1:] for output in self._program.outputs]
        for start in range(0, len(columns[0]), self._rows):
            count = min(self._rows, len(columns[0]) - start)
            for slot, column in zip(slots, columns, strict=True):
                with np.errstate(over="ignore"):
                    slot[:count, 0], slot[count:] = column[start : start + count], 0
            self._batches += 1
            seed[...] = self._batches, 0
            self._frame.step()
            outputs = zip(self._frame.outputs, shapes, strict=True)
            yield [y[:count].reshape(count, *shape).copy() for y, shape in outputs]

    def _plan(self, rows: int) -> PlannedStep:
        program, seed, draws = (
            self._program,
            placeholder(TensorType((2,), INT64)),
            itertools.count(),
        )
        cells, fixed = program.inputs[: self._columns], program.inputs[self._columns :]
        slots = [placeholder(TensorType((rows, *type.shape), type.dtype)) for type in cells]
        inputs = [*slots, *map(placeholder, fixed)]
        given = {value: Batched(x, value < len(slots)) for value, x in enumerate(inputs)}

        def draw(op: Uniform, out: TensorType) -> Expr:
            return type(op)(out.shape, op.dtype)(seed + constant([0, next(draws)], seed))

        try:
            batch = Batch(program, self._types, rows, given, draw)
            outputs = list(map(batch.each, program.outputs))
            return PlannedStep(outputs, [seed, *slots], inputs[len(slots) :])
        except ShapeError:
            raise malformed("program") from None
