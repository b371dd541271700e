"""Rules for convolution and pooling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from glovebox.core.secret import Secret
from glovebox.nn import windows
from glovebox.ops.shape import moveaxis, pad, reshape
from glovebox.tensorflow.rules.registry import RuleContext, rule, static


class _ChannelsLast:
    """Presents an op as channels-last, whatever its `data_format`."""

    def __init__(self, context: RuleContext) -> None:
        self._context = context
        self._channels_first = context.attr("data_format").startswith("NC")
        self.strides = self.attr("strides")
        self.padding = context.attr("padding")
        if self.padding == "EXPLICIT":
            self.padding = self.order(
                np.reshape(context.attr("explicit_paddings"), (-1, 2)).tolist()
            )

    def order(self, per_axis: list[Any]) -> list[Any]:
        return [per_axis[0], *per_axis[2:], per_axis[1]] if self._channels_first else per_axis

    def attr(self, name: str) -> list[Any]:
        return self.order(self._context.attr(name))

    def apply(self, function: Callable[..., Secret], x: Any, *rest: Any) -> Secret:
        if not self._channels_first:
            return function(x, *rest)
        return moveaxis(function(moveaxis(x, 1, -1), *rest), -1, 1)


@rule("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolution(context: RuleContext, x: Any, filters: Any) -> Secret:
    layout = _ChannelsLast(context)
    function = windows.convolve_depthwise if "Depthwise" in context.op.type else windows.convolve
    return layout.apply(
        function, x, filters, layout.strides, layout.padding, layout.attr("dilations")
    )


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _transposed_convolution(context: RuleContext, shape: Any, filters: Any, x: Any) -> Secret:
    layout = _ChannelsLast(context)
    geometry = layout.strides, layout.padding, layout.attr("dilations")
    return layout.apply(
        windows.convolve_transposed, x, filters, layout.order(static(shape)), *geometry
    )


@rule("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D")
def _pool(context: RuleContext, x: Secret) -> Secret:
    layout = _ChannelsLast(context)
    function = windows.max_pool if "Max" in context.op.type else windows.avg_pool
    return layout.apply(function, x, layout.attr("ksize"), layout.strides, layout.padding)


# TensorFlow wraps some dilated convolutions in these two.


@rule("SpaceToBatchND")
def _space_to_batch(context: RuleContext, x: Secret, blocks: Any, paddings: Any) -> Secret:
    blocks, rank = static(blocks), len(blocks)
    rest = x.shape[rank + 1 :]
    x = pad(x, [(0, 0), *static(paddings), *[(0, 0)] * len(rest)])
    coarse = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    pairs = [size for pair in zip(coarse, blocks, strict=True) for size in pair]
    tiles = moveaxis(reshape(x, (len(x), *pairs, *rest)), range(2, 2 * rank + 1, 2), range(rank))
    return reshape(tiles, (len(x) * math.prod(blocks), *coarse, *rest))


@rule("BatchToSpaceND")
def _batch_to_space(context: RuleContext, x: Secret, blocks: Any, crops: Any) -> Secret:
    blocks, rank = static(blocks), len(blocks)
    batch = len(x) // math.prod(blocks)
    tiles = reshape(x, (*blocks, batch, *x.shape[1:]))
    fine = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
    interleaved = moveaxis(tiles, range(rank), range(2, 2 * rank + 1, 2))
    kept = [slice(a, size - b) for size, (a, b) in zip(fine, static(crops), strict=True)]
    return reshape(interleaved, (batch, *fine, *x.shape[rank + 1 :]))[(slice(None), *kept)]
