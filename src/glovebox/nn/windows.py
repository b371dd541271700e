"""Convolution and pooling, over any number of spatial axes, with channels last.

A convolution is a matrix product of patches, and pooling is composed of strided slices, so they
differentiate to any order.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.autodiff import full, vjp
from glovebox.core.function import function
from glovebox.core.secret import Secret, with_gradient
from glovebox.core.types import Shape, TensorType, require
from glovebox.ops.axes import as_ints
from glovebox.ops.elementwise import add, maximum
from glovebox.ops.operands import floating, promote
from glovebox.ops.select import where
from glovebox.ops.shape import concatenate, pad, reshape, split
from glovebox.primitives.patches import Patches
from glovebox.primitives.select import mask


class _Sweep(NamedTuple):
    """How a window moves. Each field has one entry for each spatial axis."""

    window: Shape
    strides: Shape
    dilations: Shape
    margins: list[tuple[int, int]]
    counts: Shape

    def taps(self, x: Secret, fill: float = 0) -> list[Secret]:
        """For each position in the window, what it sees: [batch, *counts, channels]."""
        x = pad(x, [(0, 0), *self.margins, (0, 0)], constant_values=fill)
        axes = [
            [slice(tap * gap, tap * gap + count * stride, stride) for tap in range(size)]
            for size, stride, gap, count in zip(*self[:3], self.counts, strict=True)
        ]
        return [x[(slice(None), *slices)] for slices in itertools.product(*axes)]


def _per_axis(value: Any, rank: int, name: str) -> Shape:
    """One number, one for each spatial axis, or one for every axis with 1 at both ends."""
    numbers = as_ints(1 if value is None else value, name)
    if len(numbers) == rank + 2:
        require(numbers[0] == numbers[-1] == 1, f"{name} must be 1 for the batch and the channels")
        numbers = numbers[1:-1]
    require(len(numbers) in (1, rank), f"{name} needs 1, {rank} or {rank + 2} numbers")
    require(min(numbers) > 0, f"{name} must be positive")
    return numbers * (rank // len(numbers))


def _sweep(x: Secret, window: Shape, strides: Any, padding: Any, dilations: Any) -> _Sweep:
    rank = len(window)
    require(x.ndim == rank + 2, f"the input needs {rank + 2} axes: batch, space, then channels")
    require(min(window) > 0, "the window is empty")
    steps, gaps = _per_axis(strides, rank, "strides"), _per_axis(dilations, rank, "dilations")
    if isinstance(padding, str):
        require(padding.upper() in ("SAME", "VALID"), "padding must be 'SAME', 'VALID' or pairs")
        explicit = [(0, 0)] * rank
    else:
        pairs = [as_ints(pair, "padding") for pair in padding]
        require(
            [len(pair) for pair in pairs] == [2] * x.ndim and not any(pairs[0] + pairs[-1]),
            "explicit padding is a pair for every axis, with (0, 0) for the batch and the channels",
        )
        explicit = [(before, after) for before, after in pairs[1:-1]]
    margins, counts = [], []
    for size, taps, step, gap, margin in zip(
        x.shape[1:], window, steps, gaps, explicit, strict=False
    ):
        reach = (taps - 1) * gap + 1
        if str(padding).upper() == "SAME":
            total = max((-(-size // step) - 1) * step + reach - size, 0)
            margin = (total // 2, total - total // 2)
        padded = size + sum(margin)
        require(reach <= padded, f"a window of {reach} does not fit an axis of {padded}; pad it")
        margins.append(margin)
        counts.append((padded - reach) // step + 1)
    return _Sweep(window, steps, gaps, margins, tuple(counts))


def _with_filters(x: Any, filters: Any, rank: int | None = None) -> tuple[Secret, Secret]:
    values, weights = map(floating, promote(x, filters))
    found = weights.ndim - 2
    require(
        found > 0 and rank in (None, found),
        f"the filters need {(rank or 1) + 2} axes: the window, then two of channels",
    )
    return values, weights


def convolve(x: Any, filters: Any, strides: Any, padding: Any, dilations: Any) -> Secret:
    """Filters are [*window, channels of one group, outputs]."""
    x, filters = _with_filters(x, filters)
    *window, width, outputs = filters.shape
    sweep = _sweep(x, tuple(window), strides, padding, dilations)
    require(
        width and x.shape[-1] and x.shape[-1] % width == 0 == outputs % (x.shape[-1] // width),
        f"the input's {x.shape[-1]} channels do not fit filters from {width} to {outputs} channels",
    )
    groups = x.shape[-1] // width
    parts = []
    for channels, own in zip(split(x, groups, -1), split(filters, groups, -1), strict=True):
        patches = Patches(*sweep[:3])(pad(channels, [(0, 0), *sweep.margins, (0, 0)]))
        flat = reshape(patches, (len(x), *sweep.counts, math.prod(window) * width))
        parts.append(flat @ reshape(own, (flat.shape[-1], outputs // groups)))
    return concatenate(parts, -1)


def convolve_transposed(
    x: Any, filters: Any, output_shape: Any, strides: Any, padding: Any, dilations: Any
) -> Secret:
    """The adjoint of `convolve`. The output's batch size is taken from `x`."""
    x, filters = _with_filters(x, filters)
    require(x.ndim == filters.ndim, f"the input needs {filters.ndim} axes")
    shape = (x.shape[0], *as_ints(list(output_shape)[1:], "a size of output_shape"))
    source = full(TensorType(shape, x.dtype), 0)
    forward = convolve(source, filters, strides, padding, dilations)
    require(forward.shape == x.shape, f"output_shape {shape} needs an input of {forward.shape}")
    (found,) = vjp([forward], [source], [x])
    assert found is not None
    return found


