"""`interpolate`, one axis at a time. PyTorch's own op gives the weights, from plain probes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from glovebox.core.secret import Secret
from glovebox.core.types import INT64, Array, require
from glovebox.torch.images import adjoint, channels_first, channels_last, taken, weighted
from glovebox.torch.rules.registry import aten, rule

# Each op, and its number of spatial axes.
_RANKS = {
    **{f"upsample_nearest{rank}d": rank for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": rank for rank in (1, 2, 3)},
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_trilinear3d": 3,
    "upsample_bicubic2d": 2,
    "_upsample_bilinear2d_aa": 2,
    "_upsample_bicubic2d_aa": 2,
}
# No filter spans more pixels than this, of the coarser of the two images.
_WIDEST_FILTER = 6


@functools.lru_cache(256)
def _filters(
    name: str, size: int, new: int, dtype: str, corners: tuple[bool, ...], scale: float | None
) -> tuple[Array, Array]:
    """The pixels that each new pixel reads along one axis, and their weights: [taps, new].

    Each probe is a comb, whose teeth are too far apart for a filter to meet two of them. So it
    gives one weight for each new pixel. With numbered teeth, it tells which one was met.
    """
    period = min(size, _WIDEST_FILTER * math.ceil(max(size / new, 1 / (scale or 1), 1)))
    teeth, combs = np.divmod(np.arange(size), period)
    ones = combs == np.arange(period)[:, None]
    others = [1] * (_RANKS[name] - 1)
    probes = torch.from_numpy(np.stack([ones, ones * teeth]).astype(dtype))
    resized = getattr(aten, name).default(
        probes.reshape(2, period, *others, size),
        [*others, new],
        *corners,
        *[None] * len(others),
        scale,
    )
    weights, numbered = resized.reshape(2, period, new).numpy()
    is_read = weights != 0
    tooth = np.rint(numbered / np.where(is_read, weights, 1)).astype(INT64)
    places = np.where(is_read, tooth * period + np.arange(period)[:, None], -1)
    order = np.argsort(np.where(is_read, places, size), 0)[: is_read.sum(0).max()]
    return np.take_along_axis(places, order, 0), np.take_along_axis(weights, order, 0)


def _resize(name: str, x: Secret, sizes: Sequence[int], *options: Any) -> Secret:
    """`options` are align_corners, unless it takes the nearest pixel, and then any scales."""
    require(x.ndim == _RANKS[name] + 2, f"the input needs {_RANKS[name] + 2} axes")
    require(x.dtype.kind == "f", f"it takes floats, not {x.dtype}")
    require(min(*x.shape[2:], *sizes) > 0, "the old and the new sizes must be positive")
    corners = () if "nearest" in name else options[:1]
    scales = dict(enumerate(options[len(corners) :], 1))
    images = channels_last(x)
    for axis, new in reversed(list(enumerate(sizes, 1))):
        size = images.shape[axis]
        places, weights = _filters(name, size, new, x.dtype.name, corners, scales.get(axis))
        if len(places) == 1 and (weights == 1).all():
            images = taken(images, places[0], axis)
        else:
            images = weighted(images, places, weights, axis)
    return channels_first(images)


def _resize_backward(
    name: str, g: Secret, sizes: Sequence[int], shape: Sequence[int], *options: Any
) -> Secret:
    return adjoint(lambda x: _resize(name, x, sizes, *options), shape, g)


for _name in _RANKS:
    rule(getattr(aten, _name).default)(functools.partial(_resize, _name))
    rule(getattr(aten, f"{_name}_backward").default)(functools.partial(_resize_backward, _name))
