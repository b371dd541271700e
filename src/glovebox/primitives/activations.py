"""The activation functions that need a kernel of their own, for speed or for stability."""

from glovebox.core.expr import Expr
from glovebox.primitives.families import Elementwise
from glovebox.primitives.select import mask


class Relu(Elementwise, name="relu"):
    """max(x, 0), with a gradient of 0 at 0."""

    kinds = "if"

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return [mask(g, y > 0)]


class Sigmoid(Elementwise, name="sigmoid"):
    """1 / (1 + exp(-x)), with a gradient that is finite everywhere."""

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return [g * y * (1 - y)]


class Softplus(Elementwise, name="softplus"):
    """log(1 + exp(x)), without overflow."""

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return [g * Sigmoid()(x)]
