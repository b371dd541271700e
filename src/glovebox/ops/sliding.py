"""Sliding windows, as a view. `rows/` makes them a batch at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from glovebox.core.function import function
from glovebox.core.graph import Node
from glovebox.core.registry import FUNCTIONS
from glovebox.core.secret import Secret, as_secret, keeps_of, node_of, with_gradient
from glovebox.core.types import require
from glovebox.ops.axes import Axes, as_axis, as_ints
from glovebox.ops.meaning import has_kind
from glovebox.primitives.index import Slice
from glovebox.primitives.patches import Patches
from glovebox.primitives.shape import Reshape


@function
def sliding_window_view(x: Any, window_shape: int | Sequence[int], axis: Axes = None) -> Secret:
    """Every run of so many neighbours along an axis, on a new last axis. Nothing is copied.

    For [rows, features] and `axis=0`, its `.mT` is Keras's [windows, steps, features].
    """
    windows, sizes = as_secret(x), as_ints(window_shape, "a window's size")
    rank = windows.ndim
    axes = range(rank) if axis is None else [as_axis(a, rank) for a in as_ints(axis, "an axis")]
    require(
        len(sizes) == len(axes),
        f"window_shape has {len(sizes)} sizes for {len(axes)} axes; for windows of rows, pass "
        "one size and axis=0",
    )
    require(not has_kind(windows, "id"), "an id takes the last axis, so a window cannot go there")
    for size, along in zip(sizes, axes, strict=True):
        length = windows.shape[along]
        require(0 < size <= length, f"a window must have 1 to {length} entries, not {size}")
        windows = _slide(windows, along, size)
        windows = windows.transpose(
            [*(a for a in range(windows.ndim) if a != along + 1), along + 1]
        )
    return windows


FUNCTIONS["lib.stride_tricks.sliding_window_view"] = sliding_window_view


def stacked_as_windows(parts: Sequence[Secret], axis: int) -> Secret | None:
    """stack(parts, axis) as a view, if they are overlapping runs of one value's rows.

    That is so for the windows themselves, and for slices that are each shifted a step further.
    """
    slices = [_slice_behind(node_of(part)) for part in parts]
    if len(slices) < 2 or not all(isinstance(node.op, Slice) for node in slices):
        return None
    if has_kind(parts[0], "id") or not parts[0].size:
        return None
    first, count = slices[0].op, len(parts)
    (start, *others), rows = first.starts, first.shape[0]
    shift, source = slices[1].op.starts[0] - start, slices[0].inputs[0]
    if not (0 < shift < rows and first.steps[0] == 1 and parts[0].shape[:1] == (rows,)):
        return None
    for place, node in enumerate(slices):
        shifted = replace(first, starts=(start + place * shift, *others))
        if node.op != shifted or node.inputs[0] is not source:
            return None
    covered = replace(first, shape=(rows + (count - 1) * shift, *first.shape[1:]))
    series = covered(Secret(source, keeps_of(parts[0]))).reshape(
        covered.shape[0], *parts[0].shape[1:]
    )
    stacked = _slide(series, 0, count, gap=shift) if axis else _slide(series, 0, rows, step=shift)
    if axis > 1:
        stacked = stacked.transpose([0, *range(2, axis + 1), 1, *range(axis + 1, stacked.ndim)])
    lead = (slice(None),) * axis
    return with_gradient(
        stacked, lambda g, *_: [g[(*lead, place)] for place in range(count)], tuple(parts)
    )


def _slice_behind(node: Node) -> Node:
    """An index that drops or adds an axis, as in x[1:, 0], is a slice and then a reshape."""
    return node.inputs[0] if isinstance(node.op, Reshape) else node


def _slide(x: Secret, axis: int, size: int, step: int = 1, gap: int = 1) -> Secret:
    """`axis` as two: the windows, `step` apart, and each one's `size` entries, `gap` apart."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    lines = x.reshape(math.prod(before), x.shape[axis], math.prod(after))
    patches = Patches((size,), (step,), (gap,))(lines)
    return patches.reshape(*before, *patches.shape[1:3], *after)
