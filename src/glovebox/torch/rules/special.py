"""Functions that the enclave has no kernel for. Each is composed of others, in float64."""

import math
from collections.abc import Callable
from typing import Any

from numpy.polynomial import Polynomial

from glovebox.core.secret import Secret
from glovebox.core.types import FLOAT64
from glovebox.ops.elementwise import cos, exp, expm1, floor, log, log1p, rint, sin, sqrt, square
from glovebox.ops.special import erf, erfc
from glovebox.primitives import elementwise as primitives
from glovebox.torch.rules.elementwise import copysign, signbit
from glovebox.torch.rules.operands import cast, choose, floating
from glovebox.torch.rules.registry import aten, rule

# The Bernoulli numbers B2, B4, ..., for the asymptotic series of log-gamma and its derivatives.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# Those series are exact in float64 from here on.
_ASYMPTOTIC = 12


def _in_float64(*ops: Any) -> Callable[[Callable[..., Secret]], Callable[..., Secret]]:
    def register(function: Callable[..., Secret]) -> Callable[..., Secret]:
        @rule(*ops)
        def widened(*operands: Secret) -> Secret:
            floats = floating(*operands)
            return cast(function(*[cast(x, FLOAT64) for x in floats]), floats[0].dtype)

        return function

    return register


rule(aten.erf.default)(lambda x: erf(*floating(x)))
rule(aten.erfc.default)(lambda x: erfc(*floating(x)))
_in_float64(aten.log2.default)(lambda x: log(x) / math.log(2))
_in_float64(aten.log10.default)(lambda x: log(x) / math.log(10))
_in_float64(aten.exp2.default)(lambda x: 2.0**x)
_in_float64(aten.tan.default)(lambda x: sin(x) / cos(x))
_in_float64(aten.atan.default)(lambda x: _atan2(x, cast(1, FLOAT64)))
_in_float64(aten.asin.default)(lambda x: _atan2(x, sqrt((1 - x) * (1 + x))))
_in_float64(aten.acos.default)(lambda x: _atan2(sqrt((1 - x) * (1 + x)), x))
_in_float64(aten.atanh.default)(lambda x: 0.5 * (log1p(x) - log1p(-x)))


@_in_float64(aten.cosh.default)
def _cosh(x: Secret) -> Secret:
    root = exp(0.5 * abs(x))  # exp(x) would overflow before the result does.
    return 0.5 * root * root + 0.5 * exp(-abs(x))


@_in_float64(aten.sinh.default)
def _sinh(x: Secret) -> Secret:
    return choose(abs(x) < 20, 0.5 * (expm1(x) - expm1(-x)), copysign(_cosh(x), x))


@_in_float64(aten.asinh.default)
def _asinh(x: Secret) -> Secret:
    size = abs(x)
    moderate = log1p(size + square(x) / (1 + sqrt(1 + square(x))))
    return copysign(choose(size < 1e8, moderate, log(size) + math.log(2)), x)


@_in_float64(aten.acosh.default)
def _acosh(x: Secret) -> Secret:
    moderate = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))
    return choose(x < 1e8, moderate, log(x) + math.log(2))


def _ratio(a: Secret, b: Secret) -> tuple[Secret, Secret]:
    """The smaller magnitude over the larger, and the larger."""
    small, large = primitives.minimum(abs(a), abs(b)), primitives.maximum(abs(a), abs(b))
    return choose(large == 0, 0, choose(small == large, 1, small / large)), large


@_in_float64(aten.hypot.default)
def _hypot(a: Secret, b: Secret) -> Secret:
    ratio, large = _ratio(a, b)
    is_infinite = primitives.isinf(a) | primitives.isinf(b)
    return choose(is_infinite, math.inf, large * sqrt(1 + square(ratio)))


