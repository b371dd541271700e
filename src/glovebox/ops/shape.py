"""Functions that rearrange a tensor without changing its values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glovebox.core.function import function
from glovebox.core.secret import Secret, as_secret, with_gradient
from glovebox.core.types import require
from glovebox.ops.axes import Axes, as_axes, as_axis, as_ints
from glovebox.ops.meaning import concatenated, meaning_of, same_width
from glovebox.ops.operands import convert, promote
from glovebox.ops.sliding import stacked_as_windows
from glovebox.primitives.shape import Broadcast, Concatenate, Reshape, Transpose
from glovebox.primitives.shape import along as along


@function
def reshape(x: Any, shape: int | Sequence[int]) -> Secret:
    """The same elements in another shape. One size may be -1."""
    secret, sizes = as_secret(x), as_ints(shape, "a size (for an unknown one, use -1 or tf.shape)")
    require(sizes.count(-1) <= 1 and min(sizes, default=0) >= -1, f"{sizes} is not a shape")
    if -1 in sizes:
        rest = -math.prod(sizes)
        require(rest and secret.size % rest == 0, f"cannot reshape {secret.shape} to {sizes}")
        sizes = tuple(secret.size // rest if size == -1 else size for size in sizes)
    return secret if sizes == secret.shape else Reshape(sizes)(secret)


@function
def transpose(x: Any, axes: Sequence[int] | None = None) -> Secret:
    """Reorder the axes; by default, reverse them."""
    secret = as_secret(x)
    order = tuple(reversed(range(secret.ndim))) if axes is None else as_axes(axes, secret.ndim)
    return secret if order == tuple(range(secret.ndim)) else Transpose(order)(secret)


@function
def moveaxis(x: Any, source: Axes, destination: Axes) -> Secret:
    """Move some axes to new positions, and leave the others in their order."""
    x = as_secret(x)
    sources, places = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    require(len(sources) == len(places), "source and destination must be equally long")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


@function
def swapaxes(x: Any, axis1: int, axis2: int) -> Secret:
    """Exchange two axes."""
    x = as_secret(x)
    first, second = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(a, a) for a in range(x.ndim)])


@function
def broadcast_to(x: Any, shape: int | Sequence[int]) -> Secret:
    """Repeat along new axes and axes of size 1."""
    secret, sizes = as_secret(x), as_ints(shape, "a size")
    return secret if sizes == secret.shape else Broadcast(sizes)(secret)


@function
def expand_dims(x: Any, axis: int | Sequence[int]) -> Secret:
    """Insert axes of size 1."""
    x = as_secret(x)
    rank = x.ndim + len(as_ints(axis, "an axis"))
    new, sizes = as_axes(axis, rank), iter(x.shape)
    return reshape(x, [1 if place in new else next(sizes) for place in range(rank)])


@function
def squeeze(x: Any, axis: Axes = None) -> Secret:
    """Remove axes of size 1."""
    x = as_secret(x)
    ones = [place for place, size in enumerate(x.shape) if size == 1]
    axes = ones if axis is None else as_axes(axis, x.ndim)
    require(set(axes) <= set(ones), "only an axis of size 1 can be removed")
    return reshape(x, [size for place, size in enumerate(x.shape) if place not in axes])


@function
def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Secret:
    """Join along an existing axis. With `axis=None`, flatten first."""
    require(len(arrays), "there is nothing to join")
    given = same_width(list(arrays))
    parts = promote(*given)
    if axis is None:
        parts, axis = [reshape(part, part.size) for part in parts], 0
        given = [reshape(x, x.size) if meaning_of(x) else x for x in given]
    place = as_axis(axis, parts[0].ndim)
    return parts[0] if len(parts) == 1 else concatenated(given, Concatenate(place)(*parts))


@function
def stack(arrays: Sequence[Any], axis: int = 0) -> Secret:
    """Join tensors of one shape along a new axis."""
    require(len(arrays), "there is nothing to stack")
    given = same_width(list(arrays))
    # A cast would drop a part's meaning, so `concatenate` promotes those that have one.
    parts = [x if meaning_of(x) else part for x, part in zip(given, promote(*given), strict=True)]
    require(len({part.shape for part in parts}) == 1, "all parts must have the same shape")
    if (windows := stacked_as_windows(parts, as_axis(axis, parts[0].ndim + 1))) is not None:
        return windows
    return concatenate([expand_dims(part, axis) for part in parts], axis)


@function
def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Secret]:
    """Cut into a number of equal parts, or at the given positions."""
    x = as_secret(x)
    axis = as_axis(axis, x.ndim)
    length = x.shape[axis]
    cuts = as_ints(indices_or_sections, "a position")
    if np.ndim(indices_or_sections) == 0:
        (count,) = cuts
        require(count > 0 and length % count == 0, f"{length} does not split into {count} parts")
        cuts = tuple(length // count * part for part in range(1, count))
    return [x[along(axis, slice(*ends))] for ends in itertools.pairwise((0, *cuts, length))]


@function
def flip(x: Any, axis: Axes = None) -> Secret:
    """Reverse the order along some axes; by default, along all."""
    secret = as_secret(x)
    axes = as_axes(axis, secret.ndim)
    return secret[tuple(slice(None, None, -1 if a in axes else 1) for a in range(secret.ndim))]


@function
def tile(x: Any, reps: int | Sequence[int]) -> Secret:
    """Repeat the whole tensor `reps` times along each axis."""
    x, counts = as_secret(x), as_ints(reps, "a count")
    require(min(counts, default=0) >= 0, f"counts cannot be negative, got {counts}")
    rank = max(x.ndim, len(counts))
    x = reshape(x, (1,) * (rank - x.ndim) + x.shape)
    for axis, count in enumerate((1,) * (rank - len(counts)) + counts):
        if count != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = broadcast_to(expand_dims(x, axis), (*before, count, size, *after))
            x = reshape(copies, (*before, count * size, *after))
    return as_secret(x)


@function
def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Secret:
    """Extend each axis at both ends. `mode` is constant, edge, reflect, symmetric or wrap."""
    x = as_secret(x)
    modes = ("constant", "edge", "reflect", "symmetric", "wrap")
    require(mode in modes, f"mode must be one of {', '.join(modes)}, not {mode!r}")
    widths = np.asarray(pad_width)
    require(widths.dtype.kind in "iu" or not widths.size, "pad_width must hold plain integers")
    require((widths >= 0).all(), "pad_width cannot be negative")
    fills = convert(constant_values, x.dtype)
    for name, shape in (("pad_width", widths.shape), ("constant_values", fills.shape)):
        sizes = zip(reversed(shape), (2, x.ndim), strict=False)
        fits = len(shape) <= 2 and all(size in (1, whole) for size, whole in sizes)
        require(fits, f"{name} must give a pair for each of {x.ndim} axes, not shape {shape}")
    fills = broadcast_to(fills, (x.ndim, 2)) if fills.ndim else fills
    for axis, pair in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
        if not any(pair):
            continue
        if mode == "constant":
            before, after = (
                broadcast_to(
                    fills[axis, end] if fills.ndim else fills,
                    (*x.shape[:axis], width, *x.shape[axis + 1 :]),
                )
                for end, width in enumerate(pair)
            )
            x = concatenate([before, x, after], axis)
        else:
            require(x.shape[axis], f"an empty axis cannot be extended with mode {mode!r}")
            x = x[along(axis, np.pad(np.arange(x.shape[axis]), pair, mode))]  # type: ignore[call-overload]
    return as_secret(x)


@function
def stop_gradient(x: Any) -> Secret:
    """The same value, through which no gradient flows."""
    return with_gradient(as_secret(x), None)
