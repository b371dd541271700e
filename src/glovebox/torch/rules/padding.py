"""Padding, and the ops that rearrange an image's pixels."""

import math
from collections.abc import Sequence

from glovebox.core.secret import Secret
from glovebox.core.types import require
from glovebox.ops.shape import along, concatenate, flip, moveaxis, pad
from glovebox.primitives.patches import Patches
from glovebox.primitives.shape import broadcast_to
from glovebox.torch.images import adjoint, as_images, from_images, per_axis, zero_padded
from glovebox.torch.rules.registry import aten, rule


def _pairs(padding: Sequence[int]) -> list[tuple[int, int]]:
    """PyTorch lists the last axis first."""
    require(len(padding) % 2 == 0, "the padding needs two numbers for each axis")
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


def _cropped(x: Secret, pairs: Sequence[tuple[int, int]]) -> Secret:
    """Negative padding cuts an axis."""
    ends = [(-min(a, 0), size + min(b, 0)) for size, (a, b) in zip(x.shape, pairs, strict=True)]
    require(all(start <= stop for start, stop in ends), "the padding cuts off more than there is")
    return x[tuple(slice(*pair) for pair in ends)]


@rule(aten.constant_pad_nd.default)
def constant_pad(x: Secret, padding: Sequence[int], value: float = 0) -> Secret:
    pairs = _pairs(padding)
    require(len(pairs) <= x.ndim, f"the padding is for more axes than the input's {x.ndim}")
    pairs = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    added = [(max(before, 0), max(after, 0)) for before, after in pairs]
    return pad(_cropped(x, pairs), added, constant_values=x.dtype.type(value)) if pairs else x


def _extended(x: Secret, padding: Sequence[int], reflects: bool) -> Secret:
    pairs = _pairs(padding)
    images = as_images(x, len(pairs))
    for axis, pair in enumerate(pairs, 1):
        before, after = (max(width, 0) for width in pair)
        start = _margin(images, axis, before, reflects)
        end = _margin(flip(images, axis), axis, after, reflects)
        images = concatenate([start, images, flip(end, axis)], axis) if before or after else images
    return from_images(_cropped(images, [(0, 0), *pairs, (0, 0)]), x.ndim)


def _margin(x: Secret, axis: int, width: int, reflects: bool) -> Secret:
    """What comes before the start of an axis."""
    if reflects:
        size = x.shape[axis]
        require(width < size, f"a reflection of {width} needs a longer axis than {size}")
        return x[along(axis, slice(width, 0, -1))]
    return broadcast_to(x[along(axis, slice(1))], (*x.shape[:axis], width, *x.shape[axis + 1 :]))


@rule(*[getattr(aten, f"reflection_pad{rank}d").default for rank in (1, 2, 3)])
def reflection_pad(x: Secret, padding: Sequence[int]) -> Secret:
    return _extended(x, padding, reflects=True)


@rule(*[getattr(aten, f"reflection_pad{rank}d_backward").default for rank in (1, 2, 3)])
def reflection_pad_backward(g: Secret, x: Secret, padding: Sequence[int]) -> Secret:
    return adjoint(lambda source: _extended(source, padding, reflects=True), x.shape, g)


@rule(*[getattr(aten, f"replication_pad{rank}d").default for rank in (1, 2, 3)])
def replication_pad(x: Secret, padding: Sequence[int]) -> Secret:
    return _extended(x, padding, reflects=False)


@rule(*[getattr(aten, f"replication_pad{rank}d_backward").default for rank in (1, 2, 3)])
def replication_pad_backward(g: Secret, x: Secret, padding: Sequence[int]) -> Secret:
    return adjoint(lambda source: _extended(source, padding, reflects=False), x.shape, g)


def _columns(x: Secret, *options: Sequence[int]) -> Secret:
    window, dilations, padding, strides = (per_axis(values, 2) for values in options)
    require(min(padding) >= 0, "the padding cannot be negative")
    images = zero_padded(as_images(x, 2), [(margin, margin) for margin in padding])
    patches = Patches(window, strides, dilations)(images).transpose(0, 5, 3, 4, 1, 2)
    return patches.reshape(
        *x.shape[:-3], math.prod(patches.shape[1:4]), math.prod(patches.shape[4:])
    )


@rule(aten.im2col.default)
def unfold(x: Secret, *options: Sequence[int]) -> Secret:
    return _columns(x, *options)


@rule(aten.col2im.default)
def fold(x: Secret, size: Sequence[int], window: Sequence[int], *options: Sequence[int]) -> Secret:
    require(x.ndim in (2, 3), "it needs 2 axes, or 3 with a batch")
    shape = (*x.shape[:-2], x.shape[-2] // math.prod(window), *size)
    return adjoint(lambda source: _columns(source, window, *options), shape, x)


@rule(aten.pixel_shuffle.default)
def pixel_shuffle(x: Secret, factor: int) -> Secret:
    require(x.ndim > 2 and factor > 0, "it needs at least 3 axes, and a positive factor")
    *batch, channels, height, width = x.shape
    require(channels % factor**2 == 0, f"{channels} channels do not divide by {factor} squared")
    split = x.reshape(*batch, channels // factor**2, factor, factor, height, width)
    shuffled = moveaxis(split, (-4, -3), (-3, -1))
    return shuffled.reshape(*split.shape[:-4], height * factor, width * factor)


@rule(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: Secret, factor: int) -> Secret:
    require(x.ndim > 2 and factor > 0, "it needs at least 3 axes, and a positive factor")
    *batch, channels, height, width = x.shape
    require(height % factor == 0 == width % factor, f"{height} x {width} must divide by {factor}")
    split = x.reshape(*batch, channels, height // factor, factor, width // factor, factor)
    shuffled = moveaxis(split, (-3, -1), (-4, -3))
    return shuffled.reshape(*batch, channels * factor**2, height // factor, width // factor)
