"""Rules for elementwise math, reductions and products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from glovebox.core.secret import Secret, as_secret, node_of
from glovebox.core.types import INT32, INT64, DType, named_dtype
from glovebox.errors import UnsupportedError
from glovebox.ops import elementwise as e
from glovebox.ops import order, product, reduce, special
from glovebox.ops.codes import categories, rearranges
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
    rounded_down = e.not_equal(e.remainder(a, b), 0) & (e.less(a, 0) != e.less(b, 0))
    return e.add(e.floor_divide(a, b), rounded_down)


def _floor_divide(a: Any, b: Any) -> Secret:
    """NumPy rounds the exact quotient of floats down, and TensorFlow the rounded one."""
    return e.floor(e.divide(a, b)) if a.dtype.kind == "f" else e.floor_divide(a, b)


def _clip(x: Any, low: Any, high: Any) -> Secret:
    """The lower limit wins if the two cross, and a limit of NaN is no limit."""
    capped = where(e.greater(x, high), high, x)
    return where(capped < low, low, capped)


# These two go through x / 2, as e ** x overflows before they do.


def _sinh(x: Secret) -> Secret:
    return (e.expm1(x / 2) - e.expm1(-x / 2)) * ((e.exp(x / 2) + e.exp(-x / 2)) / 2)


def _cosh(x: Secret) -> Secret:
    twice_sinh = e.expm1(x / 2) - e.expm1(-x / 2)
    return 1 + twice_sinh * (twice_sinh / 2)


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
        "ClipByValue": _clip,
        "Cos": e.cos,
        "Cosh": _cosh,
        "Div": _truncate_divide,
        "DivNoNan": _unless_zero(e.divide, 1),
        "Equal": e.equal,
        "Erf": special.erf,
        "Erfc": special.erfc,
        "Exp": e.exp,
        "Expm1": e.expm1,
        "Floor": e.floor,
        "FloorDiv": _floor_divide,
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
        "Sinh": _sinh,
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
    """Every result is converted to the dtype that TensorFlow gives it, so little is left to do.

    A float that no integer holds gives the lowest, as in TensorFlow on x86. So a missing label or
    id is out of range, and is not taken for the first class.
    """
    if context.dtype not in (INT32, INT64) or x.dtype.kind != "f" or _holds_integers(x):
        return x
    lowest = np.iinfo(context.dtype).min
    return where(e.abs(x) < -float(lowest), x.astype(context.dtype), lowest)


def _holds_integers(x: Secret) -> bool:
    """Whether it is known to be integers that were cast to floats, as Keras casts its inputs."""
    node = node_of(x)
    while node.type.dtype.kind == "f" and rearranges(node.op):
        node = node.inputs[0]
    return node.type.dtype.kind != "f" or any(categories(x))


@rule("Bitcast")
def _bitcast(context: RuleContext, x: Secret) -> Secret:
    source = context.op.inputs[0].dtype
    if context.dtype.kind == "u" or not source.size == context.dtype.itemsize == x.dtype.itemsize:
        raise UnsupportedError(f"{source.name} read as {context.dtype}")
    return x if x.dtype == context.dtype else Bitcast(named_dtype(context.dtype.name).name)(x)


def _reduction(name: str, function: Callable[..., Secret], empty: str | None = None) -> None:
    @rule(name)
    def apply(context: RuleContext, x: Secret, axes: Any) -> Secret:
        positions = sorted({axis % x.ndim for axis in np.ravel(static(axes)).astype(int).tolist()})
        if empty is not None:
            widths = [(0, int(axis in positions and not size)) for axis, size in enumerate(x.shape)]
            x = pad(x, widths, constant_values=_limit(context.dtype, empty)) if x.ndim else x
        return function(x, positions, keepdims=context.attr("keep_dims"))


def _limit(dtype: DType, end: str) -> Any:
    if dtype.kind == "f":
        return -math.inf if end == "min" else math.inf
    return getattr(np.iinfo(dtype), end)


def _mean(x: Secret, axes: list[int], keepdims: bool) -> Secret:
    if x.dtype.kind == "f":
        return reduce.mean(x, axes, keepdims=keepdims)
    count = reduce.counted(x, axes)
    return _truncate_divide(reduce.sum(x, axes, keepdims=keepdims), count)


def _sum(x: Secret, axes: list[int], keepdims: bool) -> Secret:
    return reduce.reduce_with(Sum, x, axes, keepdims)


_reduction("All", reduce.all)
_reduction("Any", reduce.any)
_reduction("Max", reduce.max, "min")
_reduction("Mean", _mean)
_reduction("Min", reduce.min, "max")
_reduction("Prod", reduce.prod)
_reduction("Sum", _sum)


@rule("ArgMax", "ArgMin")
def _arg_extreme(context: RuleContext, x: Secret, axis: Any) -> Secret:
    """TensorFlow starts from the worst finite number at index 0, which NaN never beats."""
    largest = context.op.type == "ArgMax"
    if x.dtype.kind == "f":
        worst = np.finfo(x.dtype).min if largest else np.finfo(x.dtype).max
        x = where(x > worst if largest else x < worst, x, worst)
    return (order.argmax if largest else order.argmin)(x, static(axis))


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
