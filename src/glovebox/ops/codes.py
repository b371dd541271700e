"""Catches a lookup table that is too small for a column's categories.

The enclave may not complain of an index that is out of range, so the host would never learn of
it. But the number of categories is public, and the mistake can be refused when it is recorded.
"""

from glovebox.core.graph import Alias, Constant, Node
from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.ops.index import Gather, Slice
from glovebox.ops.select import Cast, Where
from glovebox.ops.shape import Broadcast, Reshape, Transpose

_REARRANGING = (Alias, Broadcast, Cast, Gather, Reshape, Slice, Transpose)


def categories(ids: Secret) -> int | None:
    """How many categories there are, if these are the codes of one column, however arranged."""
    node = ids._node
    while True:
        if isinstance(node.op, _REARRANGING) and node.type.dtype != bool:
            node = node.inputs[0]
        elif isinstance(node.op, Where) and _wraps_negatives(*node.inputs):
            node = node.inputs[2]
        else:
            return getattr(node.op, "categories", None)


def _wraps_negatives(condition: Node, wrapped: Node, ids: Node) -> bool:
    """Whether this is where(ids < 0, ..., ids), which Keras puts before every lookup."""
    if getattr(condition.op, "name", None) != "less" or condition.inputs[0] is not ids:
        return False
    limit = condition.inputs[1].op
    return isinstance(limit, Constant) and not limit.value.any()


def check_lookup(ids: Secret, rows: int) -> None:
    count = categories(ids) or 0
    require(
        count <= rows,
        f"a column of {count} categories is looked up in only {rows} rows; "
        "size the embedding with table.schema[column].categories",
    )
