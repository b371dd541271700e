"""Arithmetic, comparisons, logic and rounding."""

import math
from collections.abc import Callable

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import BOOL, require
from glovebox.primitives import elementwise as primitives
from glovebox.primitives.index import gather
from glovebox.primitives.select import Bitcast, mask
from glovebox.primitives.shape import broadcast_to
from glovebox.torch.rules.operands import Operand, cast, choose, floating, full, promote
from glovebox.torch.rules.registry import aten, overload, rule


def _truth(*operands: Operand) -> list[Secret]:
    return [cast(x, BOOL) for x in operands]


def _direct(convert: Callable[..., list[Secret]], table: dict[str, primitives.Ufunc]) -> None:
    """Rules that are one primitive each, on converted operands."""
    for names, op in table.items():
        rule(*map(overload, names.split()))(lambda *operands, op=op: op(*convert(*operands)))


_direct(
    promote,
    {
        "mul.Tensor mul.Scalar": primitives.multiply,
        "floor_divide": primitives.floor_divide,
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": primitives.remainder,
        "maximum": primitives.maximum,
        "minimum": primitives.minimum,
        "neg": primitives.negative,
        "abs": primitives.abs,
        "floor": primitives.floor,
        "ceil": primitives.ceil,
        "eq.Tensor eq.Scalar": primitives.equal,
        "ne.Tensor ne.Scalar": primitives.not_equal,
        "lt.Tensor lt.Scalar": primitives.less,
        "le.Tensor le.Scalar": primitives.less_equal,
        "gt.Tensor gt.Scalar": primitives.greater,
        "ge.Tensor ge.Scalar": primitives.greater_equal,
        "isnan": primitives.isnan,
        "isinf": primitives.isinf,
        "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": primitives.bitwise_and,
        "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": primitives.bitwise_or,
        "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": primitives.bitwise_xor,
        "bitwise_not": primitives.invert,
    },
)
_direct(
    floating,
    {
        "div.Tensor div.Scalar": primitives.divide,
        "sqrt": primitives.sqrt,
        "exp": primitives.exp,
        "expm1": primitives.expm1,
        "log": primitives.log,
        "log1p": primitives.log1p,
        "sin": primitives.sin,
        "cos": primitives.cos,
        "tanh": primitives.tanh,
    },
)
_direct(
    _truth,
    {
        "logical_and": primitives.logical_and,
        "logical_or": primitives.logical_or,
        "logical_xor": primitives.logical_xor,
        "logical_not": primitives.logical_not,
    },
)


def scaled(x: Secret, factor: Operand) -> Secret:
    """factor * x. Only the integer 1, which is the ops' default, is left out.

    A float may be a learning rate, whose value must not change the program.
    """
    if isinstance(factor, int) and factor == 1:
        return x
    is_whole = isinstance(factor, Secret | int)
    require(is_whole or x.dtype.kind == "f", "integer tensors take only a whole number as a factor")
    return primitives.multiply(x, cast(factor, x.dtype))


@rule(aten.add.Tensor, aten.add.Scalar)
def add(a: Operand, b: Operand, alpha: Operand = 1) -> Secret:
    a, b = promote(a, b)
    return primitives.add(a, scaled(b, alpha))


@rule(aten.sub.Tensor, aten.sub.Scalar)
def _sub(a: Operand, b: Operand, alpha: Operand = 1) -> Secret:
    a, b = promote(a, b)
    return primitives.subtract(a, scaled(b, alpha))


@rule(aten.rsub.Tensor, aten.rsub.Scalar)
def _rsub(a: Operand, b: Operand, alpha: Operand = 1) -> Secret:
    return _sub(b, a, alpha)


@rule(aten.addcmul.default)
def _addcmul(x: Secret, a: Secret, b: Secret, value: Operand = 1) -> Secret:
    x, a, b = promote(x, a, b)
    return primitives.add(x, primitives.multiply(scaled(a, value), b))


@rule(aten.addcdiv.default)
def _addcdiv(x: Secret, a: Secret, b: Secret, value: Operand = 1) -> Secret:
    x, a, b = promote(x, a, b)
    return primitives.add(x, primitives.divide(scaled(a, value), b))


