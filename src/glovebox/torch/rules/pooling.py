"""Max and average pooling, with regular or adaptive windows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT32, INT64, Array, Shape, TensorType, require
from glovebox.ops.select import where
from glovebox.ops.shape import pad
from glovebox.primitives.select import mask
from glovebox.torch.images import (
    MOST_TAPS,
    adjoint,
    as_images,
    from_images,
    per_axis,
    taken,
    taps,
    weighted,
)
from glovebox.torch.rules.registry import overload, rule


class _PoolAxis(NamedTuple):
    """The windows along one spatial axis. `places` is [taps, windows], and may leave the axis."""

    size: int
    places: Array

    @property
    def inside(self) -> Array:
        """The places, with -1 for those outside the axis."""
        return np.where((self.places >= 0) & (self.places < self.size), self.places, -1)


def _regular(size: int, width: int, step: int, margin: int, gap: int, ceil: bool) -> _PoolAxis:
    require(min(width, step, gap) > 0, "the kernel size, stride and dilation must be positive")
    reach = (width - 1) * gap + 1
    require(0 <= margin <= reach // 2, "the padding must be between 0 and half of the kernel")
    count = (size + 2 * margin - reach + (step - 1) * ceil) // step + 1
    if ceil and (count - 1) * step >= size + margin:  # No window starts in the padding at the end.
        count -= 1
    require(count > 0, f"a kernel of {reach} does not fit an axis of {size + 2 * margin}")
    return _PoolAxis(size, np.add.outer(np.arange(width) * gap, np.arange(count) * step - margin))


def _adaptive(size: int, count: int) -> _PoolAxis:
    require(size > 0, "an empty axis cannot be pooled")
    starts = np.arange(count) * size // count
    ends = -(-np.arange(1, count + 1) * size // count)
    places = np.add.outer(np.arange((ends - starts).max(initial=1)), starts)
    return _PoolAxis(size, np.where(places < ends, places, -1))


def _adaptive_axes(x: Secret, counts: Sequence[int]) -> list[_PoolAxis]:
    return list(map(_adaptive, x.shape[-len(counts) :], counts))


class _Sliding(NamedTuple):
    """Regular windows. Each field but the last has an entry for each spatial axis."""

    window: Shape
    strides: Shape
    padding: Shape
    dilations: Shape
    ceil_mode: bool

    @classmethod
    def of(
        cls,
        rank: int,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        ceil_mode: bool = False,
    ) -> "_Sliding":
        given = (kernel_size, stride or kernel_size, padding, dilation)
        window, strides, margins, gaps = (per_axis(values, rank) for values in given)
        return cls(window, strides, margins, gaps, ceil_mode)

    def axes(self, x: Secret) -> list[_PoolAxis]:
        each = zip(x.shape[-len(self.window) :], *self[:4], strict=True)
        return [_regular(*numbers, ceil=self.ceil_mode) for numbers in each]

    def taps(self, images: Secret, axes: list[_PoolAxis], fill: float) -> list[Secret]:
        margins = [(-a.places.min(), max(a.places.max() + 1 - a.size, 0)) for a in axes]
        padded = pad(images, [(0, 0), *margins, (0, 0)], constant_values=fill)
        counts = tuple(axis.places.shape[1] for axis in axes)
        return taps(padded, self.window, self.strides, self.dilations, counts)


def _positions(axes: list[_PoolAxis]) -> Array:
    """[taps, *windows, 1]: where each tap is in the flattened image, or -1 if it is outside."""
    flat, inside = np.zeros((), INT64), np.ones((), bool)
    for axis in axes:
        flat = np.add.outer(flat * axis.size, axis.places)
        inside = np.logical_and.outer(inside, axis.inside >= 0)
    require(math.prod(axis.size for axis in axes) < 2**31, "an image has too many pixels")
    found = np.where(inside, flat, -1).astype(INT32)
    found = found.transpose(*range(0, found.ndim, 2), *range(1, found.ndim, 2))
    return found.reshape(math.prod(found.shape[: len(axes)]), *found.shape[len(axes) :], 1)


def _looked_up(images: Secret, axes: list[_PoolAxis]) -> Secret:
    """[batch, taps, *windows, channels], with zeros outside the image."""
    pixels = images.reshape(len(images), math.prod(images.shape[1:-1]), images.shape[-1])
    return taken(pixels, _positions(axes)[..., 0], 1)


def _lowest(x: Secret) -> Any:
    return -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min


def _max_pool(x: Secret, axes: list[_PoolAxis], sliding: _Sliding | None) -> tuple[Secret, Secret]:
    """As in PyTorch, the first of equal values wins, but the last NaN."""
    images, positions = as_images(x, len(axes)), _positions(axes)
    if sliding and len(positions) <= MOST_TAPS:
        largest, index = _scan_taps(sliding.taps(images, axes, _lowest(x)), positions)
    else:
        largest, index = _reduce_taps(_looked_up(images, axes), positions)
    return from_images(largest, x.ndim), from_images(index.astype(INT64), x.ndim)


def _scan_taps(seen: list[Secret], positions: Array) -> tuple[Secret, Secret]:
    firsts = np.take_along_axis(positions, (positions >= 0).argmax(0)[None], 0)[0]
    largest, index = seen[0], full(TensorType(seen[0].shape, INT32), 0) + firsts
    for tap, position in zip(seen[1:], positions[1:], strict=True):
        wins = (tap > largest) | (tap != tap)
        largest, index = where(wins, tap, largest), where(wins, position, index)
    return largest, index


def _reduce_taps(seen: Secret, positions: Array) -> tuple[Secret, Secret]:
    inside = constant(positions >= 0)
    values = where(inside, seen, _lowest(seen))
    ties = inside & (values == values.max(1, keepdims=True))
    first = where(ties, positions, np.iinfo(INT32).max).min(1)
    last_nan = where(values != values, positions, -1).max(1)
    index = where(last_nan >= 0, last_nan, first)
    return mask(values, index[:, None] == positions).sum(1).astype(seen.dtype), index


def _max_pool_backward(
    g: Secret, x: Secret, indices: Secret, axes: list[_PoolAxis], sliding: _Sliding | None
) -> Secret:
    """Each tap is compared with the indices, since a scatter to secret places would be slow."""
    images, g, index = (as_images(y, len(axes)) for y in (x, g, indices))
    positions, index = _positions(axes), index.astype(INT32)

    def chosen(source: Secret) -> Secret:
        if not sliding or len(positions) > MOST_TAPS:
            return mask(_looked_up(source, axes), index[:, None] == positions).sum(1)
        pairs = zip(sliding.taps(source, axes, 0), positions, strict=True)
        first, *rest = (mask(tap, index == position) for tap, position in pairs)
        return sum(rest, first)

    return from_images(adjoint(chosen, images.shape, g), x.ndim)


def _max_pool_sliding(rank: int, x: Secret, *options: Any) -> tuple[Secret, Secret]:
    sliding = _Sliding.of(rank, *options)
    return _max_pool(x, sliding.axes(x), sliding)


def _max_pool_sliding_backward(rank: int, g: Secret, x: Secret, *options: Any) -> Secret:
    sliding = _Sliding.of(rank, *options[:-1])
    return _max_pool_backward(g, x, options[-1], sliding.axes(x), sliding)


def _max_pool_adaptive(rank: int, x: Secret, counts: Sequence[int]) -> tuple[Secret, Secret]:
    return _max_pool(x, _adaptive_axes(x, per_axis(counts, rank)), None)


def _max_pool_adaptive_backward(rank: int, g: Secret, x: Secret, indices: Secret) -> Secret:
    return _max_pool_backward(g, x, indices, _adaptive_axes(x, g.shape[-rank:]), None)


def _average(x: Secret, axes: list[_PoolAxis], divisors: Sequence[Array | int]) -> Secret:
    """One axis after another, each with its share of the divisor."""
    require(x.dtype.kind == "f", f"it takes floats, not {x.dtype}")
    images = as_images(x, len(axes))
    for number, (axis, divisor) in enumerate(zip(axes, divisors, strict=True), 1):
        images = weighted(images, axis.inside, np.ones(axis.places.shape) / divisor, number)
    return from_images(images, x.ndim)


def _avg_pool(
    rank: int,
    x: Secret,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Secret:
    sliding = _Sliding.of(rank, kernel_size, stride, padding, 1, ceil_mode)
    axes = sliding.axes(x)
    if divisor_override is not None:
        require(divisor_override != 0, "the divisor cannot be zero")
        return _average(x, axes, [divisor_override, *[1] * (rank - 1)])
    counted = [
        axis.places < axis.size + margin if count_include_pad else axis.inside >= 0
        for axis, margin in zip(axes, sliding.padding, strict=True)
    ]
    return _average(x, axes, [own.sum(0) for own in counted])


def _avg_pool_backward(rank: int, g: Secret, x: Secret, *options: Any) -> Secret:
    return adjoint(lambda source: _avg_pool(rank, source, *options), x.shape, g)


def _avg_pool_adaptive(rank: int, x: Secret, counts: Sequence[int]) -> Secret:
    axes = _adaptive_axes(x, per_axis(counts, rank))
    return _average(x, axes, [(axis.places >= 0).sum(0) for axis in axes])


def _avg_pool_adaptive_backward(rank: int, g: Secret, x: Secret) -> Secret:
    return adjoint(lambda source: _avg_pool_adaptive(rank, source, g.shape[-rank:]), x.shape, g)


_RULES: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool_sliding,
    "max_pool{}d_with_indices_backward": _max_pool_sliding_backward,
    "adaptive_max_pool{}d": _max_pool_adaptive,
    "adaptive_max_pool{}d_backward": _max_pool_adaptive_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _avg_pool_adaptive,
    "_adaptive_avg_pool{}d_backward": _avg_pool_adaptive_backward,
}
for _name, _body in _RULES.items():
    for _rank in (2, 3):  # PyTorch pools one axis as two.
        rule(overload(_name.format(_rank)))(functools.partial(_body, _rank))