def convolve_depthwise(x: Any, filters: Any, strides: Any, padding: Any, dilations: Any) -> Secret:
    """Filters are [*window, channels, outputs for each channel]."""
    x, filters = _with_filters(x, filters)
    *window, channels, multiplier = filters.shape
    taps = _sweep(x, tuple(window), strides, padding, dilations).taps(x)
    require(x.shape[-1] == channels, f"the input has {x.shape[-1]} channels, not {channels}")
    weights = reshape(filters, (len(taps), channels, multiplier))
    if multiplier == 1:  # Without the last axis of 1, slices stay views.
        return _fold(add, [tap * own[:, 0] for tap, own in zip(taps, weights, strict=True)])
    total = _fold(add, [tap[..., None] * own for tap, own in zip(taps, weights, strict=True)])
    return reshape(total, (*total.shape[:-2], channels * multiplier))


def _fold(combine: Callable[[Secret, Secret], Secret], parts: Sequence[Secret]) -> Secret:
    return functools.reduce(combine, parts)


@function
def conv1d(input: Any, filters: Any, stride: Any, padding: Any, *, dilations: Any = None) -> Secret:
    """[batch, width, channels] with filters [window, channels, outputs]."""
    return convolve(*_with_filters(input, filters, 1), stride, padding, dilations)


@function
def conv2d(
    input: Any, filters: Any, strides: Any, padding: Any, *, dilations: Any = None
) -> Secret:
    """[batch, height, width, channels] with filters [height, width, channels, outputs].

    `padding` is "SAME", "VALID" or a pair for every axis. Filters with fewer channels than the
    input convolve it in groups.
    """
    return convolve(*_with_filters(input, filters, 2), strides, padding, dilations)


@function
def depthwise_conv2d(
    input: Any, filter: Any, strides: Any, padding: Any, *, dilations: Any = None
) -> Secret:
    """Each channel with its own filters [height, width, channels, outputs for each channel]."""
    return convolve_depthwise(*_with_filters(input, filter, 2), strides, padding, dilations)


@function
def conv2d_transpose(
    input: Any,
    filters: Any,
    output_shape: Any,
    strides: Any,
    padding: Any = "SAME",
    *,
    dilations: Any = None,
) -> Secret:
    """The adjoint of `conv2d`, with filters [height, width, outputs, channels]."""
    x, weights = _with_filters(input, filters, 2)
    return convolve_transposed(x, weights, output_shape, strides, padding, dilations)


def _pooling(x: Secret, ksize: Any, strides: Any, padding: Any) -> _Sweep:
    require(x.ndim > 2, "the input needs at least 3 axes: batch, space, then channels")
    return _sweep(x, _per_axis(ksize, x.ndim - 2, "ksize"), strides, padding, 1)


@function
def max_pool(input: Any, ksize: Any, strides: Any, padding: Any) -> Secret:
    """The largest value of each window, in any number of spatial axes. The first wins a tie."""
    x = floating(input)
    sweep = _pooling(x, ksize, strides, padding)
    if sweep.window != sweep.strides or math.prod(sweep.window) == 1:
        return _fold(maximum, sweep.taps(x, -math.inf))
    x = pad(x, [(0, 0), *sweep.margins, (0, 0)], constant_values=-math.inf)
    covered = tuple(count * size for count, size in zip(sweep.counts, sweep.window, strict=True))
    if covered != x.shape[1:-1]:
        x = x[(slice(None), *map(slice, covered))]
    tiling = sweep._replace(margins=[(0, 0)] * len(covered))
    largest = _fold(maximum, tiling.taps(x))
    return with_gradient(largest, functools.partial(_to_first_largest, tiling), (x,))


def _to_first_largest(tiling: _Sweep, g: Secret, x: Secret) -> list[Secret]:
    """The gradient of windows that tile `x`, in one pass over it rather than one for each tap."""
    taps = tiling.taps(x)
    largest, numbers = _fold(maximum, taps), np.arange(len(taps), dtype=x.dtype)
    winner: Any = numbers[-1]
    for number, tap in zip(numbers[-2::-1], taps[-2::-1], strict=True):
        winner = where(tap >= largest, number, winner)
    # Each spatial axis is split in two: which window, and where in that window.
    outer = (len(x), *(n for count in tiling.counts for n in (count, 1)), x.shape[-1])
    inner = (1, *(n for size in tiling.window for n in (1, size)), 1)
    won = reshape(winner, outer) == numbers.reshape(inner)
    return [reshape(mask(reshape(g, outer), won), x.shape)]


@function
def avg_pool(input: Any, ksize: Any, strides: Any, padding: Any) -> Secret:
    """The mean of each window, in any number of spatial axes. Padding is not counted."""
    x = floating(input)
    sweep = _pooling(x, ksize, strides, padding)
    inside = np.ones((), x.dtype)
    for axis, size in enumerate(x.shape[1:-1]):
        starts = np.arange(sweep.counts[axis]) * sweep.strides[axis] - sweep.margins[axis][0]
        lengths = np.minimum(starts + sweep.window[axis], size) - np.maximum(starts, 0)
        inside = np.multiply.outer(inside, lengths.astype(x.dtype))
    return _fold(add, sweep.taps(x)) / inside[..., None]
