"""The NumPy-style functions, composed of primitives. Importing registers them all."""

from glovebox.ops import elementwise, index, order, product, random, reduce, select, shape, special

__all__ = [
    "elementwise",
    "index",
    "order",
    "product",
    "random",
    "reduce",
    "select",
    "shape",
    "special",
]
