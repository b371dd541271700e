"""Rules for elementwise math, reductions and products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import named_dtype
from glovebox.errors import UnsupportedError
from glovebox.ops import elementwise as e
from glovebox.ops import order, product, reduce, special
from glovebox.ops.index import take_along_axis
from glovebox.ops.select import astype, where
from glovebox.ops.shape import along, flip, moveaxis, pad
from glovebox.primitives.reduce import Sum
from glovebox.primitives.select import Bitcast, mask
from glovebox.tensorflow.rules.registry import RuleContext, rule, simple_rules, static


def _unless_zero(function: Callable[[Any, Any], Secret], checked: int) -> Callable[..., Secret]:
    """`function`, but 0 with finite gradients where the operand with index `checked` is 0."""

    def guarded(a: Any, b: Any) -> Secret:
        nonzero = e.not_equal((a, b)[checked], 0)
        return mask(function(a, where(nonzero, b, 1)), nonzero)

    return guarded


def _truncate_divide(a: Any, b: Any) -> Secret:
    if as_secret(a).dtype.kind == "f":
        return e.divide(a, b)
    return e.sign(a) * e.sign(b) * (e.abs(a) // e.abs(b))


simple_rules(
    {
        "Abs": e.abs,
        "Add": e.add,
        "AddN": lambda *terms: functools.reduce(e.add, terms),
        "AddV2": e.add,
        "BitwiseAnd": e.bitwise_and,
        "BitwiseOr": e.bitwise_or,
        "BitwiseXor": e.bitwise_xor,
        "Ceil": e.ceil,
        "ClipByValue": e.clip,
        "Cos": e.cos,
        "Cosh": lambda x: (e.exp(x) + e.exp(-x)) / 2,
        "Div": _truncate_divide,
        "DivNoNan": _unless_zero(e.divide, 1),
        "Equal": e.equal,
        "Erf": special.erf,
        "Erfc": special.erfc,
        "Exp": e.exp,
        "Expm1": e.expm1,
        "Floor": e.floor,
        "FloorDiv": e.floor_divide,
        "FloorMod": e.remainder,
        "Greater": e.greater,
        "GreaterEqual": e.greater_equal,
        "Invert": e.invert,
        "IsFinite": e.isfinite,
        "IsInf": e.isinf,
        "IsNan": e.isnan,
        "Less": e.less,
        "LessEqual": e.less_equal,
        "Log": e.log,
        "Log1p": e.log1p,
        "LogicalAnd": e.logical_and,
        "LogicalNot": e.logical_not,
        "LogicalOr": e.logical_or,
        "Maximum": e.maximum,
        "Minimum": e.minimum,
        "Mul": e.multiply,
        "MulNoNan": lambda a, b: where(e.equal(b, 0) & ~e.isfinite(a), 0, a) * b,
        "Neg": e.negative,
        "NotEqual": e.not_equal,
        "Pow": e.power,
        "RealDiv": e.divide,
        "Reciprocal": lambda x: 1 / x,
        "Rint": e.rint,
        "Round": lambda x: e.rint(x) if x.dtype.kind == "f" else x,
        "Rsqrt": lambda x: 1 / e.sqrt(x),
        "SelectV2": where,
        "Sign": e.sign,
        "Sin": e.sin,
        "Sinh": lambda x: (e.expm1(x) - e.expm1(-x)) / 2,
        "Sqrt": e.sqrt,
        "Square": e.square,
        "SquaredDifference": lambda a, b: e.square(e.subtract(a, b)),
        "Sub": e.subtract,
        "Tan": lambda x: e.sin(x) / e.cos(x),
        "Tanh": e.tanh,
        "Xdivy": _unless_zero(e.divide, 0),
        "Xlog1py": _unless_zero(lambda a, b: a * e.log1p(b), 0),
        "Xlogy": _unless_zero(lambda a, b: a * e.log(b), 0),
    }
)


@rule("Select")
def _select(context: RuleContext, condition: Any, a: Any, b: Any) -> Secret:
    """The older form, in which a vector of conditions picks whole rows."""
    return where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


@rule("Cast")
def _cast(context: RuleContext, x: Secret) -> Secret:
    return x  # Every result is converted to the dtype that TensorFlow gives it.


@rule("Bitcast")
def _bitcast(context: RuleContext, x: Secret) -> Secret:
    if context.dtype.kind == "u" or context.dtype.itemsize != x.dtype.itemsize:
        raise UnsupportedError(f"{x.dtype} read as {context.dtype}")
    return x if x.dtype == context.dtype else Bitcast(named_dtype(context.dtype.name).name)(x)


def _reduction(name: str, function: Callable[..., Secret], empty: float | None = None) -> None:
    @rule(name)
    def apply(context: RuleContext, x: Secret, axes: Any) -> Secret:
        positions = sorted({axis % x.ndim for axis in np.ravel(static(axes)).astype(int).tolist()})
        if empty is not None and x.dtype.kind == "f":
            widths = [(0, int(axis in positions and not size)) for axis, size in enumerate(x.shape)]
            x = pad(x, widths, constant_values=empty) if x.ndim else x
        return function(x, positions, keepdims=context.attr("keep_dims"))


def _sum(x: Secret, axes: list[int], keepdims: bool) -> Secret:
    return reduce.reduce_with(Sum, x, axes, keepdims)


_reduction("All", reduce.all)
_reduction("Any", reduce.any)
_reduction("Max", reduce.max, -math.inf)
_reduction("Mean", reduce.mean)
_reduction("Min", reduce.min, math.inf)
_reduction("Prod", reduce.prod)
_reduction("Sum", _sum)
simple_rules(
    {
        "ArgMax": lambda x, axis: order.argmax(x, static(axis)),
        "ArgMin": lambda x, axis: order.argmin(x, static(axis)),
    }
)


def _cumprod(x: Secret, axis: int) -> Secret:
    shift = 1
    while shift < x.shape[axis]:
        x, shift = x * _shifted(x, axis, shift, 1), 2 * shift
    return x


def _shifted(x: Secret, axis: int, by: int, fill: int) -> Secret:
    widths = [(by * (position == axis), 0) for position in range(x.ndim)]
    return pad(x, widths, constant_values=fill)[along(axis, slice(x.shape[axis]))]


@rule("Cumsum", "Cumprod")
def _scan(context: RuleContext, x: Secret, axis: Any) -> Secret:
    axis, is_product = static(axis) % x.ndim, context.op.type == "Cumprod"
    if context.attr("reverse"):
        x = flip(x, axis)
    if context.attr("exclusive"):
        x = _shifted(x, axis, 1, is_product)
    x = _cumprod(x, axis) if is_product else reduce.cumsum(x, axis)
    return flip(x, axis) if context.attr("reverse") else x


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(context: RuleContext, a: Any, b: Any) -> Secret:
    flags = ("transpose_a", "transpose_b") if context.op.type == "MatMul" else ("adj_x", "adj_y")
    sides = zip((a, b), flags, strict=True)
    return product.matmul(*[moveaxis(x, -1, -2) if context.attr(f) else x for x, f in sides])


@rule("Einsum")
def _einsum(context: RuleContext, *operands: Any) -> Secret:
    return product.einsum(context.attr("equation"), *operands)


@rule("TopKV2")
def _top_k(context: RuleContext, x: Secret, k: Any) -> list[Secret]:
    # Sorting the reversed axis, and reading from the end, keeps ties in their original order.
    keys = flip(x, -1)
    best = [flip(y, -1)[..., : static(k)] for y in (order.sort(keys), order.argsort(keys))]
    return [best[0], (x.shape[-1] - 1) - best[1]]


@rule("InTopKV2")
def _in_top_k(context: RuleContext, scores: Any, targets: Any, k: Any) -> Secret:
    scores, targets = as_secret(scores), as_secret(targets)
    valid = (targets >= 0) & (targets < scores.shape[1]) & reduce.all(e.isfinite(scores), 1)
    own = take_along_axis(scores, where(valid, targets, 0)[:, None])
    return e.logical_and(valid, reduce.sum(scores > own, 1) < k)


@rule("Bucketize")
def _bucketize(context: RuleContext, x: Secret) -> Secret:
    bounds = np.array(context.attr("boundaries"), np.float32)
    values = astype(x, np.float32) if x.dtype.kind == "i" else x
    return reduce.sum(~(values[..., None] < bounds), -1)
