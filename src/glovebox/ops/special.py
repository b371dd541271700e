"""The error function, which NumPy lacks."""

from typing import Any

from glovebox.core.function import function
from glovebox.core.secret import Secret
from glovebox.ops.operands import floating
from glovebox.primitives.special import Erf, Erfc


@function
def erf(x: Any) -> Secret:
    """The error function."""
    return Erf()(floating(x))


@function
def erfc(x: Any) -> Secret:
    """1 - erf(x), exact for large x."""
    return Erfc()(floating(x))
