"""Asks the op behind a node how it treats rows. The rules themselves are methods of `Op`.

An axis that holds `count` rows may hold several entries of each, as after a reshape. The row is
then the outer index. An op that has no rule is taken to mix rows, which is always safe.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from glovebox.core.graph import Alias, Node
from glovebox.core.op import Op, RowAxes
from glovebox.core.secret import Secret
from glovebox.core.types import Array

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
    shape = node.type.shape
    result: Secret = node.op.on_rows(axis, (*shape[:axis], size, *shape[axis + 1 :]), *inputs)
    return result
