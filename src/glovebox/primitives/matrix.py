"""The family of ops on stacks of matrices. Batch axes and threads are handled here, once."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from glovebox.core.expr import Expr
from glovebox.core.op import Batched, InputGrads, Op, RowAxes
from glovebox.core.threads import threads_for
from glovebox.core.types import FLOAT64, Array, Shape, TensorType, broadcast_shapes, require
from glovebox.errors import ShapeError
from glovebox.primitives.families import broadcast_axes, unbroadcast
from glovebox.primitives.shape import concatenate
from glovebox.primitives.tiles import tiles

# Floating-point operations in one unit of `Op.cost`.
_FLOPS_PER_UNIT = 16
# The most elements that are copied at a time for each thread, unless one matrix has more.
_COPIED_ELEMENTS = 1 << 16
# Bytes for the Python objects of one thread's work.
_THREAD_OVERHEAD = 16 << 10


class MatrixPrimitive(Op):
    """A subclass gives the first five methods, of which the first three see one matrix.

    Several outputs lie one after another in one flat tensor.
    """

    def output_shapes(self, *shapes: Any, **unused: Any) -> Sequence[Shape]:
        """Each output's shape, from each input's (rows, columns). Raises ShapeError."""
        raise NotImplementedError

    def flops(self, *shapes: Any, **unused: Any) -> int:
        """About how many floating-point operations one matrix takes. 0 asks for no threads."""
        raise NotImplementedError

    def workspace(self, itemsize: int, *shapes: Any, **unused: Any) -> int:
        """The most bytes that `compute` allocates for each matrix that it works on at once."""
        raise NotImplementedError

    def compute(self, *inputs: Any, **out: Any) -> None:
        """Fill each array of `out`, on `threads`. All are contiguous stacks [count, ...]."""
        raise NotImplementedError

    def partials(self, cotangents: Any, outputs: Any, inputs: Any) -> Sequence[Expr | None]:
        """Each input's gradient over whole stacks, not yet unbroadcast. A cotangent may be None."""
        raise NotImplementedError

    def parts(self, *shapes: Any, **unused: Any) -> int:
        """How many threads can share one matrix."""
        return 1

    def _threads(self, count: int, shapes: Sequence[Shape]) -> int:
        parts = self.parts(*shapes)
        return threads_for(count * parts, self.flops(*shapes) // parts)

    def output_types(self, inputs: Sequence[Any]) -> tuple[Shape, list[TensorType]]:
        """The batch's shape and the outputs' types, for inputs that have a shape and a dtype."""
        try:
            require(
                inputs and min(len(x.shape) for x in inputs) >= 2,
                "it takes matrices, or stacks of them: shape [..., rows, columns]",
            )
            shapes = self.output_shapes(*[x.shape[-2:] for x in inputs])
            batch = broadcast_shapes(*[x.shape[:-2] for x in inputs])
        except ShapeError as error:
            given = ", ".join(f"{x.dtype} {tuple(x.shape)}" for x in inputs)
            raise ShapeError(f"{self.name}({given}): {error}") from None
        common = np.result_type(*[x.dtype for x in inputs])
        dtype = common if common.kind == "f" else FLOAT64
        return batch, [TensorType((*batch, *shape), dtype) for shape in shapes]

    def infer(self, *inputs: TensorType) -> TensorType:
        try:
            _, types = self.output_types(inputs)
        except TypeError:
            raise ShapeError(f"it does not take {len(inputs)} inputs") from None
        require(all(x.dtype == types[0].dtype for x in inputs), "it takes floats of one dtype")
        flat = TensorType((sum(type.size for type in types),), types[0].dtype)
        return types[0] if len(types) == 1 else flat

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        batch, _ = self.output_types(inputs)
        shapes = [type.shape[-2:] for type in inputs]
        # A matrix so large that LAPACK threads it reports no cost of its own.
        flops = self.flops(*shapes) or shapes[0][0] ** 3
        return math.prod(batch) * flops // _FLOPS_PER_UNIT

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        """Enough for `run` to copy every input."""
        if not out.size:
            return super().scratch(out)
        count, shapes = math.prod(self.output_types(inputs)[0]), [x.shape[-2:] for x in inputs]
        threads, itemsize = self._threads(count, shapes), out.dtype.itemsize
        copies = min(count, _tile_size(shapes, threads)) * sum(map(math.prod, shapes)) * itemsize
        own = _THREAD_OVERHEAD + self.workspace(itemsize, *shapes)
        return super().scratch(out) + copies + min(count, threads) * own

    def kernel(self, *inputs: Array, out: Array) -> None:
        batch, types = self.output_types(inputs)
        self.run(batch, inputs, unpack(out, types))

    def gradient(self, g: Expr, y: Expr, *inputs: Expr) -> InputGrads:
        _, types = self.output_types(inputs)
        return self.input_grads(unpack(g, types), unpack(y, types), inputs)

    def input_grads(self, cotangents: Any, outputs: Any, inputs: Sequence[Expr]) -> list[Any]:
        """The `partials`, each in the type of its input."""
        pairs = zip(self.partials(cotangents, outputs, inputs), inputs, strict=True)
        return [g if g is None else unbroadcast(g, x.shape).astype(x.dtype) for g, x in pairs]

    def batch(self, shape: Shape, *inputs: Batched) -> Expr:
        stack, types = self.output_types([x.row_type for x in inputs])
        packed = self(*[x.aligned(len(stack) + 3) for x in inputs])
        if len(types) == 1:
            return packed
        # The outputs lie one after another, each with all its rows. Regroup them by row.
        flat = [TensorType((shape[0], type.size), type.dtype) for type in types]
        parts: list[Expr] = unpack(packed, flat)
        return concatenate(parts, 1)

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        stack, types = self.output_types([TensorType(shape, FLOAT64) for shape in inputs])
        if len(types) > 1 or axis >= len(stack):
            return None
        return broadcast_axes(axis, (*stack, 1, 1), inputs)

    def run(self, batch: Shape, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fill `outputs`, with the stack spread over threads."""
        if not any(y.size for y in outputs):
            return
        count, dtype, shapes = math.prod(batch), outputs[0].dtype, [x.shape[-2:] for x in inputs]
        threads = self._threads(count, shapes)

        def compute(matrices: Sequence[Array], results: Sequence[Array]) -> None:
            size = math.prod(matrices[0].shape[:-2])
            stacks = [x.reshape(size, *x.shape[-2:]) for x in matrices]
            out = tuple(y.reshape(size, *y.shape[len(batch) :]) for y in results)
            self.compute(*stacks, out=out, threads=threads)

        if all(
            x.shape[:-2] == batch and x.dtype == dtype and x.flags.c_contiguous and x.flags.aligned
            for x in inputs
        ):
            return compute(inputs, outputs)
        # Copy a few matrices at a time: a broadcast one may stand for millions.
        whole = [np.broadcast_to(x, batch + x.shape[-2:]) for x in inputs]
        for tile in tiles(batch, _tile_size(shapes, threads)):
            results = [y[tile] for y in outputs]
            compute([np.require(x[tile], dtype, ["C", "A"]) for x in whole], results)


def _tile_size(shapes: Sequence[Shape], threads: int) -> int:
    """How many matrices of each input are copied at a time."""
    return threads * max(1, _COPIED_ELEMENTS // max(1, sum(map(math.prod, shapes))))


def unpack(packed: Any, types: Sequence[TensorType]) -> list[Any]:
    """The outputs of a matrix op, from its result: an array or an Expr."""
    if len(types) == 1:
        return [packed]
    ends = itertools.accumulate(type.size for type in types)
    return [packed[end - t.size : end].reshape(t.shape) for t, end in zip(types, ends, strict=True)]
