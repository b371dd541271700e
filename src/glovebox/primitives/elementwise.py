"""Elementwise arithmetic, comparisons and logic. Most of these ops are one NumPy ufunc each."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from glovebox.core.expr import Expr
from glovebox.primitives.families import Elementwise
from glovebox.primitives.select import mask, where


class Ufunc(Elementwise):
    """The host's function for this op promotes its operands as `ufunc` does."""

    ufunc: ClassVar[np.ufunc]


def _ufunc(
    ufunc: np.ufunc,
    kinds: str,
    doc: str,
    partials: Callable[..., list[Expr]] | None = None,
    *,
    name: str | None = None,
) -> Ufunc:
    """Define the op for `ufunc`, and return its instance."""
    name = name or ufunc.__name__
    members = {
        "__doc__": doc,
        "ufunc": ufunc,
        "arity": ufunc.nin,
        "kinds": kinds,
        "predicate": any(loop.endswith("d->?") for loop in ufunc.types),
        "in_place": (0, 1),
        "kernel": staticmethod(ufunc),
        "partials": staticmethod(partials or (lambda *args: None)),
    }
    op: Ufunc = type(name.title().replace("_", ""), (Ufunc,), members, name=name)()
    return op


def _power_partials(g: Expr, y: Expr, a: Expr, b: Expr) -> list[Expr]:
    # The guards keep 0 * inf out of the derivatives of a**0 and 0**b.
    lowered = where((b == 0) & (a == 0), 1, b - 1)
    return [g * b * a**lowered, g * y * log(where(a > 0, a, 1))]


def _chosen(first: Expr, g: Expr) -> list[Expr]:
    return [mask(g, first), mask(g, ~first)]


add = _ufunc(np.add, "bif", "a + b.", lambda g, y, a, b: [g, g])
subtract = _ufunc(np.subtract, "if", "a - b.", lambda g, y, a, b: [g, -g])
multiply = _ufunc(np.multiply, "bif", "a * b.", lambda g, y, a, b: [g * b, g * a])
divide = _ufunc(np.divide, "f", "a / b, in floats.", lambda g, y, a, b: [g / b, -(g * (y / b))])
floor_divide = _ufunc(np.floor_divide, "if", "a // b. An integer over 0 gives 0.")
remainder = _ufunc(
    np.remainder,
    "if",
    "a % b, with the sign of b. An integer modulo 0 gives 0.",
    lambda g, y, a, b: [g, -(g * (a // b))],
)
power = _ufunc(
    np.power,
    "if",
    "a ** b. A negative integer power of an integer is truncated to 0, 1 or -1.",
    _power_partials,
)
maximum = _ufunc(
    np.maximum,
    "bif",
    "The larger value, or NaN. In a tie, a gets the gradient.",
    lambda g, y, a, b: _chosen(a >= b, g),
)
minimum = _ufunc(
    np.minimum,
    "bif",
    "The smaller value, or NaN. In a tie, a gets the gradient.",
    lambda g, y, a, b: _chosen(a <= b, g),
)

sign: Ufunc
cos: Ufunc
negative = _ufunc(np.negative, "if", "-x.", lambda g, y, x: [-g])
abs = _ufunc(np.abs, "bif", "The magnitude.", lambda g, y, x: [g * sign(x)], name="abs")
sign = _ufunc(np.sign, "if", "-1, 0, 1 or NaN.")
square = _ufunc(np.square, "if", "x * x.", lambda g, y, x: [g * (x * 2)])
sqrt = _ufunc(np.sqrt, "f", "The square root; NaN below 0.", lambda g, y, x: [g * 0.5 / y])
exp = _ufunc(np.exp, "f", "e ** x.", lambda g, y, x: [g * y])
expm1 = _ufunc(np.expm1, "f", "e ** x - 1, exact near 0.", lambda g, y, x: [g * exp(x)])
log = _ufunc(np.log, "f", "The natural logarithm; NaN below 0.", lambda g, y, x: [g / x])
log1p = _ufunc(np.log1p, "f", "log(1 + x), exact near 0.", lambda g, y, x: [g / (1 + x)])
tanh = _ufunc(np.tanh, "f", "The hyperbolic tangent.", lambda g, y, x: [g * (1 - square(y))])
sin = _ufunc(np.sin, "f", "The sine.", lambda g, y, x: [g * cos(x)])
cos = _ufunc(np.cos, "f", "The cosine.", lambda g, y, x: [-(g * sin(x))])
floor = _ufunc(np.floor, "bif", "Round down.")
ceil = _ufunc(np.ceil, "bif", "Round up.")
rint = _ufunc(np.rint, "f", "Round to the nearest whole number; halves go to the even one.")

equal = _ufunc(np.equal, "bif", "a == b.")
not_equal = _ufunc(np.not_equal, "bif", "a != b.")
less = _ufunc(np.less, "bif", "a < b.")
less_equal = _ufunc(np.less_equal, "bif", "a <= b.")
greater = _ufunc(np.greater, "bif", "a > b.")
greater_equal = _ufunc(np.greater_equal, "bif", "a >= b.")
isnan = _ufunc(np.isnan, "bif", "Whether x is NaN, as a missing number in a table is.")
isinf = _ufunc(np.isinf, "bif", "Whether x is infinite.")
isfinite = _ufunc(np.isfinite, "bif", "Whether x is neither NaN nor infinite.")
logical_and = _ufunc(np.logical_and, "b", "Whether both are non-zero.")
logical_or = _ufunc(np.logical_or, "b", "Whether either is non-zero.")
logical_xor = _ufunc(np.logical_xor, "b", "Whether exactly one is non-zero.")
logical_not = _ufunc(np.logical_not, "b", "Whether x is zero.")
bitwise_and = _ufunc(np.bitwise_and, "bi", "a & b.")
bitwise_or = _ufunc(np.bitwise_or, "bi", "a | b.")
bitwise_xor = _ufunc(np.bitwise_xor, "bi", "a ^ b.")
invert = _ufunc(np.invert, "bi", "~x.")
