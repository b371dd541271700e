"""Replays a graph on a filtered table's rows as if the dropped ones were not there.

The graph is traced with an unknown number of rows, so each use of that number is an op. Where it
gives a shape, it is the public number of all rows, and the new tensor gets their mask. Where it is
computed with, as in a mean, it is the secret number of kept rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.graph import ancestors
from glovebox.core.secret import Secret, as_secret, keeps_of, node_of
from glovebox.core.types import Array, TensorType
from glovebox.errors import UnsupportedError
from glovebox.ops.mask_rules import DroppedRowsError, RowMask, row_mask, without_mask
from glovebox.primitives.index import Gather, Slice
from glovebox.primitives.shape import Concatenate, concatenate
from glovebox.tensorflow.folding import can_fold, fold
from glovebox.tensorflow.text import Text

_SIZES = {"Shape", "ShapeN", "Size"}
_LIKE = {"OnesLike", "ZerosLike"}
# Ops on sizes whose results may be a multiple of the number of rows, plus a constant.
_LINEAR = {
    *("AddV2", "BroadcastArgs", "Cast", "ConcatV2", "ExpandDims", "GatherV2", "Identity", "Mul"),
    *("Pack", "Prod", "Reshape", "Slice", "Squeeze", "StridedSlice", "Sub", "Unpack"),
}
# The position of the input that gives an op's result its shape. It is 0 for all random ops.
_SHAPE_INPUT = {"BroadcastTo": 1, "Fill": 0, "Reshape": 1, "Slice": 2, "Tile": 1}
_SHAPE_INPUT |= {"Conv2DBackpropInput": 0, "Conv3DBackpropInputV2": 0}
_MIXES = "rows of a filtered table that are moved, singled out or paired with other rows"


@dataclass(frozen=True, eq=False)
class RowCount:
    """Integers that are `value` for all rows, and less by `slope` for each that `keep` drops."""

    value: Array
    slope: Array
    keep: Secret

    def of_kept_rows(self) -> Secret:
        dropped = len(self.keep) - self.keep.sum()
        return (as_secret(self.value) - dropped * self.slope).astype(self.value.dtype)


def as_operand(value: Any) -> Any:
    return value.of_kept_rows() if isinstance(value, RowCount) else value


def traced_type(value: Secret) -> TensorType:
    """Its type, with None for the size of the axis that holds a filtered table's rows."""
    mask = row_mask(value)
    shape: Any = [None if mask and a == mask.axis else n for a, n in enumerate(value.shape)]
    return TensorType(tuple(shape), value.dtype)


def is_filtered(inputs: Sequence[Any]) -> bool:
    return any(isinstance(value, RowCount) or _mask(value) for value in inputs)


def on_kept_rows(op: Any, inputs: list[Any], apply: Callable[[list[Any]], Any]) -> Sequence[Any]:
    """The op's results, for inputs that are `is_filtered`. `apply` gives its usual ones."""
    if op.type in _SIZES:
        return [_sizes(size, x) for size, x in zip(apply(inputs), inputs, strict=True)]
    if (linear := _linear(op, inputs)) is not None:
        return linear
    if op.type in ("SpaceToBatchND", "BatchToSpaceND") and (mask := _mask(inputs[0])):
        (result,) = apply([without_mask(inputs[0]), *map(as_operand, inputs[1:])])
        return [_for_blocks(mask, len(inputs[0]), len(result)).put_on(result)]
    if op.type.startswith("TensorList"):
        inputs = [x.value if _is_shape(x) else x for x in inputs]
    place = 0 if "Random" in op.type and op.op_def.input_arg[0].name == "shape" else None
    place = _SHAPE_INPUT.get(op.type, place)
    shape = None if place is None else inputs[place]
    given = [
        x.value if at == place and isinstance(x, RowCount) else as_operand(x)
        for at, x in enumerate(inputs)
    ]
    if op.type == "Range":
        raise UnsupportedError(_MIXES)
    try:
        results = apply(given)
    except DroppedRowsError:
        raise UnsupportedError(_MIXES) from None
    if op.type in _LIKE and (mask := _mask(inputs[0])):
        return [mask.put_on(as_secret(results[0]))]
    if isinstance(shape, RowCount):
        results = [_with_rows(result, shape) for result in results]
    known = {node_of(mask.keep) for mask in map(_mask, inputs) if mask}
    for mask in filter(None, map(_mask, results)):
        picked = isinstance(node_of(mask.keep).op, Slice | Gather)
        if picked and known and node_of(mask.keep) not in known:
            raise UnsupportedError(_MIXES)  # Which rows those are depends on how many are kept.
    return list(results)


