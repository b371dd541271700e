"""Slices and lookups. A secret index that is out of range reads zeros and writes nothing."""

from typing import final

import numpy as np

from glovebox.core.expr import E, Expr, constant
from glovebox.core.node import Constant, ExprNode
from glovebox.core.op import Batched, InputGrads, Op, RowAxes, View
from glovebox.core.threads import thread_count
from glovebox.core.types import INT64, Array, Shape, TensorType, require
from glovebox.primitives import compiled
from glovebox.primitives.compiled import Compiled
from glovebox.primitives.select import where
from glovebox.primitives.shape import merge_rows


class _Windowed(Op):
    """Works on a window: along each axis, elements from its start on, a step apart."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def check_window(self, whole: Shape, shape: Shape) -> None:
        starts, steps = self.starts, self.steps
        require(len(whole) == len(starts) == len(steps) == len(shape), "each axis needs one range")
        for size, start, step, count in zip(whole, starts, steps, shape, strict=True):
            inside = 0 <= start < size and 0 <= start + step * (count - 1) < size
            require(0 < abs(step) <= size + 1 and (inside or not count), "a range leaves its axis")

    def window(self, x: Array, shape: Shape) -> Array:
        slices = []
        for start, step, count in zip(self.starts, self.steps, shape, strict=True):
            stop = start + step * count
            slices.append(slice(start, stop if stop >= 0 else None, step) if count else slice(0))
        return x[(*slices, ...)]

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        """A window keeps rows apart along an axis that it takes whole."""
        in_order = (self.starts[axis], self.steps[axis]) == (0, 1)
        whole = in_order and all(x[axis] == out[axis] for x in inputs)
        return [axis] * len(inputs) if whole else None


@final
class Slice(_Windowed, View, name="slice"):
    """Evenly spaced elements along each axis."""

    shape: tuple[int, ...]
    rearranges = True

    def infer(self, x: TensorType) -> TensorType:
        self.check_window(x.shape, self.shape)
        return TensorType(self.shape, x.dtype)

    def view(self, x: Array) -> Array:
        return self.window(x, self.shape)

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        return [lambda total: SliceAdd(self.starts, self.steps)(total, g)]

    def batch(self, shape: Shape, x: Batched) -> Expr:
        return Slice((0, *self.starts), (1, *self.steps), shape)(x.value)

    def row_selection(self, axis: int, *inputs: ExprNode) -> range:
        start, step = self.starts[axis], self.steps[axis]
        return range(start, start + step * self.shape[axis], step)

    def on_rows(self, axis: int, shape: Shape, *inputs: E) -> E:
        starts, steps = list(self.starts), list(self.steps)
        starts[axis], steps[axis] = 0, 1
        return Slice(tuple(starts), tuple(steps), shape)(*inputs)


@final
class SliceAdd(_Windowed, Compiled, name="slice_add"):
    """The first input, with the second added to a slice of it."""

    in_place = (0,)

    def infer(self, base: TensorType, update: TensorType) -> TensorType:
        require(base.dtype == update.dtype, "the inputs must have one dtype")
        self.check_window(base.shape, update.shape)
        return base

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return inputs[1].size

    def kernel(self, base: Array, update: Array, out: Array) -> None:
        out[...] = base  # Free when they are the same memory.
        compiled.kernels.add_to(self.window(out, update.shape), update)

    def gradient(self, g: Expr, y: Expr, base: Expr, update: Expr) -> InputGrads:
        return [g, Slice(self.starts, self.steps, update.shape)(g)]

    def batch(self, shape: Shape, *inputs: Batched) -> Expr:
        shifted = SliceAdd((0, *self.starts), (1, *self.steps))
        return shifted(*[x.spread(shape[0]) for x in inputs])


def _rows(table: TensorType, ids: TensorType) -> TensorType:
    require(table.shape, "a scalar has no rows")
    require(ids.dtype.kind == "i", f"indices must be integers, not {ids.dtype}; use astype")
    return TensorType(ids.shape + table.shape[1:], table.dtype)


@final
class Gather(Compiled, name="gather"):
    """Rows of a table. An index outside [0, rows) gives zeros."""

    rearranges = True

    def infer(self, table: TensorType, ids: TensorType) -> TensorType:
        return _rows(table, ids)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 2 * out.size

    def constant_time(self, *guarded: bool) -> Op:
        return ObliviousGather() if guarded[1] else self

    def kernel(self, table: Array, ids: Array, out: Array) -> None:
        compiled.kernels.gather(table, ids, out)

    def gradient(self, g: Expr, y: Expr, table: Expr, ids: Expr) -> InputGrads:
        return [lambda total: scatter_add(total, ids, g), None]

    def batch(self, shape: Shape, table: Batched, ids: Batched) -> Expr:
        if not table.by_row:
            return self(table.value, ids.value)
        return _in_own_tables(self, shape, table, ids)

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        rank = len(inputs[1])
        return [None, axis] if axis < rank else [axis - rank + 1, None]

    def row_selection(self, axis: int, *inputs: ExprNode) -> Array | None:
        table, ids = inputs
        if axis or not isinstance(ids.op, Constant) or ids.op.value.ndim != 1:
            return None
        inside = 0 <= ids.op.value.min() <= ids.op.value.max() < table.type.shape[0]
        return ids.op.value.astype(INT64, copy=False) if inside else None

    def on_rows(self, axis: int, shape: Shape, *inputs: E) -> E:
        # After a selection, the table alone is given, and holds just the selected rows.
        return inputs[0] if len(inputs) == 1 else self(*inputs)


@final
class ScatterAdd(Compiled, name="scatter_add"):
    """A table with updates added to some rows. Repeats add up; indices out of range are skipped."""

    in_place = (0,)

    def infer(self, table: TensorType, ids: TensorType, updates: TensorType) -> TensorType:
        expected = _rows(table, ids)
        require(updates == expected, f"the updates must be {expected}, not {updates}")
        return table

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 5 * inputs[2].size

    def constant_time(self, *guarded: bool) -> Op:
        return ObliviousScatterAdd() if guarded[1] else self

    def kernel(self, table: Array, ids: Array, updates: Array, out: Array) -> None:
        out[...] = table  # Free when they are the same memory.
        compiled.kernels.scatter_add(out, ids, updates)

    def gradient(self, g: Expr, y: Expr, table: Expr, ids: Expr, updates: Expr) -> InputGrads:
        return [g, None, gather(g, ids)]

    def batch(self, shape: Shape, *inputs: Batched) -> Expr:
        return _in_own_tables(self, shape, *inputs)


class _ObliviousLookup(Compiled):
    """A twin for guarded indices. It scans the table or sorts them, by its operands' shapes."""

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        fits = inputs[0].shape[0] < 2**31 - 1
        require(fits, "the table has too many rows for a constant-time lookup; split it")
        return super().scratch(out, *inputs)


