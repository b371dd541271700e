"""Sizes and axes as callers give them, checked and made plain. Primitives take only that form."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

from glovebox.errors import ShapeError

Axes: TypeAlias = int | Iterable[int] | None


def as_int(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        kind = type(value).__name__
        raise ShapeError(f"{what} must be a plain integer, not {kind}") from None


def as_ints(values: Any, what: str) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    single = not isinstance(values, Iterable) or (
        isinstance(values, SupportsIndex) and not getattr(values, "shape", ())
    )
    return tuple(as_int(value, what) for value in ([values] if single else values))


def as_axis(axis: Any, rank: int) -> int:
    index = as_int(axis, "an axis")
    if not -rank <= index < rank:
        raise ShapeError(f"axis {index} is out of range for {rank} axes")
    return index % rank


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Distinct, non-negative axes in the order given. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(axis, rank) for axis in as_ints(axes, "an axis"))
    if len(set(found)) != len(found):
        raise ShapeError(f"axes {found} name an axis twice")
    return found
