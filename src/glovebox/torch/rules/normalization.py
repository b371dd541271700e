"""BatchNorm and GroupNorm. PyTorch makes InstanceNorm of BatchNorm."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import require
from glovebox.errors import ShapeError
from glovebox.ops.elementwise import sqrt, square
from glovebox.ops.shape import broadcast_to
from glovebox.torch.images import channel_sums, channels_first, channels_last
from glovebox.torch.rules.registry import Mutation, aten, overload, rule

Gradients = tuple[Secret | None, Secret | None, Secret | None]


def _check(x: Secret, *parameters: Secret | None) -> None:
    require(x.ndim > 1 and x.dtype.kind == "f", "it takes floats, as [batch, channels, ...]")
    for found in parameters:
        if found is not None:
            require(found.shape == x.shape[1:2], f"{x.shape[1]} channels cannot use {found.shape}")
            require(found.dtype == x.dtype, f"the input is {x.dtype}, and the layer {found.dtype}")


def _times(x: Secret, weight: Secret | None) -> Secret:
    return x if weight is None else x * weight


def _plus(x: Secret, bias: Secret | None) -> Secret:
    return x if bias is None else x + bias


@rule(aten.native_batch_norm.default, overload("_native_batch_norm_legit"))
def batch_norm(
    x: Secret,
    weight: Secret | None,
    bias: Secret | None,
    running_mean: Secret | None,
    running_var: Secret | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Mutation:
    _check(x, weight, bias, running_mean, running_var)
    x, written = channels_last(x), {}
    if training:
        count = math.prod(x.shape[:-1])
        mean = channel_sums(x) / count
        squares = channel_sums(square(centred := x - mean))
        scale = 1 / sqrt(squares / count + eps)
        if running_mean is not None and running_var is not None:
            written["running_mean"] = _moved(running_mean, mean, momentum)
            written["running_var"] = _moved(running_var, squares / (count - 1), momentum)
        saved = mean, scale
    else:
        mean, scale = _running(running_mean, running_var, eps)
        centred, saved = x - mean, (constant(np.zeros(0, x.dtype)),) * 2
    y = _plus(centred * _times(scale, weight), bias)
    return Mutation((channels_first(y), *saved), written)


def _moved(average: Secret, value: Secret, momentum: float) -> Secret:
    """One constant holds both factors, so that a momentum which varies keeps one program."""
    factors = constant([1 - momentum, momentum], average.dtype)
    return average * factors[0] + value * factors[1]


def _running(mean: Secret | None, variance: Secret | None, eps: float) -> tuple[Secret, Secret]:
    if mean is None or variance is None:
        raise ShapeError("in eval mode it needs running statistics")
    return mean, 1 / sqrt(variance + eps)


@rule(overload("_native_batch_norm_legit.no_stats"))
def batch_norm_without_statistics(
    x: Secret, weight: Secret | None, bias: Secret | None, *options: Any
) -> Mutation:
    return batch_norm(x, weight, bias, None, None, *options)


@rule(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    g: Secret,
    x: Secret,
    weight: Secret | None,
    running_mean: Secret | None,
    running_var: Secret | None,
    mean: Secret,
    scale: Secret,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Gradients:
    if not training:
        mean, scale = _running(running_mean, running_var, eps)
    g, centred = channels_last(g), channels_last(x) - mean
    products = g * centred
    for_bias, for_weight = channel_sums(g), channel_sums(products) * scale
    if training:
        count = math.prod(g.shape[:-1])
        g = g - for_bias / count - centred * (for_weight * scale / count)
    return _chosen(wanted, channels_first(g * _times(scale, weight)), for_weight, for_bias)


def _chosen(wanted: Sequence[bool], *gradients: Secret) -> Gradients:
    first, second, third = (g if keep else None for g, keep in zip(gradients, wanted, strict=True))
    return first, second, third


def _pixels(x: Secret) -> Secret:
    """[batch, pixels, channels]."""
    return channels_last(x).reshape(len(x), math.prod(x.shape[2:]), x.shape[1])


def _like(pixels: Secret, x: Secret) -> Secret:
    return channels_first(pixels.reshape(len(x), *x.shape[2:], x.shape[1]))


def _group_means(totals: Secret, groups: int, pixels: int) -> Secret:
    """[batch, groups], from each image's sum for each channel."""
    width = totals.shape[1] // groups
    return totals.reshape(len(totals), groups, width).sum(2) / (width * pixels)


def _for_channels(values: Secret, channels: int) -> Secret:
    """[batch, groups] as [batch, 1, channels]."""
    batch, groups = values.shape
    spread = broadcast_to(values[..., None], (batch, groups, channels // groups))
    return spread.reshape(batch, 1, channels)


@rule(aten.native_group_norm.default)
def group_norm(
    x: Secret,
    weight: Secret | None,
    bias: Secret | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> tuple[Secret, Secret, Secret]:
    _check(x, weight, bias)
    require(groups > 0 and channels % groups == 0, f"{channels} channels form no {groups} groups")
    values = _pixels(x)
    mean = _group_means(values.sum(1), groups, pixels)
    centred = values - _for_channels(mean, channels)
    scale = 1 / sqrt(_group_means(square(centred).sum(1), groups, pixels) + eps)
    y = _plus(centred * _times(_for_channels(scale, channels), weight), bias)
    return _like(y, x), mean, scale


@rule(aten.native_group_norm_backward.default)
def group_norm_backward(
    g: Secret,
    x: Secret,
    mean: Secret,
    scale: Secret,
    weight: Secret | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    def group_mean(totals: Secret) -> Secret:
        return _for_channels(_group_means(_times(totals, weight), groups, pixels), channels)

    g, centred = _pixels(g), _pixels(x) - _for_channels(mean, channels)
    scale = _for_channels(scale, channels)
    totals, products = g.sum(1), (g * centred).sum(1) * scale[:, 0]
    for_input = _times(g, weight) - group_mean(totals) - centred * (group_mean(products) * scale)
    return _chosen(wanted, _like(for_input * scale, x), products.sum(0), totals.sum(0))