class ObliviousGather(_ObliviousLookup):
    name = "oblivious_gather"

    def kernel(self, table: Array, ids: Array, out: Array) -> None:
        compiled.kernels.oblivious_gather(table, ids, out, thread_count())


class ObliviousScatterAdd(_ObliviousLookup):
    name, in_place = "oblivious_scatter_add", (0,)

    def kernel(self, table: Array, ids: Array, updates: Array, out: Array) -> None:
        out[...] = table
        compiled.kernels.oblivious_scatter_add(out, ids, updates, thread_count())


gather = Gather()
scatter_add = ScatterAdd()


def offset_ids(ids: Expr, size: int) -> Expr:
    """Each row's ids into its own table of `size`, as ids into all tables laid end to end.

    One that is out of range must stay so, or it would reach into another row's table.
    """
    starts = np.arange(len(ids)).reshape(-1, *[1] * (ids.ndim - 1)) * size
    ids = ids.astype(INT64)
    return where((ids >= 0) & (ids < size), ids + constant(starts, ids), -1)


def _in_own_tables(op: Op, shape: Shape, *inputs: Batched) -> Expr:
    """A lookup or an update in which each row of a batch has a table of its own."""
    tables, ids, *updates = [x.spread(shape[0]) for x in inputs]
    ids = offset_ids(ids, tables.shape[1])
    return op(merge_rows(tables), ids, *updates).reshape(shape)
