"""The windows of a convolution, as a view. The planner multiplies them where they lie."""

import itertools
from typing import Any, final

import numpy as np

from glovebox.core.expr import Expr
from glovebox.core.op import Batched, InputGrads, Op, RowAxes, View
from glovebox.core.types import Array, Shape, TensorType, require
from glovebox.primitives import compiled
from glovebox.primitives.compiled import Compiled
from glovebox.primitives.shape import merge_rows


class _OfImages(Op):
    """Works on each image alone. Every input and the result have the images on their first axis."""

    def batch(self, shape: Shape, *inputs: Batched) -> Expr:
        return self(*[merge_rows(x.spread(shape[0])) for x in inputs]).reshape(shape)

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        return None if axis else [0] * len(inputs)


@final
class Patches(_OfImages, View, name="patches"):
    """[batch, *space, channels] as [batch, *positions, *window, channels]."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    rearranges = True

    def counts(self, shape: Shape) -> Shape:
        """How many positions the window takes along each spatial axis."""
        axes = zip(shape[1:-1], self.window, self.strides, self.dilations, strict=True)
        return tuple((size - 1 - (taps - 1) * gap) // step + 1 for size, taps, step, gap in axes)

    def infer(self, x: TensorType) -> TensorType:
        motion = (self.window, self.strides, self.dilations)
        ranks = {len(x.shape) - 2, *map(len, motion)}
        require(len(ranks) == 1 and self.window, "each spatial axis needs a window and its steps")
        require(min(map(min, motion)) > 0, "a window and its steps must be positive")
        counts = self.counts(x.shape)
        require(min(counts) > 0, f"the window does not fit {x.shape}")
        return TensorType((x.shape[0], *counts, *self.window, x.shape[-1]), x.dtype)

    def view(self, x: Array) -> Array:
        shape = self.infer(TensorType(x.shape, x.dtype)).shape
        moves = zip(shape[1:-1], x.strides[1:-1] * 2, self.strides + self.dilations, strict=True)
        inner = [stride * step if size > 1 else 0 for size, stride, step in moves]
        return np.lib.stride_tricks.as_strided(x, shape, (x.strides[0], *inner, x.strides[-1]))

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        return [lambda total: PatchesAdd(self.strides, self.dilations)(total, g)]


@final
class PatchesAdd(_OfImages, Compiled, name="patches_add"):
    """The first input, with each patch of the second added where it was taken from."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    in_place = (0,)

    def window(self, patches: Shape) -> Shape:
        return patches[len(self.strides) + 1 : -1]

    def _patches(self, shape: Shape) -> Patches:
        return Patches(self.window(shape), self.strides, self.dilations)

    def infer(self, base: TensorType, patches: TensorType) -> TensorType:
        expected = self._patches(patches.shape).infer(base)
        require(patches == expected, f"the patches must be {expected}, not {patches}")
        return base

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        taps = 40 * sum(self.window(inputs[1].shape))  # Each number is an object in a tuple.
        return super().scratch(out, *inputs) + taps

    def kernel(self, base: Array, patches: Array, out: Array) -> None:
        out[...] = base  # Free when they are the same memory.
        op = self._patches(patches.shape)
        places = op.view(out)
        for tap in itertools.product(*map(range, op.window if out.size else [0])):
            index: Any = (..., *tap, slice(None))
            compiled.kernels.add_to(places[index], patches[index])

    def gradient(self, g: Expr, y: Expr, base: Expr, patches: Expr) -> InputGrads:
        return [g, self._patches(patches.shape)(g)]
