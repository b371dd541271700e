"""Choosing between values, and converting between dtypes."""

from glovebox.core.expr import Expr, lift
from glovebox.core.op import InputGrads
from glovebox.core.types import BOOL, TensorType, broadcast_shapes, named_dtype, require
from glovebox.primitives.families import Broadcasting, unbroadcast


class Mask(Broadcasting, name="mask"):
    """The input where a condition holds, and zero elsewhere, even in place of NaN."""

    def infer(self, x: TensorType, keep: TensorType) -> TensorType:
        require(keep.dtype == BOOL, "the condition must be boolean")
        return TensorType(broadcast_shapes(x.shape, keep.shape), x.dtype)

    def gradient(self, g: Expr, y: Expr, x: Expr, keep: Expr) -> InputGrads:
        return [unbroadcast(mask(g, keep), x.shape), None]


mask = Mask()


class Where(Broadcasting, name="where"):
    """One of two values, by a condition."""

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype == BOOL, "the condition must be boolean")
        require(a.dtype == b.dtype, "both values must have one dtype")
        return TensorType(broadcast_shapes(condition.shape, a.shape, b.shape), a.dtype)

    def gradient(self, g: Expr, y: Expr, condition: Expr, a: Expr, b: Expr) -> InputGrads:
        return [
            None,
            unbroadcast(mask(g, condition), a.shape),
            unbroadcast(mask(g, ~condition), b.shape),
        ]


def where(condition: Expr, a: Expr | float, b: Expr | float) -> Expr:
    """One of the two values may be a Python number."""
    return Where()(condition, *lift(a, b))


class Cast(Broadcasting, name="cast"):
    """Another dtype. Floats become integers by truncation, saturating; NaN becomes 0."""

    dtype: str
    rearranges = True

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, named_dtype(self.dtype))

    def gradient(self, g: Expr, y: Expr, x: Expr) -> InputGrads:
        return [g.astype(x.dtype)]


class Bitcast(Broadcasting, name="bitcast"):
    """The same bits as another number type of the same width."""

    dtype: str

    def infer(self, x: TensorType) -> TensorType:
        dtype = named_dtype(self.dtype)
        require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
        require(dtype != x.dtype, "the dtype must change")
        return TensorType(x.shape, dtype)
