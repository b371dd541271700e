"""Rules for resizing and warping images.

A pixel of the result reads the same few pixels as in TensorFlow, so a NaN spreads no further.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.secret import Secret, as_secret, constant, with_gradient
from glovebox.core.types import FLOAT32, INT32, INT64, Array
from glovebox.errors import UnsupportedError
from glovebox.linalg import inv
from glovebox.ops.elementwise import clip, floor
from glovebox.ops.index import gather_along
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate, pad
from glovebox.primitives.index import gather
from glovebox.primitives.patches import Patches
from glovebox.tensorflow.rules.registry import RuleContext, rule, static

_HEIGHT, _WIDTH = 1, 2
# The fill value around a warped image. Two pixels hold all four neighbours of a point outside it.
_BORDER = 2


def _resize_columns(context: RuleContext, columns: Array, size: int, **inputs: Any) -> Array:
    """What TensorFlow's own op makes of [height, columns], for a new height."""
    options = {name: context.attr(name) for name in context.op.node_def.attr if name[0].islower()}
    with tf.init_scope():
        resized = getattr(tf.raw_ops, context.op.type)(
            images=columns[None, :, None].astype(FLOAT32), size=[size, 1], **inputs, **options
        )
    found: Array = resized.numpy()[0, :, 0]
    return found


def _for_axis(values: Array, axis: int) -> Array:
    """The values, whose last axis is to meet `axis` of some images."""
    return values.reshape(*values.shape, *[1] * (3 - axis))


@rule("ResizeNearestNeighbor")
def _resize_nearest(context: RuleContext, x: Secret, size: Any) -> Secret:
    for axis, new in zip((_HEIGHT, _WIDTH), static(size), strict=True):
        taken = _resize_columns(context, np.arange(x.shape[axis])[:, None], new)
        x = gather_along(x, constant(taken[:, 0], INT64), axis)
    return x


@rule("ResizeBilinear")
def _resize_bilinear(context: RuleContext, x: Secret, size: Any) -> Secret:
    x = x.astype(FLOAT32)
    if list(x.shape[1:3]) == static(size):
        return x
    half = np.float32(context.attr("half_pixel_centers") / 2)
    for axis, new in zip((_WIDTH, _HEIGHT), reversed(static(size)), strict=True):
        old, ends = x.shape[axis], int(context.attr("align_corners") and new > 1)
        scale = np.float32(old - ends) / np.float32(new - ends)
        points = (np.arange(new, dtype=FLOAT32) + half) * scale - half
        low, high = (
            gather_along(x, constant(rounded(points).clip(0, old - 1), INT64), axis)
            for rounded in (np.floor, np.ceil)
        )
        x = low + (high - low) * _for_axis(points - np.floor(points), axis)
    return x


@rule("ResizeArea", "ResizeBicubic", "ScaleAndTranslate")
def _resize_weighted(context: RuleContext, x: Secret, size: Any, *motion: Any) -> Secret:
    """Resizing an identity matrix gives the weights. With NaN for its ones, the pixels read."""
    x = x.astype(FLOAT32)
    for axis, new in zip((_HEIGHT, _WIDTH), static(size), strict=True):
        named = zip(("scale", "translation"), motion, (1.0, 0.0), strict=False)
        inputs = {name: [static(value)[axis - 1], neutral] for name, value, neutral in named}
        identity = np.eye(x.shape[axis])
        weights = _resize_columns(context, identity, new, **inputs)
        read = np.isnan(_resize_columns(context, np.where(identity, np.nan, 0), new, **inputs))
        taps = np.argsort(~read, 1, kind="stable")[:, : read.sum(1).max()]
        ids = np.where(np.take_along_axis(read, taps, 1), taps, -1)  # -1 reads zeros.
        taken = gather_along(x, constant(ids.T), axis)
        x = (taken * _for_axis(np.take_along_axis(weights, taps, 1).T, axis)).sum(axis)
    return x


