"""Which ops keep rows apart, and where the rows are in their inputs.

An axis that holds `count` rows may hold several entries of each, as after a reshape. The row is
then the outer index. An op that has no rule here is taken to mix rows, which is always safe.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from glovebox.core.graph import Alias, Constant, Node
from glovebox.core.secret import Secret
from glovebox.core.types import INT64, Array
from glovebox.ops.elementwise import Elementwise
from glovebox.ops.index import Gather, Slice, SliceAdd
from glovebox.ops.order import Argmax, Argsort
from glovebox.ops.patches import Patches, PatchesAdd
from glovebox.ops.product import Matmul
from glovebox.ops.reduce import Cumsum, Reduction
from glovebox.ops.select import Bitcast, Cast, Mask, Where
from glovebox.ops.shape import Broadcast, Concatenate, Reshape, Transpose

# Row numbers. A range takes no memory, however long the table.
Rows: TypeAlias = range | Array
# For each input of an op: the axis that holds its rows, or None if every row needs all of it.
RowAxes: TypeAlias = list[int | None]


def pick(rows: Rows, places: Rows) -> Rows:
    """rows[places]."""
    if isinstance(places, range):
        return rows[places.start : places.stop if places.stop >= 0 else None : places.step]
    return rows.start + rows.step * places if isinstance(rows, range) else rows[places]


def as_array(rows: Rows) -> Array:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def operands(node: Node) -> tuple[Node, ...]:
    """The inputs that a node's value depends on."""
    return node.inputs[:1] if isinstance(node.op, Alias) else node.inputs


def selection(node: Node, axis: int, count: int) -> Rows | None:
    """The rows that a slice or a lookup takes from its first input, if the host knows them."""
    op = node.op
    if node.type.shape[axis] != count:
        return None
    if isinstance(op, Slice):
        start, step = op.starts[axis], op.steps[axis]
        return range(start, start + step * count, step)
    if isinstance(op, Gather) and axis == 0 and isinstance(ids := node.inputs[1].op, Constant):
        size = node.inputs[0].type.shape[0]
        if ids.value.ndim == 1 and 0 <= ids.value.min() <= ids.value.max() < size:
            return ids.value.astype(INT64, copy=False)
    return None


def input_axes(node: Node, axis: int, count: int) -> RowAxes | None:
    """Where the `count` rows along `axis` of a node are in its operands. None if it mixes them."""
    op, shape = node.op, node.type.shape
    shapes = [part.type.shape for part in operands(node)]

    def broadcast(given: tuple[int, ...], rank: int = len(shape)) -> int | None:
        place = axis - rank + len(given)
        return place if place >= 0 and given[place] == shape[axis] else None

    match op:
        case Alias() | Bitcast() | Broadcast() | Cast() | Elementwise() | Mask() | Where():
            return list(map(broadcast, shapes))
        case Argmax() | Argsort() | Concatenate() | Cumsum() if op.axis != axis:
            return [axis] * len(shapes)
        case Reduction() if axis not in op.axes:
            return [axis]
        case Slice() | SliceAdd() if (op.starts[axis], op.steps[axis]) == (0, 1):
            whole = all(given[axis] == shape[axis] for given in shapes)
            return [axis] * len(shapes) if whole else None
        case Patches() | PatchesAdd() if axis == 0:
            return [0] * len(shapes)
        case Transpose():
            return [op.axes[axis]]
        case Reshape() if node.type.size:
            before = math.prod(shape[:axis])
            for place, size in enumerate(shapes[0]):
                if math.prod(shapes[0][:place]) == before and size % count == 0:
                    return [place]
        case Gather():
            rank = len(shapes[1])
            return [None, axis] if axis < rank else [axis - rank + 1, None]
        case Matmul() if axis == len(shape) - 1:
            return [None, len(shapes[1]) - 1]
        case Matmul() if axis == len(shape) - 2:
            return [len(shapes[0]) - 2, None]
        case Matmul():
            return list(map(broadcast, shapes))
        case _ if hasattr(op, "matrix_op"):
            batch, outputs = op.matrix_op._output_types([part.type for part in node.inputs])
            if len(outputs) == 1 and axis < len(batch):
                return [broadcast(given, len(batch) + 2) for given in shapes]
    return None


def apply(node: Node, axis: int, size: int, inputs: Sequence[Secret]) -> Secret:
    """Record a node's op on other inputs, which give `axis` that `size`, with its rows chosen."""
    op, shape = node.op, _with(node.type.shape, axis, size)
    if isinstance(op, Alias) or (isinstance(op, Gather) and len(inputs) == 1):
        return inputs[0]
    if isinstance(op, Slice):
        op = Slice(_with(op.starts, axis, 0), _with(op.steps, axis, 1), shape)
    elif isinstance(op, Broadcast | Reshape):
        op = dataclasses.replace(op, shape=shape)
    result: Secret = op(*inputs)
    return result


def _with(sizes: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
