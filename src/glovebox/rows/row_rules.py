"""Asks the op behind a node how it treats rows. The rules themselves are methods of `Op`.

An axis that holds `count` rows may hold several entries of each, as after a reshape. The row is
then the outer index. An op that has no rule is taken to mix rows, which is always safe.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from glovebox.core.graph import Alias, Constant, Node
from glovebox.core.op import Op, RowAxes
from glovebox.core.secret import Secret
from glovebox.core.types import INT64, Array
from glovebox.primitives.index import Gather
from glovebox.primitives.patches import Patches

# Row numbers. A range takes no memory, however long the table.
Rows: TypeAlias = range | Array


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
    if not isinstance(node.op, Op) or node.type.shape[axis] != count:
        return None
    return node.op.row_selection(axis, *node.inputs)


def slides(node: Node, axis: int) -> bool:
    """Whether a node holds sliding windows, one after another along `axis`."""
    return isinstance(node.op, Patches) and axis == 1 and len(node.op.window) == 1


def windows(node: Node, axis: int, count: int) -> Array | None:
    """[count, span]: the rows of its first input that each row takes, if it takes several.

    A lookup counts only if its table is streamed. A resident table is better computed once.
    """
    if node.type.shape[axis] != count:
        return None
    source = node.inputs[0]
    if slides(node, axis):
        (size,), (step,), (gap,) = node.op.window, node.op.strides, node.op.dilations
        numbers = np.arange(source.type.shape[axis])
        return np.lib.stride_tricks.sliding_window_view(numbers, (size - 1) * gap + 1)[
            ::step, ::gap
        ]
    if axis or not isinstance(node.op, Gather) or not source.streamed:
        return None
    ids = node.inputs[1].op
    if not isinstance(ids, Constant) or ids.value.ndim < 2 or not ids.value.size:
        return None
    inside = 0 <= ids.value.min() <= ids.value.max() < source.type.shape[0]
    return ids.value.reshape(count, -1).astype(INT64, copy=False) if inside else None


def input_axes(node: Node, axis: int, count: int) -> RowAxes | None:
    """Where the `count` rows along `axis` of a node are in its operands. None if it mixes them."""
    if not isinstance(node.op, Op):
        return [axis] if isinstance(node.op, Alias) else None
    shapes = [part.type.shape for part in node.inputs]
    return node.op.row_axes(axis, count, node.type.shape, *shapes)


def apply(node: Node, axis: int, size: int, inputs: Sequence[Secret]) -> Secret:
    """Record a node's op on other inputs, which give `axis` that `size`, with its rows chosen."""
    if isinstance(node.op, Alias):
        return inputs[0]
    shape = (*node.type.shape[:axis], size, *node.type.shape[axis + 1 :])
    if slides(node, axis) or (isinstance(node.op, Gather) and len(inputs) == 1):
        return inputs[0].reshape(shape)  # It holds the rows of each window, end to end.
    result: Secret = node.op.on_rows(axis, shape, *inputs)
    return result
