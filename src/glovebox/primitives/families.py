"""Base classes that give whole families of ops their shape, batching and row rules."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from glovebox.core.expr import E, Expr
from glovebox.core.op import Batched, InputGrads, Op, RowAxes
from glovebox.core.types import BOOL, Shape, TensorType, broadcast_shapes, require
from glovebox.errors import ShapeError

_KIND_NAMES = {"b": "booleans", "i": "integers", "f": "floats"}


def unbroadcast(g: E, shape: Shape) -> E:
    """Sum a cotangent over the axes along which an operand of `shape` was broadcast."""
    if g.shape == shape:
        return g
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != g.shape[axis])
    return g.sum(axes).reshape(shape)


def broadcast_axes(axis: int, out: Shape, inputs: Sequence[Shape]) -> RowAxes:
    """The axis of each input that becomes `axis` of `out`. None where the input is repeated."""
    places = [axis - len(out) + len(shape) for shape in inputs]
    return [
        place if place >= 0 and shape[place] == out[axis] else None
        for place, shape in zip(places, inputs, strict=True)
    ]


class Broadcasting(Op):
    """Broadcasts its inputs. Each element of the result depends on one element of each."""

    def batch(self, shape: Shape, *inputs: Batched) -> Expr:
        return self(*[x.aligned(len(shape)) for x in inputs])

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        return broadcast_axes(axis, out, inputs)


class Elementwise(Broadcasting):
    """Takes `arity` inputs of one dtype, whose kind is among `kinds`. A predicate gives bools."""

    arity: ClassVar[int] = 1
    kinds: ClassVar[str] = "f"
    predicate: ClassVar[bool] = False

    def infer(self, *inputs: TensorType) -> TensorType:
        require(len(inputs) == self.arity, f"it takes {self.arity} inputs")
        dtype = inputs[0].dtype
        require(all(x.dtype == dtype for x in inputs[1:]), "the inputs must have one dtype")
        if dtype.kind not in self.kinds:
            raise ShapeError(f"it takes {' or '.join(_KIND_NAMES[kind] for kind in self.kinds)}")
        shape = broadcast_shapes(*[type.shape for type in inputs])
        return TensorType(shape, BOOL if self.predicate else dtype)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return out.size // 4  # The planner joins most of these into chains.

    def partials(self, *args: Any, **unused: Any) -> list[Expr] | None:
        """As `gradient`, but each in the output's shape. None if no input has a gradient."""
        return None

    def gradient(self, g: Expr, y: Expr, *inputs: Expr) -> InputGrads:
        if (grads := self.partials(g, y, *inputs)) is None:
            return [None] * len(inputs)
        return [unbroadcast(grad, x.shape) for grad, x in zip(grads, inputs, strict=True)]


class Reduction(Op):
    """Reduces `axes`, and keeps each of them with size 1."""

    axes: tuple[int, ...]
    # Whether reducing the results for some parts of an axis gives the result for all of it.
    associative: ClassVar[bool] = False

    def infer(self, x: TensorType) -> TensorType:
        valid = set(self.axes).intersection(range(len(x.shape)))
        require(len(valid) == len(self.axes), f"an axis is repeated or out of range for {x.shape}")
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(shape, x.dtype)

    def batch(self, shape: Shape, x: Batched) -> Expr:
        return dataclasses.replace(self, axes=tuple(axis + 1 for axis in self.axes))(x.value)

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        return None if axis in self.axes else [axis]


class AlongAxis(Op):
    """Works along `axis`, on each lane alone. The inputs and the result agree in all other axes."""

    axis: int

    def check_axis(self, x: TensorType) -> None:
        require(0 <= self.axis < len(x.shape), f"{x.shape} has no axis {self.axis}")

    def batch(self, shape: Shape, *inputs: Batched) -> Expr:
        shifted = dataclasses.replace(self, axis=self.axis + 1)
        return shifted(*[x.spread(shape[0]) for x in inputs])

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        return None if axis == self.axis else [axis] * len(inputs)
