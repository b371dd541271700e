"""The family of ops on stacks of matrices. Batch axes and threads are handled here, once."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from glovebox.core.expr import Expr
from glovebox.core.op import Batched, InputGrads, Op, RowAxes
from glovebox.core.threads import shard, thread_count, threads_for
from glovebox.core.types import FLOAT64, Array, Shape, TensorType, broadcast_shapes, require
from glovebox.errors import ShapeError
from glovebox.primitives.families import broadcast_axes, unbroadcast
from glovebox.primitives.shape import concatenate

# Floating-point operations in one unit of `Op.cost`.
_FLOPS_PER_UNIT = 16
# The most elements, and the most matrices, that a thread copies at a time.
_COPIED_ELEMENTS, _COPIED_MATRICES = 1 << 16, 1 << 12
# Bytes for the Python objects of one thread's work.
_THREAD_OVERHEAD = 16 << 10


class MatrixPrimitive(Op):
    """A subclass gives the first five methods, of which all but the last see one matrix.

    Several outputs lie one after another in one flat tensor.
    """

    # Whether `compute` takes a stack [count, rows, columns] in place of one matrix.
    takes_batches: ClassVar[bool] = False
    # Whether it also takes `threads`, and divides the stack among them itself.
    takes_threads: ClassVar[bool] = False

    def output_shapes(self, *shapes: Any, **unused: Any) -> Sequence[Shape]:
        """Each output's shape, from each input's (rows, columns). Raises ShapeError."""
        raise NotImplementedError

    def flops(self, *shapes: Any, **unused: Any) -> int:
        """About how many floating-point operations one matrix takes. 0 asks for no threads."""
        raise NotImplementedError

    def workspace(self, itemsize: int, *shapes: Any, **unused: Any) -> int:
        """The most bytes that one call of `compute` allocates."""
        raise NotImplementedError

    def compute(self, *inputs: Any, **out: Any) -> None:
        """Fill each array of the tuple `out`. All arrays are contiguous, and of one dtype."""
        raise NotImplementedError

    def partials(self, cotangents: Any, outputs: Any, inputs: Any) -> Sequence[Expr | None]:
        """Each input's gradient over whole stacks, not yet unbroadcast. A cotangent may be None."""
        raise NotImplementedError

    def output_types(self, inputs: Sequence[Any]) -> tuple[Shape, list[TensorType]]:
        """The batch's shape and the outputs' types, for inputs that have a shape and a dtype."""
        try:
            require(
                inputs and min(len(x.shape) for x in inputs) >= 2,
                "it takes matrices, or stacks of them: shape [..., rows, columns]",
            )
            shapes = self.output_shapes(*[x.shape[-2:] for x in inputs])
            require(
                all(isinstance(shape, tuple | list) for shape in shapes),
                "output_shapes must give a list of shapes, even for one output",
            )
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
        return super().scratch(out) + self._run_scratch(inputs)

    def kernel(self, *inputs: Array, out: Array) -> None:
        batch, types = self.output_types(inputs)
        self.run(batch, inputs, unpack(out, types))

    def gradient(self, g: Expr, y: Expr, *inputs: Expr) -> InputGrads:
        _, types = self.output_types(inputs)
        return self.input_grads(unpack(g, types), unpack(y, types), inputs)

    def input_grads(self, cotangents: Any, outputs: Any, inputs: Sequence[Expr]) -> list[Any]:
        """The `partials`, each in the type of its input."""
        found = self.partials(cotangents, outputs, inputs)
        fits = isinstance(found, list | tuple) and len(found) == len(inputs)
        require(fits, "gradient must give a list, with one entry for each input")
        pairs = zip(found, inputs, strict=True)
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
        count, dtype = math.prod(batch), outputs[0].dtype
        results = [y.reshape(count, *y.shape[len(batch) :]) for y in outputs]
        ready = [
            x.shape[:-2] == batch and x.dtype == dtype and x.flags.c_contiguous and x.flags.aligned
            for x in inputs
        ]
        cost = self.flops(*[x.shape[-2:] for x in inputs])
        if self.takes_threads and all(ready):
            stacks = [x.reshape(count, *x.shape[-2:]) for x in inputs]
            return self.compute(*stacks, out=results, threads=threads_for(count, cost))
        # The others are copied a few matrices at a time: a broadcast one may stand for millions.
        copied = sum(math.prod(x.shape[-2:]) for x, r in zip(inputs, ready, strict=True) if not r)
        step = max(1, min(_COPIED_ELEMENTS // copied, _COPIED_MATRICES)) if copied else count

        def matrices(x: Array, is_ready: bool, start: int, stop: int) -> Array:
            if is_ready:
                return x.reshape(count, *x.shape[-2:])[start:stop]
            whole = np.broadcast_to(x, (1, *batch, *x.shape[-2:]))
            # One index gives a view, so a large matrix is copied only once.
            places = np.unravel_index(start if step == 1 else np.arange(start, stop), (1, *batch))
            return np.require(whole[places], dtype, ["C", "A"]).reshape(stop - start, *x.shape[-2:])

        def compute(start: int, stop: int) -> None:
            own = [matrices(x, r, start, stop) for x, r in zip(inputs, ready, strict=True)]
            out = tuple(y[start:stop] for y in results)
            if self.takes_batches:
                self._compute(own, out)
                return
            for index in range(stop - start):
                self._compute([x[index] for x in own], tuple(y[index, ...] for y in out))

        def work(part: slice) -> None:
            for start in range(part.start, min(part.stop, count), step):
                compute(start, min(start + step, part.stop, count))

        shard(work, count, cost)

    def _compute(self, inputs: list[Array], out: tuple[Array, ...]) -> None:
        for view in inputs:
            view.flags.writeable = False
        returned = self.compute(*inputs, out=out)  # type: ignore[func-returns-value]
        require(returned is None, "compute must fill the arrays of `out`, and return nothing")

    def _run_scratch(self, inputs: Sequence[TensorType]) -> int:
        """The most bytes that `run` holds at once, if it has to copy every input."""
        batch, outputs = self.output_types(inputs)
        if not any(y.size for y in outputs):
            return 0
        count, itemsize = math.prod(batch), outputs[0].dtype.itemsize
        shapes = [x.shape[-2:] for x in inputs]
        threads = min(count, thread_count()) if self.flops(*shapes) else 1
        each = sum(map(math.prod, shapes))
        # Picking several matrices takes an index for each axis, and may copy them twice.
        several = min(count * each, threads * _COPIED_ELEMENTS) if count > 1 else 0
        indices = 8 * (len(batch) + 2) * min(count, threads * _COPIED_MATRICES)
        copies = max(threads * each, several) + several
        own = _THREAD_OVERHEAD + self.workspace(itemsize, *shapes)
        return copies * itemsize + indices + threads * own


def unpack(packed: Any, types: Sequence[TensorType]) -> list[Any]:
    """The outputs of a matrix op, from its result: an array or an Expr."""
    if len(types) == 1:
        return [packed]
    ends = itertools.accumulate(type.size for type in types)
    return [packed[end - t.size : end].reshape(t.shape) for t, end in zip(types, ends, strict=True)]
