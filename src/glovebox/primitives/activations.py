"""The activation functions that need a kernel of their own, for speed or for stability."""

import numpy as np

from glovebox.core.expr import Expr
from glovebox.core.types import Array
from glovebox.primitives.families import Elementwise
from glovebox.primitives.select import mask
from glovebox.primitives.tiles import tiles


class Relu(Elementwise, name="relu"):
    """max(x, 0), with a gradient of 0 at 0."""

    kinds = "if"
    in_place = (0,)

    def kernel(self, x: Array, out: Array) -> None:
        np.maximum(x, 0, out=out)

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return [mask(g, y > 0)]


class Sigmoid(Elementwise, name="sigmoid"):
    """1 / (1 + exp(-x)), with a gradient that is finite everywhere."""

    in_place = (0,)

    def kernel(self, x: Array, out: Array) -> None:
        np.multiply(x, -1, out=out)
        np.exp(out, out=out)
        out += 1
        np.reciprocal(out, out=out)

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return [g * y * (1 - y)]


class Softplus(Elementwise, name="softplus"):
    """log(1 + exp(x)), without overflow."""

    temporaries = 3

    def kernel(self, x: Array, out: Array) -> None:
        for tile in tiles(out.shape):
            np.add(np.maximum(x[tile], 0), np.log1p(np.exp(-np.abs(x[tile]))), out=out[tile])

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return [g * Sigmoid()(x)]
