"""Rules for slices. One of a fixed size may start at a place that is not known while tracing."""

from typing import Any

import numpy as np

from glovebox.core.graph import Alias, Constant, Node
from glovebox.core.op import Op
from glovebox.core.secret import Secret, as_secret, keeps_of, node_of
from glovebox.core.types import INT32, INT64
from glovebox.errors import UnsupportedError
from glovebox.ops.index import gather_along
from glovebox.ops.select import where
from glovebox.ops.shape import along
from glovebox.primitives.select import Cast
from glovebox.primitives.shape import Concatenate, Reshape
from glovebox.tensorflow.rules.registry import RuleContext, rule, static


@rule("Slice")
def _slice(context: RuleContext, x: Any, begin: Any, sizes: Any) -> Secret:
    x = as_secret(x)
    for axis, size in enumerate(static(sizes)):
        start = _entry(begin, axis)
        if isinstance(start, Secret) and size >= 0:
            x = _run_from(x, axis, start, size)
        else:
            x = x[along(axis, slice(_plain(start), None if size < 0 else start + size))]
    return as_secret(x)


@rule("StridedSlice")
def _strided_slice(context: RuleContext, x: Any, begin: Any, end: Any, strides: Any) -> Secret:
    masks = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    flags = {name: context.attr(f"{name}_mask") for name in masks}
    x, axis, index = as_secret(x), 0, list[Any]()
    for position, step in enumerate(static(strides)):
        has = {name for name, bits in flags.items() if bits >> position & 1}
        if "ellipsis" in has:
            index.append(...)
            later = range(position + 1, len(strides))
            axis = x.ndim - sum(not flags["new_axis"] >> place & 1 for place in later)
            continue
        if "new_axis" in has:
            index.append(None)
            continue
        start = None if "begin" in has else _entry(begin, position)
        stop = None if "end" in has else _entry(end, position)
        if "shrink_axis" in has:
            index.append(_entry(begin, position))
        elif (
            step == 1 and isinstance(start, Secret) and (size := _distance(start, stop)) is not None
        ):
            # A negative start counts from the end, unless the stop is not negative too.
            x = _run_from(x, axis, where(start + size < 0, start + x.shape[axis], start), size)
            index.append(slice(None))
        else:
            index.append(slice(_plain(start), _plain(stop), step))
        axis += 1
    return as_secret(x[tuple(index)])


def _run_from(x: Secret, axis: int, start: Secret, size: int) -> Secret:
    """TensorFlow would raise, or give a shorter slice, if it left the axis. Here it is NaN or 0."""
    if size > x.shape[axis]:
        raise UnsupportedError(f"a slice of {size} entries from an axis of {x.shape[axis]}")
    inside = (start >= 0) & (start <= x.shape[axis] - size)
    run = gather_along(x, where(inside, start.astype(INT64) + np.arange(size), -1), axis)
    return where(inside, run, np.nan) if x.dtype.kind == "f" else run


def _entry(vector: Any, position: int) -> Any:
    """An int if it is known, as some entries of a stack of bounds are, or else a Secret."""
    if isinstance(vector, np.ndarray):
        return int(vector[position])
    node = node_of(vector)
    if not isinstance(node.op, Concatenate) or len(node.inputs) != len(vector):
        return vector[position]
    node = _unwrapped(node.inputs[position])
    known = _known(node)
    return Secret(node, keeps_of(vector)).reshape(()) if known is None else known


def _known(node: Node) -> int | None:
    """The value of a constant. One that `box.encrypt` sent counts as data."""
    is_plain = isinstance(node.op, Constant) and node.runtime is None
    return int(node.op.value.item()) if is_plain else None


def _unwrapped(node: Node) -> Node:
    """The integer that a node only reshapes or widens."""
    while isinstance(node.op, Alias | Reshape) or (
        isinstance(node.op, Cast)
        and node.inputs[0].type.dtype == INT32
        and node.type.dtype == INT64
    ):
        node = node.inputs[0]
    return node


def _distance(start: Secret, stop: Any) -> int | None:
    """`size`, if `stop` was written as start + size."""
    if not isinstance(stop, Secret):
        return None
    first, total = _unwrapped(node_of(start)), _unwrapped(node_of(stop))
    if not isinstance(total.op, Op) or total.op.name != "add":
        return None
    terms = list(map(_unwrapped, total.inputs))
    size = _known(terms[terms[0] is first]) if first in terms else None
    return size if size is not None and size >= 0 else None


def _plain(bound: Any) -> Any:
    if isinstance(bound, Secret):
        raise UnsupportedError(
            "a size that depends on data or on a variable (write it as x[start : start + size])"
        )
    return bound
