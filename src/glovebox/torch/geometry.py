"""Where a tensor's elements lie in its storage, as PyTorch would lay them out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from glovebox.core.types import Shape


class Geometry(NamedTuple):
    """The strides and the offset count elements."""

    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many elements a storage needs, to hold this."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + last + 1 if self.size else 0

    @property
    def order(self) -> list[int]:
        """Its axes, from the one with the largest stride to the one with the smallest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def is_contiguous(self) -> bool:
        expected = dense(self.shape, self.dtype).strides
        triples = zip(self.shape, self.strides, expected, strict=True)
        return all(size == 1 or found == wanted for size, found, wanted in triples)

    @property
    def repeats_elements(self) -> bool:
        """Whether it was expanded, so that several of its elements are one."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.size > 0 and any(size > 1 and not stride for size, stride in pairs)


def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Geometry:
    """With no gaps, and the axes in `order` from the outermost in. By default, contiguous."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return Geometry(tuple(shape), tuple(strides), 0, dtype)


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)


def on_meta(geometry: Geometry) -> torch.Tensor:
    """A tensor without values, on which PyTorch can work out a view."""
    memory = torch.empty(geometry.span, dtype=geometry.dtype, device="meta")
    return memory.as_strided(geometry.shape, geometry.strides, geometry.offset)


def like(geometry: Geometry, dtype: torch.dtype, memory_format: Any = None) -> Geometry:
    """The geometry of a copy, as `empty_like` chooses it."""
    if memory_format in (None, torch.preserve_format):
        return elementwise(geometry.shape, dtype, [geometry])
    made = torch.empty(geometry.shape, dtype=dtype, device="meta", memory_format=memory_format)
    return geometry_of(made)


def elementwise(shape: Shape, dtype: torch.dtype, operands: Sequence[Geometry]) -> Geometry:
    """The geometry of an elementwise result, whose axes lie in the order of the operands'.

    PyTorch is asked, on stand-ins that have at most two elements on each axis.
    """
    operands = [operand for operand in operands if operand.shape][:3]
    if all(operand.is_contiguous for operand in operands):
        return dense(shape, dtype)
    stand_ins = []
    for operand in operands:
        ranks = sorted({0, *operand.strides})
        strides = [2 ** ranks.index(stride) if stride else 0 for stride in operand.strides]
        sizes = [min(size, 2) for size in operand.shape]
        stand_ins.append(torch.empty_strided(sizes, strides, dtype=torch.float32, device="cpu"))
    found = (torch.neg, torch.add, torch.addcmul)[len(operands) - 1](*stand_ins)
    return dense(shape, dtype, geometry_of(found).order if found.ndim == len(shape) else None)
