"""Rewrites a step's program for one shard of its batch, so that the shards together compute it.

A value is replicated, or sharded by rows, or a partial sum. Where an op needs more than a shard
has, a collective brings it: partial sums are added up, and rows are gathered. So an op that mixes
rows sees all of them, and the result is the whole program's, apart from the order of additions.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from glovebox.core.autodiff import full
from glovebox.core.op import Op
from glovebox.core.program import Program, check
from glovebox.core.secret import Secret, constant, placeholder
from glovebox.core.types import Shape, TensorType
from glovebox.primitives.families import Reduction
from glovebox.primitives.index import ScatterAdd, Slice, SliceAdd
from glovebox.primitives.product import Matmul
from glovebox.primitives.random import Normal
from glovebox.primitives.reduce import Sum
from glovebox.primitives.select import mask
from glovebox.primitives.shape import Concatenate, Reshape, Transpose
from glovebox.training.parallel.layouts import RowLayout, operand_layouts, possible_layouts


class BatchSplit(NamedTuple):
    """The `rows` on the first axis of these inputs of a program, cut into so many `shards`."""

    batch: tuple[int, ...]
    rows: int
    shards: int

    def span(self, shard: int) -> range:
        return range(self.rows * shard // self.shards, self.rows * (shard + 1) // self.shards)


class Collective(NamedTuple):
    """`result` stands for the sum of all the shards' `operand`s.

    With `widths` it stands for those matrices side by side, of which each has so many columns.
    """

    operand: Secret
    result: Secret
    widths: tuple[int, ...] | None = None


class Partition:
    """One shard's `outputs`, all whole, from its `inputs` and the results of its `collectives`."""

    def __init__(self, program: Program, split: BatchSplit, shard: int) -> None:
        self.split, self.shard = split, shard
        self.collectives: list[Collective] = []
        self._types, self._span = check(program), split.span(shard)
        self._instructions = dict(enumerate(program.instructions, len(program.inputs)))
        self._layouts = dict.fromkeys(split.batch, RowLayout(0))
        self._wholes: dict[int, Secret] = {}
        self._parts: dict[tuple[int, RowLayout], Secret] = {}
        self._partials: dict[int, Secret] = {}
        self.inputs = [self._input(value) for value in range(len(program.inputs))]
        for value, (op, args) in self._instructions.items():
            self._place(value, op, args)
        self.outputs = list(map(self._whole, program.outputs))

    def _input(self, value: int) -> Secret:
        type = self._types[value]
        if (layout := self._layouts.get(value)) is None:
            return self._wholes.setdefault(value, placeholder(type))
        own = TensorType(self._own_shape(type.shape, layout), type.dtype)
        return self._parts.setdefault((value, layout), placeholder(own))

    def _place(self, value: int, op: Op, args: Sequence[int]) -> None:
        if (layout := self._best_layout(value)) is not None:
            self._layouts[value] = layout
            self._part(value, layout)
        elif (partial := self._partial_sum(op, args)) is not None:
            self._partials[value] = partial
        elif isinstance(op, Reduction) and op.associative and args[0] in self._layouts:
            self._wholes[value] = self._extreme(op, args[0])
        else:
            self._wholes[value] = op(*map(self._whole, args))
            # Noise for each row, as a generator takes, is shared out like the data.
            if isinstance(op, Normal) and op.shape[:1] == (self.split.rows,) and all(op.shape):
                self._layouts[value] = RowLayout(0)

    def _best_layout(self, value: int) -> RowLayout | None:
        """Of those that keep an operand's rows where they are, the one that keeps most bytes so."""
        op, args = self._instructions[value]
        kept: dict[RowLayout, int] = {}
        for place, arg in enumerate(args):
            if (own := self._layouts.get(arg)) is None or not self._types[value].size:
                continue
            shapes = self._types[arg].shape, self._types[value].shape
            for layout in possible_layouts(op, own, self.split.rows, *shapes):
                wanted = self._operand_layouts(value, layout)
                if wanted is not None and wanted[place] == own:
                    kept[layout] = kept.get(layout, 0) + self._types[arg].nbytes
        return max(kept, key=kept.__getitem__, default=None)

    def _partial_sum(self, op: Op, args: Sequence[int]) -> Secret | None:
        """This shard's term, if the op sums over rows or is linear in sums over rows."""
        layouts = [self._layouts.get(arg) for arg in args]
        if isinstance(op, Sum) and layouts[0] is not None:
            return op(self._part(args[0], layouts[0]))
        if isinstance(op, Matmul):
            return self._product_over_rows(op, *args)
        if isinstance(op, ScatterAdd):
            return self._scattered_rows(op, *args)
        if isinstance(op, SliceAdd) and args[1] in self._partials:
            # A computed base might wait for a collective, and so cost one more exchange.
            if args[0] in self._partials or args[0] not in self._instructions:
                return op(self._as_partial(args[0]), self._partials[args[1]])
            return None
        is_linear = isinstance(op, Reshape | Transpose | Sum | Concatenate) or op.name == "add"
        if is_linear and all(arg in self._partials for arg in args):
            return op(*[self._partials[arg] for arg in args])
        return None

    def _product_over_rows(self, op: Op, a: int, b: int) -> Secret | None:
        inner = len(self._types[a].shape) - 1, len(self._types[b].shape) - 2
        for place, arg in enumerate((a, b)):
            if (own := self._layouts.get(arg)) is not None and own.axis == inner[place]:
                left = self._part(a, RowLayout(inner[0], own.repeats))
                return op(left, self._part(b, RowLayout(inner[1], own.repeats)))
        return None

    def _scattered_rows(self, op: Op, table: int, ids: int, updates: int) -> Secret | None:
        """None for a table that is larger than the updates, as those are then cheaper to gather."""
        layout = self._layouts.get(updates) or self._layouts.get(ids)
        if layout is None or layout.axis >= len(self._types[ids].shape):
            return None
        if table not in self._partials and self._types[table].size > self._types[updates].size:
            return None
        return op(self._as_partial(table), self._part(ids, layout), self._part(updates, layout))

    def _as_partial(self, value: int) -> Secret:
        """A value that is no partial sum counts on the first shard alone."""
        if value in self._partials:
            return self._partials[value]
        return mask(self._whole(value), constant(np.array(self.shard == 0)))

    def _extreme(self, op: Reduction, arg: int) -> Secret:
        """A maximum or minimum over rows is that of the shards' own."""
        own = op(self._part(arg, self._layouts[arg]))
        each = self._gathered(Reshape((own.size, 1))(own), (1,) * self.split.shards)
        return Reshape(own.shape)(replace(op, axes=(1,))(each))

    def _whole(self, value: int) -> Secret:
        if value in self._wholes:
            return self._wholes[value]
        type = self._types[value]
        if not type.size:
            whole = full(type, 0)
        elif value in self._partials:
            whole = placeholder(type)
            self.collectives.append(Collective(self._partials[value], whole))
        else:
            layout, split = self._layouts[value], self.split
            before, each = self._around_rows(type.shape, layout)
            own = Reshape((before, len(self._span) * each))(self._part(value, layout))
            widths = tuple(len(split.span(shard)) * each for shard in range(split.shards))
            whole = Reshape(type.shape)(self._gathered(own, widths))
        return self._wholes.setdefault(value, whole)

    def _gathered(self, matrix: Secret, widths: tuple[int, ...]) -> Secret:
        result = placeholder(TensorType((len(matrix), sum(widths)), matrix.dtype))
        self.collectives.append(Collective(matrix, result, widths))
        return result

    def _part(self, value: int, layout: RowLayout) -> Secret:
        """This shard's rows of a value. Even of a replicated one, the others are not computed."""
        stack = [(value, layout)]
        while stack:
            if (key := stack[-1]) in self._parts:
                stack.pop()
                continue
            at, wanted = key
            is_elsewhere = at in self._partials or self._layouts.get(at, wanted) != wanted
            needs = None if is_elsewhere else self._operand_layouts(at, wanted)
            if needs is None:
                self._parts[key] = self._own_rows(self._whole(at), wanted)
                continue
            op, args = self._instructions[at]
            pairs = list(zip(args, needs, strict=True))
            if missing := [(a, own) for a, own in pairs if own and (a, own) not in self._parts]:
                stack += missing
                continue
            operands = [self._parts[a, own] if own else self._whole(a) for a, own in pairs]
            self._parts[key] = self._on_own_rows(op, wanted, self._types[at].shape, operands)
        return self._parts[value, layout]

    def _operand_layouts(self, value: int, layout: RowLayout) -> list[RowLayout | None] | None:
        if value not in self._instructions:
            return None
        op, args = self._instructions[value]
        shapes = [self._types[arg].shape for arg in args]
        return operand_layouts(op, layout, self.split.rows, self._types[value].shape, shapes)

    def _on_own_rows(
        self, op: Op, layout: RowLayout, shape: Shape, operands: Sequence[Secret]
    ) -> Secret:
        own = self._own_shape(shape, layout)
        if isinstance(op, Slice):
            return Slice(self._own_shape(op.starts, layout), op.steps, own)(*operands)
        if isinstance(op, SliceAdd):
            return SliceAdd(self._own_shape(op.starts, layout), op.steps)(*operands)
        return op.on_rows(layout.axis, own, *operands)

    def _own_rows(self, whole: Secret, layout: RowLayout) -> Secret:
        before, each = self._around_rows(whole.shape, layout)
        by_row = Reshape((before, self.split.rows, each))(whole)
        own = Slice((0, self._span.start, 0), (1, 1, 1), (before, len(self._span), each))(by_row)
        return Reshape(self._own_shape(whole.shape, layout))(own)

    def _own_shape(self, shape: Shape, layout: RowLayout) -> Shape:
        axis = layout.axis
        return (*shape[:axis], shape[axis] // self.split.rows * len(self._span), *shape[axis + 1 :])

    def _around_rows(self, shape: Shape, layout: RowLayout) -> tuple[int, int]:
        """The value's elements are in the order of [this first number, rows, the second]."""
        each = layout.stretch(shape) // self.split.rows * math.prod(shape[layout.axis + 1 :])
        return math.prod(shape[: layout.axis]) * layout.repeats, each
