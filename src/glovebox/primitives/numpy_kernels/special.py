"""The error function, which NumPy lacks."""

import functools
import math
from decimal import Decimal
from typing import Any

import numpy as np

from glovebox.core.types import Array
from glovebox.primitives.numpy_kernels.binding import kernel_of, temporaries
from glovebox.primitives.special import SLOPE, Erf, Erfc
from glovebox.primitives.tiles import tiles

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
    series = [SLOPE * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)]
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


def _erf(x: Array) -> Any:
    near_zero = x * _horner(_coefficients(x.itemsize)[1], x * x)
    return np.where(np.abs(x) < _SERIES_END, near_zero, np.copysign(1 - _tail(x), x))


def _erfc(x: Array) -> Any:
    tail = _tail(x)
    return tail + (x < 0) * (2 - 2 * tail)


@kernel_of(Erf, scratch=temporaries(7))
def erf(op: Erf, x: Array, out: Array) -> None:
    for tile in tiles(out.shape):
        out[tile] = _erf(x[tile])


@kernel_of(Erfc, scratch=temporaries(7))
def erfc(op: Erfc, x: Array, out: Array) -> None:
    for tile in tiles(out.shape):
        out[tile] = _erfc(x[tile])
