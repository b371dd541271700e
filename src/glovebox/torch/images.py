"""What the rules for images share. They compute with channels last, as the enclave's kernels do.

`client/channels_last.py` sees to it that the transposes between two layers cancel.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from glovebox.client.channels_last import to_first, to_last
from glovebox.core.autodiff import full, vjp
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT64, Array, Shape, TensorType, require
from glovebox.ops.index import gather_along
from glovebox.ops.shape import along
from glovebox.primitives.index import SliceAdd

# With more taps than this, a window is looked up and reduced, in place of one op for each tap.
MOST_TAPS = 27
_LONG_SUM, _PIECES = 1 << 16, 8


def channels_last(x: Secret) -> Secret:
    return to_last(x.ndim)(x) if x.ndim > 2 else x


def channels_first(x: Secret) -> Secret:
    return to_first(x.ndim)(x) if x.ndim > 2 else x


def as_images(x: Secret, rank: int) -> Secret:
    """[batch, *space, channels], with `rank` spatial axes. One image becomes a batch of one."""
    require(
        x.ndim - rank in (1, 2),
        f"the input needs {rank + 1} axes, or {rank + 2} with a batch, and has shape {x.shape}",
    )
    return channels_last(x if x.ndim == rank + 2 else x.reshape(1, *x.shape))


def from_images(images: Secret, ndim: int) -> Secret:
    """The reverse of `as_images`, for an input that had `ndim` axes."""
    x = channels_first(images)
    return x.reshape(x.shape[-ndim:])


def per_axis(values: int | Sequence[int], rank: int) -> Shape:
    numbers = (values,) if isinstance(values, int) else tuple(values)
    require(len(numbers) in (1, rank), f"expected 1 or {rank} numbers, not {list(numbers)}")
    return numbers * (rank // len(numbers))


def adjoint(linear: Callable[[Secret], Secret], shape: Sequence[int], g: Secret) -> Secret:
    """The gradient of a linear function of a tensor of this `shape`, for the cotangent `g`."""
    require(g.dtype.kind == "f", f"it takes floats, not {g.dtype}")
    zeros = full(TensorType(tuple(shape), g.dtype), 0)
    result = linear(zeros)
    require(result.shape == g.shape, f"expected shape {result.shape}, not {g.shape}")
    (found,) = vjp([result], [zeros], [g])
    return zeros if found is None else found


def zero_padded(x: Secret, margins: Sequence[tuple[int, int]]) -> Secret:
    """With zeros round each spatial axis. It is copied once, where `pad` copies for each axis."""
    pairs = [(0, 0), *margins, (0, 0)]
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    if shape == x.shape:
        return x
    inside = SliceAdd(tuple(before for before, _ in pairs), (1,) * x.ndim)
    return inside(full(TensorType(shape, x.dtype), 0), x)


def taken(x: Secret, places: Array, axis: int) -> Secret:
    """The entries at these plain `places` along an axis. A place of -1 gives zeros."""
    steps = np.unique(np.diff(places)).tolist() if places.ndim == 1 else []
    if len(steps) == 1 and steps[0] > 0 and places[0] >= 0:
        return x[along(axis, slice(places[0], places[-1] + 1, steps[0]))]
    return gather_along(x, constant(places, INT64), axis)


def weighted(x: Secret, places: Array, weights: Array, axis: int) -> Secret:
    """Resamples an axis. Both arrays are [taps, new size], and the taps are added up."""
    factors = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    if len(places) > MOST_TAPS:
        return (taken(x, places, axis) * factors).sum(axis)
    first, *rest = (taken(x, tap, axis) * own for tap, own in zip(places, factors, strict=True))
    total: Secret = sum(rest, first)
    return total


def taps(x: Secret, window: Shape, strides: Shape, dilations: Shape, counts: Shape) -> list[Secret]:
    """For each place in a window, what it sees: [batch, *counts, channels]."""
    axes = [
        [slice(tap * gap, tap * gap + (count - 1) * step + 1, step) for tap in range(size)]
        for size, step, gap, count in zip(window, strides, dilations, counts, strict=True)
    ]
    return [x[(slice(None), *slices)] for slices in itertools.product(*axes)]


def channel_sums(x: Secret) -> Secret:
    """The sum over all axes but the last. A long one is taken in pieces, which threads share."""
    rows, channels = math.prod(x.shape[:-1]), x.shape[-1]
    pieces = math.gcd(rows, _PIECES) if x.size >= _LONG_SUM else 1
    return x.reshape(pieces, rows // pieces, channels).sum(1).sum(0)
