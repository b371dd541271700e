"""Which columns of a table a model's input holds, from left to right."""

from collections.abc import Sequence

from glovebox.core.graph import Node, Stored, Streamed, ancestors
from glovebox.core.secret import Secret, node_of
from glovebox.frame.alignment import InOrder
from glovebox.primitives.index import Gather
from glovebox.primitives.product import Matmul
from glovebox.primitives.shape import Concatenate, Reshape, Transpose
from glovebox.rows.row_rules import operands

# For each part that was joined side by side, the sorted names of the columns that it comes from.
Order = tuple[tuple[str, ...], ...]


def column_orders(data: Sequence[Secret]) -> list[Order]:
    """Columns that an op mixes or may reorder count as one part from there on."""
    orders: dict[Node, Order] = {}
    for node in ancestors(map(node_of, data), operands):
        orders[node] = _order(node, {n: orders[n] for n in operands(node) if orders[n]})
    return [orders[node_of(secret)] for secret in data]


def _order(node: Node, inputs: dict[Node, Order]) -> Order:
    op = node.op
    if isinstance(op, Stored | Streamed) and op.source and op.column is not None:
        name = op.source.header.columns[op.column].name
        return () if op.source.is_spool else ((name,),)
    if isinstance(op, InOrder) and not inputs:  # A sort or a join has left it no history.
        return ((op.name,),)
    if isinstance(op, Concatenate) and op.axis > 0:
        return tuple(part for source in node.inputs for part in inputs.get(source, ()))
    if isinstance(op, Gather) and (rows := node.inputs[0]) in inputs:
        inputs = {rows: inputs[rows]}
    if len(set(inputs.values())) == 1 and all(_keeps_order(node, source) for source in inputs):
        return next(iter(inputs.values()))
    names = {name for order in inputs.values() for part in order for name in part}
    return (tuple(sorted(names)),) if names else ()


def _keeps_order(node: Node, source: Node) -> bool:
    before, after = source.type.shape, node.type.shape
    if isinstance(node.op, Reshape):
        return before[:1] == after[:1]
    if isinstance(node.op, Transpose | Matmul):
        return False
    return before[1:] == after[1:] and set(getattr(node.op, "steps", ())[1:]) <= {1}
