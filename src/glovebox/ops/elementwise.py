"""Functions that are one NumPy ufunc each."""

from collections.abc import Callable
from typing import Any

import numpy as np

from glovebox.core.function import function
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import BOOL
from glovebox.core.widening import widen
from glovebox.errors import ShapeError
from glovebox.ops.comparing import compare
from glovebox.ops.meaning import meaning_of
from glovebox.ops.operands import convert, is_weak, operand
from glovebox.ops.select import astype
from glovebox.ops.times import in_units_of
from glovebox.primitives import elementwise as primitives

# A general power takes many times as long as these, in constant time.
_PLAIN_POWERS: dict[float, Callable[[Secret], Secret]] = {
    0.5: primitives.sqrt,
    2: primitives.square,
    3: lambda x: primitives.multiply(primitives.square(x), x),
}


def _same_floats(a: Secret, b: Secret) -> bool:
    return a.dtype == b.dtype and a.dtype.kind == "f"


def _promoting(op: primitives.Ufunc) -> Callable[..., Secret]:
    """The function that promotes its operands as NumPy does, and records `op`."""

    is_plain = "f" in op.kinds and op is not primitives.power

    def apply(*values: Any) -> Secret:
        operands = list(map(operand, values))
        if op.kinds == "b":
            return op(*[astype(value, BOOL) for value in operands])
        given = [getattr(x, "dtype", float if isinstance(x, float) else int) for x in operands]
        # Python's numbers have no dtype to adapt to if they are alone, and always compare.
        if all(map(is_weak, operands)) or (op.predicate and any(map(_is_long, operands))):
            given = [np.dtype(kind) for kind in given]
        try:
            dtype = widen(op.ufunc.resolve_dtypes((*given, None))[0])
        except TypeError:
            raise ShapeError("NumPy does not define it for these dtypes; use astype") from None
        if op is primitives.power and (shortcut := _plain_power(operands[1])):
            return shortcut(convert(operands[0], dtype))
        return op(*[convert(value, dtype) for value in operands])

    def unary(x: Any) -> Secret:
        return apply(x)

    def binary(a: Any, b: Any) -> Secret:
        if meaning_of(a) or meaning_of(b):
            if op.predicate or op.name in ("add", "subtract", "maximum", "minimum"):
                a, b = in_units_of(b, a, op.name), in_units_of(a, b, op.name)
            if (result := compare(op.name, a, b)) is not None:
                return result
        # Most of a model's ops, and all of its gradients', have nothing to promote.
        if is_plain and isinstance(a, Secret) and isinstance(b, Secret) and _same_floats(a, b):
            return op(a, b)
        return apply(a, b)

    body: Callable[..., Secret] = unary if op.arity == 1 else binary
    body.__name__ = body.__qualname__ = op.name
    body.__doc__ = op.__doc__
    return function(body)


def _plain_power(exponent: Any) -> Callable[[Secret], Secret] | None:
    known = not isinstance(exponent, Secret) and np.ndim(exponent) == 0
    return _PLAIN_POWERS.get(np.asarray(exponent).item()) if known else None


def _is_long(value: object) -> bool:
    return isinstance(value, int) and not -(2**31) <= value < 2**31


add = _promoting(primitives.add)
subtract = _promoting(primitives.subtract)
multiply = _promoting(primitives.multiply)
divide = _promoting(primitives.divide)
floor_divide = _promoting(primitives.floor_divide)
remainder = _promoting(primitives.remainder)
power = _promoting(primitives.power)
maximum = _promoting(primitives.maximum)
minimum = _promoting(primitives.minimum)
negative = _promoting(primitives.negative)
abs = _promoting(primitives.abs)
sign = _promoting(primitives.sign)
square = _promoting(primitives.square)
sqrt = _promoting(primitives.sqrt)
exp = _promoting(primitives.exp)
expm1 = _promoting(primitives.expm1)
log = _promoting(primitives.log)
log1p = _promoting(primitives.log1p)
tanh = _promoting(primitives.tanh)
sin = _promoting(primitives.sin)
cos = _promoting(primitives.cos)
floor = _promoting(primitives.floor)
ceil = _promoting(primitives.ceil)
rint = _promoting(primitives.rint)
equal = _promoting(primitives.equal)
not_equal = _promoting(primitives.not_equal)
less = _promoting(primitives.less)
less_equal = _promoting(primitives.less_equal)
greater = _promoting(primitives.greater)
greater_equal = _promoting(primitives.greater_equal)
isnan = _promoting(primitives.isnan)
isinf = _promoting(primitives.isinf)
isfinite = _promoting(primitives.isfinite)
logical_and = _promoting(primitives.logical_and)
logical_or = _promoting(primitives.logical_or)
logical_xor = _promoting(primitives.logical_xor)
logical_not = _promoting(primitives.logical_not)
bitwise_and = _promoting(primitives.bitwise_and)
bitwise_or = _promoting(primitives.bitwise_or)
bitwise_xor = _promoting(primitives.bitwise_xor)
invert = _promoting(primitives.invert)


@function
def clip(x: Any, min: Any = None, max: Any = None) -> Secret:
    """Limit to [min, max]; either may be None. At a limit, x keeps its gradient."""
    clipped = as_secret(x) if min is None else maximum(x, min)
    return clipped if max is None else minimum(clipped, in_units_of(x, max, "minimum"))
