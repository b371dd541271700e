"""Choosing between values, and converting between dtypes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from glovebox.core.function import function
from glovebox.core.op import InputGrads, Op
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import BOOL, Array, TensorType, broadcast_shapes, named_dtype, require
from glovebox.errors import ShapeError
from glovebox.ops.operands import promote
from glovebox.ops.shape import unbroadcast
from glovebox.ops.tiles import tiles


def bits(x: Array) -> Array:
    """The same memory as integers. Choosing by bits has no branches, and keeps NaN out."""
    return x.view(f"i{x.itemsize}")


class Mask(Op, name="mask"):
    """The input where a condition holds, and zero elsewhere, even in place of NaN."""

    in_place = (0,)

    def infer(self, x: TensorType, keep: TensorType) -> TensorType:
        require(keep.dtype == BOOL, "the condition must be boolean")
        return TensorType(broadcast_shapes(x.shape, keep.shape), x.dtype)

    def kernel(self, x: Array, keep: Array, out: Array) -> None:
        np.multiply(bits(x), keep, out=bits(out))

    def gradient(self, g: Secret, y: Secret, x: Secret, keep: Secret) -> InputGrads:
        return [unbroadcast(mask(g, keep), x.shape), None]


mask = Mask()


class Where(Op, name="where"):
    """One of two values, by a condition."""

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype == BOOL, "the condition must be boolean")
        require(a.dtype == b.dtype, "both values must have one dtype")
        return TensorType(broadcast_shapes(condition.shape, a.shape, b.shape), a.dtype)

    def kernel(self, condition: Array, a: Array, b: Array, out: Array) -> None:
        result = bits(out)
        np.bitwise_xor(bits(a), bits(b), out=result)
        result *= condition
        result ^= bits(b)

    def gradient(self, g: Secret, y: Secret, condition: Secret, a: Secret, b: Secret) -> InputGrads:
        return [
            None,
            unbroadcast(mask(g, condition), a.shape),
            unbroadcast(mask(g, ~condition), b.shape),
        ]


class Cast(Op, name="cast"):
    """Another dtype. Floats become integers by truncation, saturating; NaN becomes 0."""

    dtype: str

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, named_dtype(self.dtype))

    def kernel(self, x: Array, out: Array) -> None:
        np.copyto(out, x, casting="unsafe")
        if x.dtype.kind == "f" and out.dtype.kind == "i":
            # What the processor gives for these differs from one architecture to the next.
            limits = np.iinfo(out.dtype)
            for tile in tiles(out.shape):
                values, result = x[tile], out[tile]
                np.copyto(result, limits.max, where=values >= -float(limits.min))
                np.copyto(result, limits.min, where=values <= float(limits.min))
                np.copyto(result, 0, where=np.isnan(values))

    def gradient(self, g: Secret, y: Secret, x: Secret) -> InputGrads:
        return [astype(g, x.dtype)]


class Bitcast(Op, name="bitcast"):
    """The same bits as another number type of the same width."""

    dtype: str

    def infer(self, x: TensorType) -> TensorType:
        dtype = named_dtype(self.dtype)
        require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
        require(dtype != x.dtype, "the dtype must change")
        return TensorType(x.shape, dtype)

    def kernel(self, x: Array, out: Array) -> None:
        bits(out)[...] = bits(x)


@function
def astype(x: Any, dtype: DTypeLike) -> Secret:
    """Convert to bool, int32, int64, float32 or float64.

    Floats become integers by truncation, saturating at the type's limits. NaN becomes 0.
    """
    secret = as_secret(x)
    try:
        wanted = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    except TypeError:
        raise ShapeError(f"{dtype!r} is not a dtype") from None
    return secret if wanted == secret.dtype else Cast(wanted.name)(secret)


@function
def where(condition: Any, x: Any, y: Any) -> Secret:
    """`x` where `condition` holds, and `y` elsewhere."""
    return Where()(astype(condition, BOOL), *promote(x, y))