@rule("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def _projective_transform(
    context: RuleContext, images: Any, transforms: Any, size: Any, fill: Any = 0
) -> Secret:
    """TensorFlow's gradient is no adjoint: it warps the cotangent back by the inverse transform."""
    images, transforms = as_secret(images), as_secret(transforms)
    if len(transforms) not in (1, len(images)):
        raise UnsupportedError(f"{len(transforms)} transforms for {len(images)} images")
    options = context.attr("interpolation"), context.attr("fill_mode")

    def gradient(g: Secret, *_: Secret) -> list[Secret]:
        return [_warp(g, _inverse(transforms), images.shape[1:3], 0, *options)]

    warped = _warp(images, transforms, static(size), fill, *options)
    return with_gradient(warped, gradient, (images,))


def _inverse(transforms: Secret) -> Secret:
    """A transform is a 3x3 matrix without its last entry, which is 1."""
    ones = np.ones((len(transforms), 1), FLOAT32)
    inverse: Secret = inv(concatenate([transforms, ones], 1).reshape(-1, 3, 3)).reshape(-1, 9)
    return inverse[:, :8] / inverse[:, 8:]


def _warp(
    images: Secret, transforms: Secret, size: Any, fill: Any, interpolation: str, mode: str
) -> Secret:
    """Each transform says where in its image a pixel of the result comes from.

    The indices depend on the transforms alone. Those of a random layer come from its seed, which
    has no label, so the lookup is an ordinary one under any grant.
    """
    count, height, width, channels = images.shape
    rows, columns = np.indices(size, FLOAT32).reshape(2, -1)
    entries = [transforms[:, place : place + 1] for place in range(8)]
    projection = entries[6] * columns + entries[7] * rows + 1

    def coordinate(first: int, length: int) -> Secret:
        a, b, shift = entries[first : first + 3]
        point = _into_image((a * columns + b * rows + shift) / projection, length, mode)
        return where(projection == 0, -_BORDER, point)

    x, y = coordinate(0, width), coordinate(3, height)
    margins = [(0, 0), (_BORDER, _BORDER), (_BORDER, _BORDER), (0, 0)]
    framed = pad(images, margins, constant_values=fill)

    def look_up(table: Secret, row: Secret, column: Secret) -> Secret:
        tall, wide = table.shape[1:3]
        dtype = INT32 if count * tall * wide < 2**31 else INT64
        row, column = (
            (clip(whole, -_BORDER, length) + _BORDER).astype(dtype)
            for whole, length in ((row, height), (column, width))
        )
        starts = np.arange(count, dtype=dtype)[:, None] * (tall * wide)
        return gather(table.reshape(-1, *table.shape[3:]), row * wide + column + starts)

    if interpolation == "NEAREST":
        return look_up(framed, _round(y), _round(x)).reshape(count, *size, channels)
    top, left = floor(y), floor(x)
    # One lookup for all four neighbours, as each costs a sort where the transforms are secret.
    around = look_up(Patches((2, 2), (1, 1), (1, 1))(framed.astype(FLOAT32)), top, left)
    around = around.transpose(2, 3, 4, 0, 1)
    upper, lower = ((left + 1 - x) * pair[0] + (x - left) * pair[1] for pair in around)
    blended = (top + 1 - y) * upper + (y - top) * lower
    return blended.transpose(1, 2, 0).reshape(count, *size, channels).astype(images.dtype)


def _round(x: Secret) -> Secret:
    """Halves go away from zero."""
    whole = floor(x)
    return where(where(x < 0, x - whole > 0.5, x - whole >= 0.5), whole + 1, whole)


def _into_image(x: Secret, length: int, mode: str) -> Secret:
    """Where a fill mode reads for the coordinate `x`. The constant one reads outside the image."""
    if mode == "CONSTANT":
        return x
    last = length - 1
    if mode == "REFLECT":
        period = 2 * length
        mirrored = where(x < 0, -x, x)
        turn = mirrored - period * floor(mirrored / period)
        before = where(turn > length, period - turn, turn - 1)
        x = where(x < 0, before, where(turn >= length, period - turn - 1, turn))
    elif mode == "WRAP" and last:
        # As in TensorFlow, turns are counted in steps of `last` and made in steps of `length`.
        before = x + length * (floor(-x / last) + 1)
        x = where(x < 0, before, where(x > last, x - length * floor(x / last), x))
    return clip(x, 0, last)