@rule(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(start: Secret, end: Secret, weight: Operand) -> Secret:
    """From the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    start, end = promote(start, end)
    span, weight = primitives.subtract(end, start), cast(weight, start.dtype)
    is_near = primitives.less(primitives.abs(weight), cast(0.5, start.dtype))
    step = choose(is_near, weight, primitives.subtract(weight, cast(1, start.dtype)))
    return primitives.add(choose(is_near, start, end), primitives.multiply(step, span))


@rule(aten.reciprocal.default)
def _reciprocal(x: Secret) -> Secret:
    return primitives.divide(*floating(1, x))


@rule(aten.rsqrt.default)
def _rsqrt(x: Secret) -> Secret:
    return _reciprocal(primitives.sqrt(*floating(x)))


# A general power takes many times as long as these.
_PLAIN_POWERS: dict[float, Callable[[Secret], Secret]] = {
    0: lambda x: full(x.shape, 1, x.dtype),
    1: lambda x: x,
    2: lambda x: primitives.multiply(x, x),
    3: lambda x: primitives.multiply(primitives.multiply(x, x), x),
    0.5: primitives.sqrt,
    -0.5: _rsqrt,
    -1: _reciprocal,
    -2: lambda x: _reciprocal(primitives.square(x)),
}


@rule(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Operand, exponent: Operand) -> Secret:
    x, y = promote(base, exponent)
    if isinstance(exponent, Secret):
        return primitives.power(x, y)
    require(x.dtype.kind == "f" or exponent >= 0, "an integer has no negative integer power")
    return _PLAIN_POWERS[exponent](x) if exponent in _PLAIN_POWERS else primitives.power(x, y)


@rule(aten.sign.default, aten.sgn.default)
def sign(x: Secret) -> Secret:
    """NaN gives 0."""
    return x if x.dtype == BOOL else mask(primitives.sign(x), primitives.equal(x, x))


@rule(aten.signbit.default)
def signbit(x: Secret) -> Secret:
    return (Bitcast(f"int{8 * x.dtype.itemsize}")(x) if x.dtype.kind == "f" else x) < 0


@rule(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(a: Operand, b: Operand) -> Secret:
    a, b = floating(a, b)
    return choose(signbit(b), -abs(a), abs(a))


@rule(aten.trunc.default)
def _trunc(x: Secret) -> Secret:
    return choose(x < 0, primitives.ceil(x), primitives.floor(x))


@rule(aten.round.default, aten.round.decimals)
def _round(x: Secret, decimals: int = 0) -> Secret:
    if not decimals:
        return primitives.rint(x) if x.dtype.kind == "f" else x
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return primitives.rint(x / scale) * scale
    return primitives.rint(x * scale) / scale


@rule(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(a: Operand, b: Operand) -> Secret:
    """The remainder with the sign of `a`."""
    a, b = promote(a, b)
    rest = primitives.remainder(abs(a), abs(b))
    return choose(a < 0, -rest, rest)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _div(a: Operand, b: Operand, *, rounding_mode: str | None) -> Secret:
    if rounding_mode is None:
        return primitives.divide(*floating(a, b))
    require(rounding_mode in ("floor", "trunc"), "rounding_mode must be None, 'floor' or 'trunc'")
    a, b = promote(a, b)
    if rounding_mode == "floor":
        return a // b
    return _trunc(a / b) if a.dtype.kind == "f" else (a - _fmod(a, b)) // b


@rule(aten.fmax.default)
def _fmax(a: Secret, b: Secret) -> Secret:
    return choose((b != b) | primitives.greater(*promote(a, b)), a, b)


@rule(aten.fmin.default)
def _fmin(a: Secret, b: Secret) -> Secret:
    return choose((b != b) | primitives.less(*promote(a, b)), a, b)


@rule(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(x: Secret, min: Operand | None = None, max: Operand | None = None) -> Secret:
    require(min is not None or max is not None, "it needs a min or a max")
    x, *_ = promote(x, *[bound for bound in (min, max) if bound is not None])
    if min is not None:
        x = primitives.maximum(x, cast(min, x.dtype))
    return x if max is None else primitives.minimum(x, cast(max, x.dtype))


@rule(aten.clamp_max.default, aten.clamp_max.Tensor)
def _clamp_max(x: Secret, max: Operand) -> Secret:
    return clamp(x, None, max)


@rule(aten.where.self)
def _where(condition: Secret, a: Operand, b: Operand) -> Secret:
    return choose(condition, a, b)


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(x: Secret, condition: Secret, value: Operand) -> Secret:
    require(not isinstance(value, Secret) or not value.shape, "the value must have no axes")
    return choose(condition, cast(value, x.dtype), x)


@rule(aten.nan_to_num.default)
def _nan_to_num(
    x: Secret, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Secret:
    if x.dtype.kind != "f":
        return x
    most = float(np.finfo(x.dtype).max)
    finite = choose(x == math.inf, most if posinf is None else posinf, x)
    finite = choose(x == -math.inf, -most if neginf is None else neginf, finite)
    return choose(x != x, nan or 0, finite)


def _shift_operands(x: Operand, bits: Operand) -> tuple[Secret, Secret, Secret]:
    """Both operands, and the powers of two of their dtype. Any other power reads as 0."""
    x, bits = promote(x, bits)
    require(x.dtype.kind == "i", "only integers can be shifted")
    return x, bits, constant(np.left_shift(1, np.arange(8 * x.dtype.itemsize, dtype=x.dtype)))


@rule(
    aten.bitwise_left_shift.Tensor,
    aten.bitwise_left_shift.Tensor_Scalar,
    aten.bitwise_left_shift.Scalar_Tensor,
    aten.__lshift__.Tensor,
    aten.__lshift__.Scalar,
)
def _left_shift(x: Operand, bits: Operand) -> Secret:
    x, bits, powers = _shift_operands(x, bits)
    return x * gather(powers, bits)


@rule(
    aten.bitwise_right_shift.Tensor,
    aten.bitwise_right_shift.Tensor_Scalar,
    aten.bitwise_right_shift.Scalar_Tensor,
    aten.__rshift__.Tensor,
    aten.__rshift__.Scalar,
)
def _right_shift(x: Operand, bits: Operand) -> Secret:
    x, bits, powers = _shift_operands(x, bits)
    leaves_some = (bits >= 0) & (bits < len(powers) - 1)
    return choose(leaves_some, x // gather(powers, bits), -cast(x < 0, x.dtype))


@rule(aten.fill.Scalar, aten.fill.Tensor)
def _fill(x: Secret, value: Operand) -> Secret:
    require(not isinstance(value, Secret) or not value.shape, "the value must have no axes")
    return broadcast_to(cast(value, x.dtype), x.shape)
