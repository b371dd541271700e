"""MatrixOp: the base of every operation on stacks of matrices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from glovebox.core import tree
from glovebox.core.op import Op
from glovebox.core.pending import defer
from glovebox.core.registry import FrontEnd, front_end_of, opaque
from glovebox.core.secret import (
    Secret,
    as_secret,
    is_lazy,
    node_of,
    snapshot,
    type_of,
    with_gradient,
)
from glovebox.core.threads import shard, thread_count
from glovebox.core.types import (
    FLOAT64,
    Array,
    DType,
    Shape,
    TensorType,
    broadcast_shapes,
    require,
    widen,
)
from glovebox.errors import ShapeError, UnsupportedError
from glovebox.ops.shape import reshape, unbroadcast

# Floating-point operations in one unit of `Op.cost`.
_FLOPS_PER_UNIT = 16
# The most elements, and the most matrices, that a thread copies at a time.
_COPIED_ELEMENTS, _COPIED_MATRICES = 1 << 16, 1 << 12
# Bytes for the Python objects of one thread's work.
_THREAD_OVERHEAD = 16 << 10


@opaque
class MatrixOp:
    """An operation on matrices, applied to each one of a stack. Subclass it, and call an instance.

    A subclass gives `output_shapes`, `cost` and `compute` for one matrix of each input. The base
    checks ranks, broadcasts batch axes, converts to one float dtype and shares the batch among
    threads. Arrays and TensorFlow tensors are computed in this process. Only Glovebox's own ops
    take Secrets, as no Python reaches the enclave. One output is returned bare, several as a tuple.
    """

    # Whether `compute` takes a stack [count, rows, columns] in place of one matrix.
    takes_batches: ClassVar[bool] = False

    def output_shapes(self, *shapes: Any, **unused: Any) -> Sequence[Shape]:
        """Each output's shape, from each input's (rows, columns). Raise ShapeError to refuse."""
        raise NotImplementedError("a MatrixOp needs a method output_shapes")

    def cost(self, *shapes: Any, **unused: Any) -> int:
        """About how many floating-point operations one matrix takes. 0 asks for no threads."""
        raise NotImplementedError("a MatrixOp needs a method cost")

    def compute(self, *inputs: Any, **out: Any) -> None:
        """Fill each array of the tuple `out`. All arrays are contiguous, and of one dtype.

        It may run on several threads at once, and must not write to its inputs.
        """
        raise NotImplementedError("a MatrixOp needs a method compute")

    def gradient(self, cotangents: Any, outputs: Any, inputs: Any) -> Sequence[Secret | None]:
        """Each input's gradient, written with gb.* over whole stacks. A cotangent may be None."""
        raise UnsupportedError(f"{type(self).__name__} has no gradient; give it a gradient method")

    def __call__(self, *inputs: Any) -> Any:
        lazy = [leaf for x in inputs if is_lazy(x) for leaf in tree.leaves(x)]
        if any(isinstance(leaf, Secret) for leaf in lazy):
            outputs: Sequence[Any] = self._record(list(map(as_secret, inputs)))
        elif front := next(filter(None, map(front_end_of, lazy)), None):
            outputs = self._differentiably(front, list(map(as_secret, inputs)))
        else:
            outputs = self._on_arrays(*inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    _name: str | None = None

    def _register(self, name: str) -> Self:
        """Make this a primitive of the enclave."""
        self._name = name
        _ = self._primitive
        return self

    @functools.cached_property
    def _primitive(self) -> Op:
        members = {"matrix_op": self, "name": type(self).__name__, "__doc__": self.__doc__}
        primitive: Op = type(type(self).__name__, (_Batched,), members, name=self._name)()
        return primitive

    def _output_types(self, inputs: Sequence[Any]) -> tuple[Shape, list[TensorType]]:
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
            raise ShapeError(f"{self._name or type(self).__name__}({given}): {error}") from None
        dtype = _float_dtype(inputs)
        return batch, [TensorType((*batch, *shape), dtype) for shape in shapes]

    def _on_arrays(self, *inputs: Any) -> list[Array]:
        arrays = [
            x if type(x) is np.ndarray and x.dtype.kind == "f" else snapshot(x) for x in inputs
        ]
        batch, types = self._output_types(arrays)
        outputs = [np.empty(*type) for type in types]
        self._run(batch, arrays, outputs)
        return outputs

    def _run(self, batch: Shape, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if not any(y.size for y in outputs):
            return
        count, dtype = math.prod(batch), outputs[0].dtype
        results = [y.reshape(count, *y.shape[len(batch) :]) for y in outputs]
        ready = [
            x.shape[:-2] == batch and x.dtype == dtype and x.flags.c_contiguous and x.flags.aligned
            for x in inputs
        ]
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

        shard(work, count, self.cost(*[x.shape[-2:] for x in inputs]))

    def _workspace(self, itemsize: int, *shapes: Any) -> int:
        """The most bytes that one call of `compute` allocates. The enclave's ops must say."""
        raise NotImplementedError

    def _scratch(self, inputs: Sequence[TensorType]) -> int:
        """The most bytes that `_run` holds at once, if it has to copy every input."""
        batch, outputs = self._output_types(inputs)
        if not any(y.size for y in outputs):
            return 0
        count, itemsize = math.prod(batch), outputs[0].dtype.itemsize
        shapes = [x.shape[-2:] for x in inputs]
        threads = min(count, thread_count()) if self.cost(*shapes) else 1
        each = sum(map(math.prod, shapes))
        # Picking several matrices takes an index for each axis, and may copy them twice.
        several = min(count * each, threads * _COPIED_ELEMENTS) if count > 1 else 0
        indices = 8 * (len(batch) + 2) * min(count, threads * _COPIED_MATRICES)
        copies = max(threads * each, several) + several
        own = _THREAD_OVERHEAD + self._workspace(itemsize, *shapes)
        return copies * itemsize + indices + threads * own

    def _compute(self, inputs: list[Array], out: tuple[Array, ...]) -> None:
        for view in inputs:
            view.flags.writeable = False
        returned = self.compute(*inputs, out=out)  # type: ignore[func-returns-value]
        require(returned is None, "compute must fill the arrays of `out`, and return nothing")

    def _record(self, inputs: list[Secret]) -> list[Secret]:
        if self._name is None and any(node_of(x).runtime for x in inputs):
            raise UnsupportedError(
                f"the enclave runs no code of the host's, so {type(self).__name__} cannot take "
                "Secrets; compose it from gb.* and gb.linalg.*"
            )
        if any(node_of(x).pending for x in inputs):
            return list(defer(self._record, (inputs,), {}))
        dtype = self._output_types(inputs)[1][0].dtype
        inputs = [x.astype(dtype) for x in inputs]
        return self._unpack(self._primitive(*inputs), inputs)

    def _unpack(self, packed: Secret, inputs: Sequence[Secret]) -> list[Secret]:
        """The outputs, each with its own gradient rule, so that an unused one costs nothing."""

        def rule(index: int, g: Secret, packed: Secret, *inputs: Secret) -> list[Secret | None]:
            return [None, *self._shares(index, g, self._unpack(packed, inputs), inputs)]

        parts = _parts(packed, self._output_types(inputs)[1], reshape)
        return [
            with_gradient(part, functools.partial(rule, index), (packed, *inputs))
            for index, part in enumerate(parts)
        ]

    def _shares(
        self, index: int, g: Secret, outputs: Sequence[Secret], inputs: Sequence[Secret]
    ) -> list[Secret | None]:
        cotangents = [g if place == index else None for place in range(len(outputs))]
        found = self.gradient(cotangents, outputs, inputs)
        fits = isinstance(found, list | tuple) and len(found) == len(inputs)
        require(fits, "gradient must give a list, with one entry for each input")
        shares = zip(found, inputs, strict=True)
        return [s if s is None else unbroadcast(s, x.shape).astype(x.dtype) for s, x in shares]

    def _differentiably(self, front: FrontEnd, inputs: list[Secret]) -> list[Any]:
        types = [type_of(y) for y in self._record(inputs)]
        return front.apply(self._on_arrays, self._shares, inputs, types)


def _float_dtype(inputs: Sequence[Any]) -> DType:
    dtype = widen(np.result_type(*[x.dtype for x in inputs]))
    return dtype if dtype.kind == "f" else FLOAT64


def _parts(packed: Any, types: Sequence[TensorType], shaped: Callable[..., Any]) -> list[Any]:
    if len(types) == 1:
        return [packed]
    ends = np.cumsum([type.size for type in types]).tolist()
    return [shaped(packed[end - t.size : end], t.shape) for t, end in zip(types, ends, strict=True)]


class _Batched(Op):
    """A MatrixOp as a primitive. Several outputs lie one after another in one flat tensor."""

    matrix_op: ClassVar[MatrixOp]

    def infer(self, *inputs: TensorType) -> TensorType:
        try:
            _, types = self.matrix_op._output_types(inputs)
        except TypeError:
            raise ShapeError(f"it does not take {len(inputs)} inputs") from None
        require(all(x.dtype == types[0].dtype for x in inputs), "it takes floats of one dtype")
        flat = TensorType((sum(type.size for type in types),), types[0].dtype)
        return types[0] if len(types) == 1 else flat

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        batch, _ = self.matrix_op._output_types(inputs)
        shapes = [type.shape[-2:] for type in inputs]
        # A matrix so large that LAPACK threads it reports no cost of its own.
        flops = self.matrix_op.cost(*shapes) or shapes[0][0] ** 3
        return math.prod(batch) * flops // _FLOPS_PER_UNIT

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        return super().scratch(out) + self.matrix_op._scratch(inputs)

    def kernel(self, *inputs: Array, out: Array) -> None:
        batch, types = self.matrix_op._output_types(inputs)
        self.matrix_op._run(batch, inputs, _parts(out, types, np.reshape))
