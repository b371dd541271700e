"""The primitives, and the NumPy-style functions composed of them. Importing registers them all."""

from glovebox.ops import (
    elementwise,
    index,
    order,
    patches,
    product,
    random,
    reduce,
    select,
    shape,
    special,
)

__all__ = [
    "elementwise",
    "index",
    "order",
    "patches",
    "product",
    "random",
    "reduce",
    "select",
    "shape",
    "special",
]