def reads_mask(inputs: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether a loop's turn did more with the masks of its inputs than to pass them on."""
    before, after = _secrets(inputs), _secrets(results)
    keeps = {node_of(mask.keep) for mask in map(row_mask, before) if mask}
    keeps.update(node_of(x.keep) for x in inputs if isinstance(x, RowCount))
    if not keeps:
        return False
    given = set(map(node_of, before))
    made = ancestors(map(node_of, after), lambda node: () if node in given else node.inputs)
    return not keeps.isdisjoint(made)


def _secrets(values: Sequence[Any]) -> list[Secret]:
    items = (x for value in values for x in (value if isinstance(value, tuple) else [value]))
    return [x for x in items if isinstance(x, Secret)]


def _mask(value: Any) -> RowMask | None:
    value = value.numbers if isinstance(value, Text) else value
    return row_mask(value) if isinstance(value, Secret) else None


def _is_shape(value: Any) -> bool:
    return isinstance(value, RowCount) and value.value.ndim == 1


def _sizes(sizes: Array, x: Any) -> Any:
    """The shape or the size of `x`."""
    if isinstance(x, RowCount) or (mask := _mask(x)) is None:
        return sizes
    slope = sizes // len(mask.keep)
    if sizes.ndim:
        slope = slope * (np.arange(len(sizes)) == mask.axis)
    return RowCount(sizes, np.asarray(slope), mask.keep)


def _linear(op: Any, inputs: list[Any]) -> list[Any] | None:
    """The op on sizes, if its results grow evenly with the number of rows."""
    counts = [x for x in inputs if isinstance(x, RowCount)]
    if op.type not in _LINEAR or len({node_of(x.keep) for x in counts}) > 1:
        return None
    tries = [
        [np.asarray(x.value + more * x.slope) if isinstance(x, RowCount) else x for x in inputs]
        for more in range(3)
    ]
    if not counts or not can_fold(op, tries[0]) or op.outputs[0].dtype not in (tf.int32, tf.int64):
        return None
    if op.type in _SHAPE_INPUT and isinstance(inputs[_SHAPE_INPUT[op.type]], RowCount):
        return None
    results = []
    for a, b, c in zip(*[fold(op, one) for one in tries], strict=True):
        if not a.shape == b.shape == c.shape or not np.array_equal(b - a, c - b):
            return None
        results.append(RowCount(a, np.asarray(b - a), counts[0].keep) if (b - a).any() else a)
    return results


def _for_blocks(mask: RowMask, before: int, after: int) -> RowMask:
    """Around a dilated convolution, the whole batch is repeated for each block, and then joined."""
    keep = node_of(mask.keep)
    if not mask.axis and after >= before:
        return mask if after == before else RowMask(concatenate([mask.keep] * (after // before)))
    repeated = isinstance(keep.op, Concatenate) and len(set(keep.inputs)) == 1
    if mask.axis or not repeated or len(keep.inputs) * after != before:
        raise UnsupportedError(_MIXES)
    return RowMask(Secret(keep.inputs[0], keeps_of(mask.keep)))


def _with_rows(result: Any, shape: RowCount) -> Any:
    """A result whose shape came from the number of rows, with their mask."""
    (axis, *others), mask = np.flatnonzero(shape.slope).tolist(), _mask(result)
    if others or (mask and mask.axis != axis):
        raise UnsupportedError(_MIXES)
    if mask or isinstance(result, Text):
        return result
    if shape.value[axis] != shape.slope[axis] * len(shape.keep):
        raise UnsupportedError(_MIXES)
    return RowMask(shape.keep, axis).put_on(as_secret(result))
