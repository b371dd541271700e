"""Catches a lookup table or a softmax that is too small for a column's categories.

The enclave may not complain of an index that is out of range, so the host would never learn of
it. But the number of categories is public, and the mistake can be refused when it is recorded.
"""

from glovebox.core.graph import Alias, Constant, Node
from glovebox.core.op import Op
from glovebox.core.secret import Secret, node_of
from glovebox.core.types import require
from glovebox.primitives.index import Gather, Slice
from glovebox.primitives.select import Cast, Where
from glovebox.primitives.shape import Broadcast, Concatenate, Reshape, Transpose

_MAX_JOINS = 2


def categories(ids: Secret, plain: bool = False) -> tuple[int, int]:
    """The least and the greatest number of categories among the columns that `ids` rearranges.

    0 stands for a column that is not known to hold codes. With `plain`, integers that the host
    has itself count as codes too.
    """
    return _counts(node_of(ids), plain, _MAX_JOINS)


def _counts(node: Node, plain: bool, joins: int) -> tuple[int, int]:
    picked = chosen = False  # Whether some columns, or some rows, may have been left behind.
    while True:
        if isinstance(node.op, Where) and _wraps_negatives(*node.inputs):
            node = node.inputs[2]
        elif hasattr(node.op, "categories"):
            break
        elif rearranges(node.op) and node.type.dtype != bool:
            shape, source = node.type.shape, node.inputs[0].type.shape
            if isinstance(node.op, Slice):
                picked |= shape[1:] != source[1:]
            elif isinstance(node.op, Reshape | Transpose | Broadcast):
                # What was chosen as rows above may be columns below.
                picked |= chosen and (shape[:1] != source[:1] or isinstance(node.op, Transpose))
            elif not isinstance(node.op, Alias | Cast | Gather):
                picked = True  # Of any other op, we cannot tell which columns it keeps.
            chosen |= isinstance(node.op, Gather | Slice)
            node = node.inputs[0]
        else:
            break
    low, high = getattr(node.op, "categories", (0, 0))
    if isinstance(node.op, Concatenate) and node.op.axis and joins:
        lows, highs = zip(*[_counts(part, plain, joins - 1) for part in node.inputs], strict=True)
        low, high = min(lows), max(highs)
    elif plain and isinstance(node.op, Constant) and node.type.dtype.kind == "i" and node.type.size:
        tops = node.op.value.max(0 if node.type.shape else None)
        low, high = int(tops.min()) + 1, int(tops.max()) + 1
    return low, low if picked else high


def rearranges(op: object) -> bool:
    return isinstance(op, Alias) or (isinstance(op, Op) and op.rearranges)


def _wraps_negatives(condition: Node, wrapped: Node, ids: Node) -> bool:
    """Whether this is where(ids < 0, ..., ids), which Keras puts before every lookup."""
    if getattr(condition.op, "name", None) != "less" or condition.inputs[0] is not ids:
        return False
    limit = condition.inputs[1].op
    return isinstance(limit, Constant) and not limit.value.any()


def check_lookup(ids: Secret, size: int, what: str = "rows") -> None:
    _, count = categories(ids)
    require(
        count <= size,
        f"a column of {count} categories is looked up in only {size} {what}; "
        "size the layer with table.schema[column].categories, or, after a lookup layer, with its "
        "vocabulary_size()",
    )
