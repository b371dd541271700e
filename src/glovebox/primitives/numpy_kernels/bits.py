"""Floats as integers."""

from glovebox.core.types import Array


def bits(x: Array) -> Array:
    """The same memory as integers. Choosing by bits has no branches, and keeps NaN out."""
    return x.view(f"i{x.itemsize}")
