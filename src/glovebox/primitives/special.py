"""The error function, which NumPy lacks."""

import functools
import math
from decimal import Decimal
from typing import Any

import numpy as np

from glovebox.core.expr import Expr
from glovebox.core.types import Array, TensorType
from glovebox.primitives.elementwise import exp, square
from glovebox.primitives.families import Elementwise
from glovebox.primitives.tiles import tiles

_SLOPE = 2 / math.sqrt(math.pi)
# (1 + 2x) exp(x^2) erfc(x) is nearly flat in t = (x - K) / (x + K), so a short polynomial fits.
_K = 3.75
_FIT_END, _UNDERFLOW = 26.5, 27.5
_SERIES_END = 0.5


@functools.cache
def _coefficients(itemsize: int) -> tuple[list[float], list[float]]:
    """The tail's polynomial in t, and the Taylor series of erf(x) / x in x^2; highest first."""
    from numpy.polynomial import Chebyshev, Polynomial

    def scaled(t: float) -> float:
        x = _K * (1 + t) / (1 - t)
        return (1 + 2 * x) * float((Decimal(x) ** 2).exp() * Decimal(math.erfc(x)))

    degree, terms = (10, 6) if itemsize == 4 else (22, 12)
    domain = [-1, (_FIT_END - _K) / (_FIT_END + _K)]
    fit = Chebyshev.interpolate(np.vectorize(scaled), degree, domain)
    series = [_SLOPE * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)]
    return fit.convert(kind=Polynomial).coef[::-1].tolist(), series[::-1]


def _horner(coefficients: list[float], x: Array) -> Array:
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total *= x
        total += coefficient
    return total


def _tail(x: Array) -> Any:
    """erfc(|x|)."""
    size = np.minimum(np.abs(x), _UNDERFLOW)
    scaled = _horner(_coefficients(x.itemsize)[0], (size - _K) / (size + _K))
    return scaled / (1 + 2 * size) * np.exp(-size * size)


class Erf(Elementwise, name="erf"):
    """The error function."""

    temporaries = 7

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 20 * out.size

    def kernel(self, x: Array, out: Array) -> None:
        for tile in tiles(out.shape):
            out[tile] = self._of(x[tile])

    def _of(self, x: Array) -> Any:
        near_zero = x * _horner(_coefficients(x.itemsize)[1], x * x)
        return np.where(np.abs(x) < _SERIES_END, near_zero, np.copysign(1 - _tail(x), x))

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return [g * _SLOPE * exp(-square(x))]


class Erfc(Erf, name="erfc"):
    """1 - erf(x), exact for large x."""

    def _of(self, x: Array) -> Any:
        tail = _tail(x)
        return tail + (x < 0) * (2 - 2 * tail)

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return super().partials(-g, y, x)
