"""MatrixOp: the base of a user's own operation on stacks of matrices."""

from collections.abc import Sequence
from typing import Any, ClassVar

from glovebox.core.registry import opaque
from glovebox.core.secret import Secret
from glovebox.core.thread_pool import shard
from glovebox.core.types import Array, Shape, require
from glovebox.errors import UnsupportedError
from glovebox.linalg import dispatch
from glovebox.primitives.matrix import MatrixPrimitive


@opaque
class MatrixOp:
    """An operation on matrices, applied to each one of a stack. Subclass it, and call an instance.

    A subclass gives `output_shapes`, `cost` and `compute` for one matrix of each input. The base
    checks ranks, broadcasts batch axes, converts to one float dtype and spreads the batch over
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
        return dispatch.call(_UserPrimitive(self), *inputs)


class _UserPrimitive(MatrixPrimitive):
    """A MatrixOp as an op that is not registered, and so runs only in this process."""

    __slots__ = ("_op",)  # Not a field, as those are sent to the enclave.

    def __init__(self, op: MatrixOp) -> None:
        self._op = op

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _UserPrimitive) and other._op is self._op

    def __hash__(self) -> int:
        return id(self._op)

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self._op).__name__

    def output_shapes(self, *shapes: Shape) -> Sequence[Shape]:
        found = self._op.output_shapes(*shapes)
        require(
            all(isinstance(shape, tuple | list) for shape in found),
            "output_shapes must give a list of shapes, even for one output",
        )
        return found

    def flops(self, *shapes: Shape) -> int:
        return self._op.cost(*shapes)

    def compute(self, *inputs: Array, out: Sequence[Array], threads: int) -> None:
        count = len(inputs[0])

        def work(part: slice) -> None:
            for place in [part] if self._op.takes_batches else range(count)[part]:
                self._compute([x[place] for x in inputs], tuple(y[place, ...] for y in out))

        shard(work, count, self.flops(*[x.shape[-2:] for x in inputs]))

    def _compute(self, inputs: list[Array], out: tuple[Array, ...]) -> None:
        for view in inputs:
            view.flags.writeable = False
        returned = self._op.compute(*inputs, out=out)  # type: ignore[func-returns-value]
        require(returned is None, "compute must fill the arrays of `out`, and return nothing")

    def partials(self, cotangents: Any, outputs: Any, inputs: Any) -> Sequence[Secret | None]:
        found = self._op.gradient(cotangents, outputs, inputs)
        fits = isinstance(found, list | tuple) and len(found) == len(inputs)
        require(fits, "gradient must give a list, with one entry for each input")
        return found
