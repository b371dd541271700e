"""The windows of a convolution, as a view. The planner multiplies them where they lie."""

import itertools
from typing import Any

import numpy as np

from glovebox.core.op import InputGrads, Op, View
from glovebox.core.secret import Secret
from glovebox.core.types import Array, Shape, TensorType, require


class Patches(View, name="patches"):
    """[batch, *space, channels] as [batch, *places, *window, channels]."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def counts(self, shape: Shape) -> Shape:
        """How many places the window takes along each spatial axis."""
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

    def gradient(self, g: Secret, y: Secret, x: Secret) -> InputGrads:
        return [lambda total: PatchesAdd(self.strides, self.dilations)(total, g)]


class PatchesAdd(Op, name="patches_add"):
    """The first input, with each patch of the second added to its place."""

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
            places[index] += patches[index]

    def gradient(self, g: Secret, y: Secret, base: Secret, patches: Secret) -> InputGrads:
        return [g, self._patches(patches.shape)(g)]
