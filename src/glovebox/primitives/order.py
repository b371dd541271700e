"""Sorting, and the indices of extreme values."""

from glovebox.core.expr import Expr
from glovebox.core.op import InputGrads, Op, RowAxes
from glovebox.core.threads import thread_count
from glovebox.core.types import INT32, INT64, Array, Shape, TensorType, require
from glovebox.primitives import compiled
from glovebox.primitives.compiled import Compiled
from glovebox.primitives.families import AlongAxis


class _Sorting(AlongAxis, Compiled):
    """Its keys are its last input. If they are guarded, a twin sorts them by a network."""

    def check_axis(self, x: TensorType) -> None:
        super().check_axis(x)
        require(x.shape[self.axis] < 2**31 - 1, "the axis is too long to sort; sort it in parts")

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return (out.size + 2 * inputs[-1].size) * out.shape[self.axis].bit_length() ** 2 // 32

    def constant_time(self, *guarded: bool) -> Op:
        twin = ObliviousSort if len(guarded) == 2 else ObliviousArgsort
        return twin(self.axis) if guarded[-1] else self

    def kernel(self, *inputs: Array, out: Array) -> None:
        values, secret = inputs[0] if inputs[1:] else None, self.name.startswith("oblivious")
        compiled.kernels.sort(values, inputs[-1], self.axis, out, secret, thread_count())


class Argsort(_Sorting, name="argsort"):
    """The indices that sort an axis. Stable; NaN sorts last."""

    def infer(self, x: TensorType) -> TensorType:
        self.check_axis(x)
        return TensorType(x.shape, INT64)


class Sort(_Sorting, name="sort"):
    """Values in the order that sorts their keys along an axis. Stable; NaN sorts last.

    The values may have further axes after those of the keys, so that each key carries a row.
    """

    rearranges = True

    def infer(self, values: TensorType, keys: TensorType) -> TensorType:
        self.check_axis(keys)
        fits = values.shape[: len(keys.shape)] == keys.shape
        require(fits, f"the values' shape {values.shape} must begin with the keys', {keys.shape}")
        return values

    def gradient(self, g: Expr, y: Expr, values: Expr, keys: Expr) -> InputGrads:
        return [self(g, Argsort(self.axis)(keys)), None]

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        return None if axis == self.axis else [axis, axis if axis < len(inputs[1]) else None]


class ObliviousArgsort(Argsort):
    name = "oblivious_argsort"


class ObliviousSort(Sort):
    name = "oblivious_sort"


class Lexsort(AlongAxis, Compiled, name="lexsort"):
    """Records of int32 [..., words, records], in the order of their first `keys` words.

    Each `run` records must be in order already. One may be copied over another with equal keys.
    """

    keys: int
    run: int

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == INT32 and 0 < self.axis == len(x.shape) - 1, "it takes int32 matrices")
        require(0 < self.keys <= x.shape[-2], "the keys must be some of the words")
        require(0 < self.run < 2**31 and self.run.bit_count() == 1, "a run must be a power of two")
        return x

    def kernel(self, x: Array, out: Array) -> None:
        compiled.kernels.lexsort(x, self.keys, self.run, out, thread_count())

    def row_axes(self, axis: int, count: int, out: Shape, *inputs: Shape) -> RowAxes | None:
        return [axis] if axis < self.axis - 1 else None


class Argmax(AlongAxis, Compiled, name="argmax"):
    """The first index of the largest value, or of a NaN, along an axis that is kept."""

    def infer(self, x: TensorType) -> TensorType:
        self.check_axis(x)
        require(x.shape[self.axis], "an empty axis has no largest or smallest value")
        return TensorType((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]), INT64)

    def kernel(self, x: Array, out: Array) -> None:
        compiled.kernels.reduce(self.name, x, (self.axis,), out, thread_count())


class Argmin(Argmax, name="argmin"):
    """The first index of the smallest value, or of a NaN, along an axis that is kept."""
