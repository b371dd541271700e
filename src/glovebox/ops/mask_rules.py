"""How a filtered table's secret row mask passes through each primitive.

An op that treats rows apart, by its row rule, passes the mask on. A few that mix rows leave the
dropped ones out. Any other is refused, so a new op cannot count a dropped row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from glovebox.core.graph import Alias, Constant, Node, Stored, Streamed
from glovebox.core.op import Op
from glovebox.core.secret import Secret, constant, keeps_of, node_of, type_of
from glovebox.core.types import BOOL, DType
from glovebox.errors import UnsupportedError
from glovebox.primitives.index import Gather, ScatterAdd, Slice, SliceAdd
from glovebox.primitives.order import Argmax, Argmin
from glovebox.primitives.patches import PatchesAdd
from glovebox.primitives.product import Matmul
from glovebox.primitives.reduce import Cumsum, Max, Min, Sum
from glovebox.primitives.select import Where
from glovebox.primitives.select import mask as zero_unless
from glovebox.primitives.shape import Broadcast, Concatenate, broadcast_to


class DroppedRowsError(UnsupportedError):
    """An op cannot leave out a filtered table's dropped rows."""


@dataclass(frozen=True, eq=False)
class RowMask:
    """`keep` is bool [rows], and says which rows along `axis` of a value count.

    The axis may hold several entries of each row, as after a reshape. The row is then the outer
    index.
    """

    keep: Secret
    axis: int = 0

    def put_on(self, value: Secret) -> Secret:
        return _alias(value, self)

    def taken_off(self, value: Secret) -> Secret:
        return without_mask(value)

    def entries(self, size: int) -> Secret:
        """bool [size]: the mask for each entry of an axis of that size."""
        rows = len(self.keep)
        if size == rows:
            return self.keep
        return broadcast_to(self.keep.reshape(rows, 1), (rows, size // rows)).reshape(size)

    def aligned(self, value: Secret) -> Secret:
        """The mask, ready to broadcast against `value`."""
        after = [1] * (value.ndim - self.axis - 1)
        return self.entries(value.shape[self.axis]).reshape(value.shape[self.axis], *after)

    def filled(self, value: Secret, filler: Any = 0) -> Secret:
        """`value` without a mask, and with `filler` in the dropped rows."""
        bare, keep = without_mask(value), self.aligned(value)
        if filler == 0:
            return zero_unless(bare, keep)
        return Where()(keep, bare, constant(filler, value.dtype))

    def matches(self, other: "RowMask") -> bool:
        same = self.keep is other.keep or is_same_expression(
            node_of(self.keep), node_of(other.keep)
        )
        return same and self.axis == other.axis

    def follow(self, result: Secret, inputs: Sequence[Secret]) -> Secret:
        """What to use for `result`, just recorded on `inputs`, of which some have masks."""
        node = node_of(result)
        if isinstance(node.op, Alias):
            node.row_mask = node.inputs[0].row_mask
            return result
        if isinstance(node.op, Op):
            if (honoured := _without_dropped_rows(node.op, inputs)) is not None:
                return honoured
            if not result.size:
                node.row_mask = None
                return result
            if found := _row_by_row(node) or _moved(node, inputs):
                node.row_mask = found
                return result
        raise DroppedRowsError(_refusal(node))


def row_mask(value: Secret) -> RowMask | None:
    found: RowMask | None = node_of(value).row_mask
    return found


def without_mask(value: Secret) -> Secret:
    return _alias(value, None) if row_mask(value) else value


def masked_like(value: Secret, node: Node) -> Secret:
    """`value`, which stands in for `node`, with that node's mask or with none."""
    return value if row_mask(value) is node.row_mask else _alias(value, node.row_mask)


def narrowest(masks: Sequence[RowMask]) -> RowMask:
    """The one of these masks that the host can see to imply all the others."""
    best = masks[0]
    for other in masks[1:]:
        if other.keep is best.keep or _implies(best.keep, other.keep):
            continue
        if not _implies(other.keep, best.keep):
            raise DroppedRowsError(
                "these values come from tables that were filtered differently, or from different "
                "rows of one, so their rows do not pair up. Take them all from one filtered "
                "table, as in both = table[first & second], and slice them alike; or reduce each "
                "one first"
            )
        best = other
    return best


def _alias(value: Secret, mask: RowMask | None) -> Secret:
    node = Node(Alias(lambda g, _: [g]), (node_of(value),) * 2, type_of(value))
    node.row_mask = mask
    if node.meaning and node.meaning.found and node.meaning.found.row_mask:
        found = without_mask(Secret(node.meaning.found))
        node.meaning = replace(node.meaning, found=node_of(found))
    return Secret(node, keeps_of(value))


def _row_by_row(node: Node) -> RowMask | None:
    """The result's mask, if one of its axes holds the rows of every input that has a mask."""
    masks = {place: x.row_mask for place, x in enumerate(node.inputs) if x.row_mask}
    shapes, count = [x.type.shape for x in node.inputs], len(next(iter(masks.values())).keep)
    for axis, size in enumerate(node.type.shape):
        if size % count or not (axes := node.op.row_axes(axis, count, node.type.shape, *shapes)):
            continue
        if all(axes[place] == mask.axis for place, mask in masks.items()):
            found = narrowest(list(masks.values()))
            return found if found.axis == axis else replace(found, axis=axis)
    return None


def _moved(node: Node, inputs: Sequence[Secret]) -> RowMask | None:
    """The result's mask, if the op picks rows or joins them. The mask is moved in the same way."""
    op, masks = node.op, list(map(row_mask, inputs))
    if isinstance(op, Concatenate) and all(m.axis == op.axis for m in masks if m):
        sizes = [x.shape[op.axis] for x in inputs]
        parts = [
            mask.entries(size) if mask else Broadcast((size,))(constant(True))
            for mask, size in zip(masks, sizes, strict=True)
        ]
        return RowMask(Concatenate(0)(*parts), op.axis)
    if (mask := masks[0]) is None or any(masks[1:]):
        return None
    axis, keep = mask.axis, mask.entries(inputs[0].shape[mask.axis])
    if isinstance(op, Slice):
        return RowMask(Slice((op.starts[axis],), (op.steps[axis],), (op.shape[axis],))(keep), axis)
    if isinstance(op, Gather) and axis == 0 and inputs[1].ndim == 1:
        return RowMask(op(keep, inputs[1]))
    return None


def _without_dropped_rows(op: Op, inputs: Sequence[Secret]) -> Secret | None:
    """The op on the kept rows alone, if it runs across rows and has a way to skip the others."""
    if isinstance(op, Matmul):
        return _product(op, *inputs)
    if isinstance(op, ScatterAdd | SliceAdd | PatchesAdd):
        return _accumulated(op, *inputs)
    x = inputs[0]
    if (mask := row_mask(x)) is None:
        return None
    if isinstance(op, Sum) and mask.axis in op.axes:
        return op(mask.filled(x))
    if isinstance(op, Max) and mask.axis in op.axes:
        extreme = op(mask.filled(x, _worst(x.dtype, isinstance(op, Min))))
        if x.dtype.kind != "f":
            return extreme
        return Where()(mask.keep.sum() > 0, extreme, constant(np.nan, x.dtype))
    if isinstance(op, Cumsum) and mask.axis == op.axis:
        return mask.put_on(op(mask.filled(x)))
    if isinstance(op, Argmax) and mask.axis == op.axis:
        best = (Min if isinstance(op, Argmin) else Max)((op.axis,))(x)
        hits, size = mask.filled((x == best) | (x != x)), x.shape[op.axis]
        places = constant(np.arange(size).reshape(mask.aligned(x).shape))
        return Min((op.axis,))(Where()(hits, places, constant(size)))
    return None


def _product(op: Matmul, a: Secret, b: Secret) -> Secret | None:
    inner = a.ndim - 1, b.ndim - 2
    masks = [(mask, axis) for x, axis in zip((a, b), inner, strict=True) if (mask := row_mask(x))]
    if any(mask.axis != axis for mask, axis in masks):
        return None
    keep = narrowest([mask for mask, _ in masks]).keep
    return op(RowMask(keep, inner[0]).filled(a), RowMask(keep, inner[1]).filled(b))


def _accumulated(op: Op, total: Secret, *parts: Secret) -> Secret | None:
    """A dropped row adds nothing to a total, which gets the mask if it keeps the rows apart."""
    if row_mask(total):
        return None
    masks = [mask for mask in map(row_mask, parts) if mask]
    if len({mask.axis for mask in masks}) > 1:
        return None
    mask, (*ids, updates) = narrowest(masks), parts
    result = op(total, *map(without_mask, ids), mask.filled(updates))
    if ids:
        axis = mask.axis - ids[0].ndim + 1
        return replace(mask, axis=axis).put_on(result) if axis > 0 else result
    apart = op.row_axes(mask.axis, len(mask.keep), total.shape, total.shape, updates.shape)
    return mask.put_on(result) if apart else result


def _worst(dtype: DType, for_minimum: bool) -> Any:
    if dtype == BOOL:
        return for_minimum
    if dtype.kind == "f":
        return np.inf if for_minimum else -np.inf
    return np.iinfo(dtype).max if for_minimum else np.iinfo(dtype).min


def _implies(narrow: Secret, wide: Secret) -> bool:
    own = _terms(node_of(narrow))
    return all(
        any(is_same_expression(term, other) for other in own) for term in _terms(node_of(wide))
    )


def _terms(node: Node) -> list[Node]:
    """The conditions of which this is the conjunction."""
    terms, stack = [], [node]
    while stack:
        node = _behind_aliases(stack.pop())
        if isinstance(node.op, Op) and node.op.name in ("logical_and", "bitwise_and"):
            stack += node.inputs
        else:
            terms.append(node)
    return terms


def _behind_aliases(node: Node) -> Node:
    while isinstance(node.op, Alias):
        node = node.inputs[0]
    return node


def is_same_expression(first: Node, second: Node) -> bool:
    """Whether these are one expression, even if it was written twice."""
    seen, stack = set(), [(first, second)]
    while stack:
        a, b = pair = tuple(map(_behind_aliases, stack.pop()))
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a.type != b.type or len(a.inputs) != len(b.inputs) or not _same_op(a.op, b.op):
            return False
        stack += zip(a.inputs, b.inputs, strict=True)
    return True


def _same_op(a: object, b: object) -> bool:
    if isinstance(a, Constant) and isinstance(b, Constant):
        return np.array_equal(a.value, b.value, equal_nan=True)
    if isinstance(a, Stored) and isinstance(b, Stored):
        return a.handle is b.handle
    if isinstance(a, Streamed) and isinstance(b, Streamed):
        return (a.source, a.column) == (b.source, b.column)
    return isinstance(a, Op) and a == b


def _refusal(node: Node) -> str:
    if not isinstance(node.op, Op):
        return (
            "a filtered table's column cannot meet a tensor whose shape TensorFlow does not know "
            "yet. Give the traced function inputs of fixed shapes"
        )
    return (
        f"the op {node.op.name} would mix or single out the rows of a filtered table, and cannot "
        "leave out the dropped ones. Sums, means, variances, extremes, cumsum and x.T @ y can. To "
        "order rows, use table.sort_values; for one row or for windows of rows, take the column "
        "from the table before it was filtered"
    )
