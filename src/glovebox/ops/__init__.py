"""The NumPy-style functions, composed of primitives. Importing registers them all."""

from glovebox.ops import (
    elementwise,
    index,
    order,
    product,
    random,
    reduce,
    select,
    shape,
    sliding,
    special,
)
from glovebox.primitives import numpy_kernels  # noqa: F401  The host interprets programs with them.

__all__ = [
    "elementwise",
    "index",
    "order",
    "product",
    "random",
    "reduce",
    "select",
    "shape",
    "sliding",
    "special",
]
