"""The error function and its complement."""

import math

from glovebox.core.expr import Expr
from glovebox.core.types import TensorType
from glovebox.primitives.elementwise import exp, square
from glovebox.primitives.families import Elementwise

SLOPE = 2 / math.sqrt(math.pi)


class Erf(Elementwise, name="erf"):
    """The error function."""

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 20 * out.size

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return [g * SLOPE * exp(-square(x))]


class Erfc(Erf, name="erfc"):
    """1 - erf(x), exact for large x."""

    def partials(self, g: Expr, y: Expr, x: Expr) -> list[Expr]:
        return super().partials(-g, y, x)