@_in_float64(aten.atan2.default)
def _atan2(y: Secret, x: Secret) -> Secret:
    """A first guess is within 0.005. Adding the tangent of its error then cubes that error."""
    slope, _ = _ratio(y, x)
    angle = slope / (1 + 0.28 * square(slope))
    for _ in range(2):
        angle = angle + (slope * cos(angle) - sin(angle)) / (cos(angle) + slope * sin(angle))
    angle = choose(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(choose(signbit(x), math.pi - angle, angle), y)


def _horner(x: Secret, coefficients: Any) -> Secret:
    """The polynomial with these coefficients, from the constant term up."""
    total = cast(float(coefficients[-1]), x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total


@_in_float64(aten.lgamma.default)
def _lgamma(x: Secret) -> Secret:
    """Stirling's series, reached by the recurrence. A negative x is reflected."""
    z = choose(x < 0, 1 - x, x)
    is_small, steps = z < _ASYMPTOTIC, math.prod([z + k for k in range(1, _ASYMPTOTIC)], start=z)
    far = choose(is_small, z + _ASYMPTOTIC, z)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    series = _horner(1 / square(far), terms) / far + 0.5 * math.log(2 * math.pi)
    found = (far - 0.5) * (log(far) - 1) - 0.5 + series - choose(is_small, log(steps), 0)
    reflected = math.log(math.pi) - log(abs(sin(math.pi * (x - rint(x))))) - found
    found = choose((x == 1) | (x == 2), 0, choose(x < 0, reflected, found))
    return choose(primitives.isinf(x), math.inf, found)


def _hurwitz(n: int, z: Secret) -> Secret:
    """The sum of (z + k) ** -(n + 1) over all k from 0, for z >= 0. For n = 0, -digamma(z)."""

    def inverse_power(x: Secret, exponent: int) -> Secret:
        return math.prod([1 / x] * exponent, start=cast(1, FLOAT64))

    far = z + _ASYMPTOTIC + n
    first = sum(inverse_power(z + k, n + 1) for k in range(_ASYMPTOTIC + n))
    terms = [b * math.comb(2 * k + n - 1, n) / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    series = (_horner(1 / square(far), terms) / far + 0.5) * inverse_power(far, n + 1)
    return first + series + (inverse_power(far, n) / n if n else -log(far))


@rule(aten.polygamma.default)
def _polygamma(n: int, x: Secret) -> Secret:
    """A negative x is reflected, with the cotangent's n-th derivative: a polynomial of it."""
    (narrow,) = floating(x)
    x, sign = cast(narrow, FLOAT64), (-1) ** (n + 1)
    found = _hurwitz(n, choose(x < 0, 1 - x, x)) * float(sign * math.factorial(n))
    derivative = Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    angle = math.pi * (x - rint(x))
    reflected = -sign * found - _horner(cos(angle) / sin(angle), derivative.coef)
    reflected = choose(x == floor(x), sign * math.inf if n else math.nan, reflected)
    return cast(choose(x < 0, reflected, found), narrow.dtype)


rule(aten.polygamma_.default)(lambda x, n: _polygamma(n, x))


@_in_float64(aten.digamma.default)
def _digamma(x: Secret) -> Secret:
    return choose(x == 0, -1 / x, _polygamma(0, x))  # The sign of the zero counts.


def _inverse_erf(x: Secret, rest: Secret) -> Secret:
    """The y with erf(y) = x >= 0. `rest` is 1 - x, which keeps its precision in the tail.

    Winitzki's approximation is the first guess for Halley's method.
    """
    logarithm = log(rest * (1 + x))
    middle = 2 / (math.pi * 0.147) + 0.5 * logarithm
    y = sqrt(abs(sqrt(square(middle) - logarithm / 0.147) - middle))
    y = choose(x < 0.01, x * (math.sqrt(math.pi) / 2), y)
    for _ in range(4):
        error = choose(x < 0.5, erf(y) - x, rest - erfc(y))
        step = error * exp(square(y)) * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return choose(rest == 0, math.inf, y)


@_in_float64(aten.erfinv.default)
def _erfinv(x: Secret) -> Secret:
    return copysign(_inverse_erf(abs(x), 1 - abs(x)), x)


@_in_float64(aten.special_ndtri.default)
def _normal_quantile(p: Secret) -> Secret:
    tail = 2 * primitives.minimum(p, 1 - p)
    return copysign(math.sqrt(2) * _inverse_erf(abs(2 * p - 1), tail), p - 0.5)


@_in_float64(aten.special_erfcx.default)
def _erfcx(x: Secret) -> Secret:
    """exp(x * x) * erfc(x). Where those two would overflow, its asymptotic series."""
    terms = [math.prod(0.5 - j for j in range(1, k + 1)) for k in range(10)]
    series = _horner(1 / square(x), terms) / (x * math.sqrt(math.pi))
    return choose(x < 15, exp(square(x)) * erfc(x), series)
