"""Sorting, and the indices of extreme values."""

from typing import Any

from glovebox.core.function import function
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import require
from glovebox.ops.axes import as_axis
from glovebox.ops.meaning import has_kind
from glovebox.ops.shape import reshape, squeeze
from glovebox.primitives.order import Argmax, Argmin, Argsort, Sort


def _on_axis(x: Any, axis: int | None) -> tuple[Secret, int]:
    x = as_secret(x)
    require(not has_kind(x, "id"), "ids are hashes, and have no order; sort by another column")
    return (reshape(x, x.size), 0) if axis is None else (x, as_axis(axis, x.ndim))


def _arg_extreme(op: type[Argmax], x: Any, axis: int | None, keepdims: bool) -> Secret:
    x = as_secret(x)
    values, along = _on_axis(x, axis)
    found = op(along)(values)
    if not keepdims:
        return squeeze(found, along)
    return reshape(found, (1,) * x.ndim) if axis is None else found


@function
def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Secret:
    """The first index of the largest value, or of a NaN, as int64."""
    return _arg_extreme(Argmax, x, axis, keepdims)


@function
def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Secret:
    """The first index of the smallest value, or of a NaN, as int64."""
    return _arg_extreme(Argmin, x, axis, keepdims)


@function
def argsort(x: Any, axis: int | None = -1) -> Secret:
    """The indices that sort an axis, as int64. Stable; NaN sorts last."""
    values, along = _on_axis(x, axis)
    return Argsort(along)(values)


@function
def sort(x: Any, axis: int | None = -1) -> Secret:
    """Ascending order along an axis. NaN sorts last."""
    values, along = _on_axis(x, axis)
    return Sort(along)(values, values)
