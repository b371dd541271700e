"""Which table's rows a value has. Values pair up by position, as there is no index to align."""

from collections.abc import Hashable
from dataclasses import dataclass

from glovebox.core.graph import Alias, Stored, Streamed
from glovebox.core.secret import Secret, node_of, record, type_of
from glovebox.errors import TableError, UnsupportedError
from glovebox.ops.mask_rules import RowMask, narrowest
from glovebox.rows.row_rules import input_axes, operands


@dataclass(eq=False, slots=True)
class InOrder(Alias):
    """The column `name` of the tables whose rows `order` stands for."""

    order: Hashable = None
    name: str = ""


def in_order(column: Secret, order: Hashable, name: str) -> Secret:
    """The same column, which shows that it has this order of rows."""
    return record(InOrder(lambda g, _: [g], order, name), (column, column), type_of(column))


def require_rows(value: Secret, rows: int, order: Hashable, what: str) -> None:
    """Refuse a value that was computed, row by row, from another table than that of `order`."""
    if len(value) != rows:
        raise TableError(
            f"{what} has {len(value):,} rows, and the table has {rows:,}. Compute it from this "
            "table's own columns. A filter does not change a table's length"
        )
    if orders_of(value) - {order}:
        raise TableError(
            f"{what} comes from another table, or from this one before it was sorted, split or "
            "merged, so the rows do not pair up. Compute it from this table's own columns, as "
            'with lambda t: t["age"] > 18, or bring its columns in with merge'
        )


def is_within(narrow: Secret | None, wide: Secret | None) -> bool:
    """Whether the host can see that `wide` keeps every row that `narrow` keeps."""
    if wide is None or narrow is None:
        return wide is None
    try:
        return narrowest([RowMask(narrow), RowMask(wide)]).keep is narrow
    except UnsupportedError:
        return False


def orders_of(value: Secret) -> set[Hashable]:
    """Plain arrays and predictions have none, and nor has what the user moved between rows."""
    found: set[Hashable] = set()
    root = node_of(value)
    stack, seen = [(root, 0)], set()
    while stack:
        node, axis = place = stack.pop()
        if place in seen:
            continue
        seen.add(place)
        if isinstance(op := node.op, InOrder):
            found.add(op.order)
        elif isinstance(op, Stored | Streamed):
            if op.source is not None and op.column is not None and not op.source.is_spool:
                found.add(op.source.header.tables)
        elif axes := input_axes(node, axis, root.type.shape[0]):
            stack += [(x, at) for x, at in zip(operands(node), axes, strict=True) if at is not None]
    return found
