"""Convolution over any number of spatial axes, as a matrix product of patches.

The patches are never built: the enclave multiplies them where they lie.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret
from glovebox.core.types import Shape, TensorType, require
from glovebox.ops.shape import moveaxis, stack
from glovebox.primitives.index import Slice, SliceAdd
from glovebox.primitives.patches import Patches
from glovebox.torch.images import (
    adjoint,
    channel_sums,
    channels_first,
    channels_last,
    per_axis,
    taps,
    zero_padded,
)
from glovebox.torch.rules.registry import aten, rule


class _Convolution(NamedTuple):
    """A plain convolution. Images have channels last, and weights are as PyTorch holds them."""

    space: Shape
    window: Shape
    strides: Shape
    margins: Sequence[tuple[int, int]]
    dilations: Shape
    counts: Shape
    groups: int

    def forward(self, x: Secret, weight: Secret) -> Secret:
        outputs = len(weight)
        if self._is_depthwise(weight.shape):
            return self._depthwise(x, weight)
        if self.groups == 1:
            product = self._patches(x) @ weight.reshape(outputs, math.prod(weight.shape[1:])).T
        else:
            filters = weight.reshape(self.groups, outputs // self.groups, -1)
            product = (self._patches(x) @ filters.mT).transpose(1, 0, 2)
        return product.reshape(len(x), *self.counts, outputs)

    def input_gradient(self, g: Secret, weight: Secret) -> Secret:
        shape = (len(g), *self.space, weight.shape[1] * self.groups)
        if self.groups > 1:
            return adjoint(lambda x: self.forward(x, weight), shape, g)
        # With channels innermost, the planner adds each tap's product straight to the result.
        filters = channels_last(weight).reshape(len(weight), math.prod(weight.shape[1:]))
        patches = self._rows(g) @ filters
        return adjoint(
            self._windows, shape, patches.reshape(*g.shape[:-1], *self.window, shape[-1])
        )

    def weight_gradient(self, g: Secret, x: Secret) -> Secret:
        shape = (g.shape[-1], x.shape[-1] // self.groups, *self.window)
        if self._is_depthwise(shape):
            return stack([channel_sums(g * tap) for tap in self._taps(x)], 1).reshape(shape)
        rows, patches = self._rows(g), self._patches(x)
        # The first is the faster product, but its result has to be transposed.
        if rows.shape[-2] > 4 * rows.shape[-1]:
            return (patches.mT @ rows).mT.reshape(shape)
        return (rows.mT @ patches).reshape(shape)

    def _is_depthwise(self, weights: Shape) -> bool:
        return self.groups > 1 and weights[:2] == (self.groups, 1)

    def _depthwise(self, x: Secret, weight: Secret) -> Secret:
        filters = weight.reshape(len(weight), -1)
        first, *rest = (tap * filters[:, place] for place, tap in enumerate(self._taps(x)))
        return sum(rest, first)

    def _taps(self, x: Secret) -> list[Secret]:
        padded = zero_padded(x, self.margins)
        return taps(padded, self.window, self.strides, self.dilations, self.counts)

    def _windows(self, x: Secret) -> Secret:
        """[batch, *counts, *window, channels]."""
        return Patches(self.window, self.strides, self.dilations)(zero_padded(x, self.margins))

    def _patches(self, x: Secret) -> Secret:
        """[positions, channels * taps], for each group if there are several."""
        return self._grouped(moveaxis(self._windows(x), -1, x.ndim - 1))

    def _rows(self, g: Secret) -> Secret:
        """[positions, outputs], for each group if there are several."""
        return self._grouped(g)

    def _grouped(self, x: Secret) -> Secret:
        cut = len(self.counts) + 1
        positions, width = math.prod(x.shape[:cut]), math.prod(x.shape[cut:])
        if self.groups == 1:
            return x.reshape(positions, width)
        return x.reshape(positions, self.groups, width // self.groups).transpose(1, 0, 2)


class _Cropped(NamedTuple):
    """A convolution without the taps that only ever see padding, as on images of one pixel."""

    inner: _Convolution
    starts: Shape
    window: Shape

    def forward(self, x: Secret, weight: Secret) -> Secret:
        return self.inner.forward(x, self._used(weight))

    def input_gradient(self, g: Secret, weight: Secret) -> Secret:
        return self.inner.input_gradient(g, self._used(weight))

    def weight_gradient(self, g: Secret, x: Secret) -> Secret:
        used = self.inner.weight_gradient(g, x)
        if self.inner.window == self.window:
            return used
        zeros = full(TensorType((*used.shape[:2], *self.window), used.dtype), 0)
        return SliceAdd((0, 0, *self.starts), (1,) * used.ndim)(zeros, used)

    def _used(self, weight: Secret) -> Secret:
        if self.inner.window == self.window:
            return weight
        shape = (*weight.shape[:2], *self.inner.window)
        return Slice((0, 0, *self.starts), (1,) * weight.ndim, shape)(weight)


def _plan(
    space: Shape, window: Shape, strides: Shape, padding: Shape, dilations: Shape, groups: int
) -> _Cropped:
    require(min(strides + dilations) > 0, "the stride and the dilation must be positive")
    require(min(padding) >= 0, "the padding cannot be negative")
    starts, used, margins, counts = [], [], [], []
    for size, width, step, margin, gap in zip(
        space, window, strides, padding, dilations, strict=True
    ):
        reach, padded = (width - 1) * gap + 1, size + 2 * margin
        require(reach <= padded, f"a kernel of {reach} does not fit an axis of {padded}; pad it")
        count = (padded - reach) // step + 1
        before = max(margin - (count - 1) * step, 0) // gap
        after = max(reach - size - margin, 0) // gap
        if before + after >= width:
            before = after = 0
        starts.append(before)
        used.append(width - before - after)
        margins.append((margin - before * gap, margin - after * gap))
        counts.append(count)
    inner = _Convolution(space, tuple(used), strides, margins, dilations, tuple(counts), groups)
    return _Cropped(inner, tuple(starts), window)


def _plan_for(
    x: Secret,
    weight: Secret,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> _Cropped:
    """The convolution, or the one of which a transposed convolution is the adjoint."""
    require(x.ndim == weight.ndim > 2, f"the input needs {weight.ndim} axes, not shape {x.shape}")
    require(x.dtype == weight.dtype, f"the input is {x.dtype}, and the weights {weight.dtype}")
    require(groups > 0 and len(weight) % groups == 0, f"the weights do not form {groups} groups")
    channels = len(weight) if transposed else weight.shape[1] * groups
    require(x.shape[1] == channels, f"the input needs {channels} channels, not {x.shape[1]}")
    space, window = x.shape[2:], weight.shape[2:]
    steps, margins, gaps = (per_axis(given, len(space)) for given in (stride, padding, dilation))
    if transposed:
        extras = per_axis(output_padding, len(space))
        axes = zip(space, window, steps, margins, gaps, extras, strict=True)
        space = tuple(
            (size - 1) * step - 2 * margin + (width - 1) * gap + extra + 1
            for size, width, step, margin, gap, extra in axes
        )
        require(min(space) > 0, f"the padding leaves an output of size {space}")
    return _plan(space, window, steps, margins, gaps, groups)


def _to_counts(x: Secret, plan: _Cropped) -> Secret:
    """An output padding as large as the stride adds windows, for which the input has zeros."""
    sizes = zip(plan.inner.counts, x.shape[1:-1], strict=True)
    return zero_padded(x, [(0, count - size) for count, size in sizes])


@rule(aten.convolution.default)
def convolution(
    x: Secret,
    weight: Secret,
    bias: Secret | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Secret:
    plan = _plan_for(x, weight, stride, padding, dilation, transposed, output_padding, groups)
    x = channels_last(x)
    y = plan.input_gradient(_to_counts(x, plan), weight) if transposed else plan.forward(x, weight)
    if bias is not None:
        require(bias.shape == y.shape[-1:], f"the bias needs {y.shape[-1]} entries")
        y = y + bias
    return channels_first(y)


@rule(aten.convolution_backward.default)
def convolution_backward(
    g: Secret,
    x: Secret,
    weight: Secret,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Secret | None, Secret | None, Secret | None]:
    plan = _plan_for(x, weight, stride, padding, dilation, transposed, output_padding, groups)
    g, x = channels_last(g), channels_last(x)
    for_input = for_weight = None
    if wanted[1]:
        pair = (_to_counts(x, plan), g) if transposed else (g, x)
        for_weight = plan.weight_gradient(*pair)
    if wanted[0] and transposed:
        for_input = channels_first(plan.forward(g, weight)[tuple(map(slice, x.shape))])
    elif wanted[0]:
        for_input = channels_first(plan.input_gradient(g, weight))
    return for_input, for_weight, channel_sums(g) if wanted[2] else None
