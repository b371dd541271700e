"""Ops that are one NumPy ufunc each."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from glovebox.core.function import function
from glovebox.core.op import InputGrads, Op
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import BOOL, Array, TensorType, broadcast_shapes, require, widen
from glovebox.errors import ShapeError
from glovebox.ops.operands import convert, is_weak, operand
from glovebox.ops.select import astype, mask, where
from glovebox.ops.shape import unbroadcast
from glovebox.ops.tiles import tile_bytes, tiles

_KIND_NAMES = {"b": "booleans", "i": "integers", "f": "floats"}


class Elementwise(Op):
    """Broadcasts inputs of one dtype. `partials` gives each input's share before unbroadcasting."""

    arity: ClassVar[int] = 1
    kinds: ClassVar[str] = "f"
    predicate: ClassVar[bool] = False
    # How many arrays a kernel that works in tiles holds at once, each the size of a tile.
    temporaries: ClassVar[int] = 0

    def infer(self, *inputs: TensorType) -> TensorType:
        require(len(inputs) == self.arity, f"it takes {self.arity} inputs")
        dtype = inputs[0].dtype
        require(inputs[-1].dtype == dtype, "the inputs must have one dtype")
        if dtype.kind not in self.kinds:
            raise ShapeError(f"it takes {' or '.join(_KIND_NAMES[kind] for kind in self.kinds)}")
        shape = broadcast_shapes(*[type.shape for type in inputs])
        return TensorType(shape, BOOL if self.predicate else dtype)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return out.size // 4  # The planner joins most of these into chains.

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        temporaries = tile_bytes(out.size, self.temporaries * inputs[0].dtype.itemsize)
        return super().scratch(out, *inputs) + temporaries

    def partials(self, *args: Any, **unused: Any) -> list[Secret] | None:
        return None

    def gradient(self, g: Secret, y: Secret, *inputs: Secret) -> InputGrads:
        if (shares := self.partials(g, y, *inputs)) is None:
            return [None] * len(inputs)
        return [unbroadcast(share, x.shape) for share, x in zip(shares, inputs, strict=True)]


def _ufunc(
    ufunc: np.ufunc,
    kinds: str,
    doc: str,
    partials: Callable[..., list[Secret]] | None = None,
    *,
    name: str | None = None,
    kernel: Callable[..., None] | None = None,
    temporaries: int = 0,
) -> Callable[..., Secret]:
    """Define the op for `ufunc`, and return the function that promotes operands and records it."""
    name = name or ufunc.__name__
    members = {
        "__doc__": doc,
        "arity": ufunc.nin,
        "kinds": kinds,
        "predicate": any(loop.endswith("d->?") for loop in ufunc.types),
        "temporaries": temporaries,
        "in_place": () if kernel else (0, 1),
        "kernel": staticmethod(kernel or ufunc),
        "partials": staticmethod(partials or (lambda *args: None)),
    }
    op: Op = type(name.title().replace("_", ""), (Elementwise,), members, name=name)()

    def apply(*values: Any) -> Secret:
        operands = list(map(operand, values))
        if kinds == "b":
            return op(*[astype(value, BOOL) for value in operands])
        given = [getattr(x, "dtype", float if isinstance(x, float) else int) for x in operands]
        # Python's numbers have no dtype to adapt to if they are alone, and always compare.
        if all(map(is_weak, operands)) or (members["predicate"] and any(map(_is_long, operands))):
            given = [np.dtype(kind) for kind in given]
        try:
            dtype = widen(ufunc.resolve_dtypes((*given, None))[0])
        except TypeError:
            raise ShapeError("NumPy does not define it for these dtypes; use astype") from None
        return op(*[convert(value, dtype) for value in operands])

    def unary(x: Any) -> Secret:
        return apply(x)

    def binary(a: Any, b: Any) -> Secret:
        return apply(a, b)

    body: Callable[..., Secret] = unary if ufunc.nin == 1 else binary
    body.__name__ = body.__qualname__ = name
    body.__doc__ = doc
    return function(body)


def _is_long(value: object) -> bool:
    return isinstance(value, int) and not -(2**31) <= value < 2**31


def _power(a: Array, b: Array, out: Array) -> None:
    if out.dtype.kind == "f":
        np.power(a, b, out=out)
        return
    a, b = np.broadcast_to(a, out.shape), np.broadcast_to(b, out.shape)
    for tile in tiles(out.shape):
        base, exponent, result = a[tile], b[tile], out[tile]
        # NumPy raises on a negative integer exponent, which would tell the host of one.
        np.power(base, np.where(exponent < 0, exponent & 1, exponent), out=result)
        result *= (exponent >= 0) | (base == 1) | (base == -1)


def _power_partials(g: Secret, y: Secret, a: Secret, b: Secret) -> list[Secret]:
    # The guards keep 0 * inf out of the derivatives of a**0 and 0**b.
    lowered = where((b == 0) & (a == 0), 1, b - 1)
    return [g * b * a**lowered, g * y * log(where(a > 0, a, 1))]


def _chosen(first: Secret, g: Secret) -> list[Secret]:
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
    kernel=_power,
    temporaries=3,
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

sign: Callable[..., Secret]
cos: Callable[..., Secret]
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


@function
def clip(x: Any, min: Any = None, max: Any = None) -> Secret:
    """Limit to [min, max]; either may be None. At a limit, x keeps its gradient."""
    clipped = as_secret(x) if min is None else maximum(x, min)
    return clipped if max is None else minimum(clipped, max)
