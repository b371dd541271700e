"""Reductions and scans along axes."""

import math
from typing import Any

import numpy as np

from glovebox.core.autodiff import full
from glovebox.core.function import function
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import BOOL, INT64, Shape, TensorType, require
from glovebox.ops.axes import Axes, as_axes, as_axis
from glovebox.ops.elementwise import maximum, sqrt, square
from glovebox.ops.encodings import calling_modules, warn
from glovebox.ops.mask_rules import RowMask, row_mask
from glovebox.ops.meaning import has_kind, meaning_of
from glovebox.ops.operands import floating
from glovebox.ops.select import astype
from glovebox.ops.shape import concatenate, moveaxis, reshape
from glovebox.primitives.families import Reduction
from glovebox.primitives.reduce import Cumsum, Max, Min, Sum

# What lies between a user's own sum or mean and this module.
_DIRECT = {__name__, "glovebox.core.function", "glovebox.core.secret"}


def _count(shape: Shape, axes: Axes) -> int:
    return math.prod(shape[axis] for axis in as_axes(axes, len(shape)))


def _mask_along(x: Secret, axes: Axes) -> RowMask | None:
    """The mask of a filtered table's rows, if they lie along one of these axes."""
    mask = row_mask(x)
    return mask if mask and mask.axis in as_axes(axes, x.ndim) else None


def counted(x: Secret, axes: Axes) -> Secret | int:
    """How many elements a reduction along `axes` takes in. Dropped rows do not count."""
    count, mask = _count(x.shape, axes), _mask_along(x, axes)
    return count if mask is None else sum(mask.keep) * (count // len(mask.keep))


def _divisor(x: Secret, axes: Axes, ddof: float = 0) -> Secret | float:
    if isinstance(count := counted(x, axes), Secret):
        return astype(maximum(count - ddof, 0), x.dtype)
    return float(np.maximum(count - ddof, 0))


def reduce_with(op: type[Reduction], x: Secret, axis: Axes, keepdims: bool) -> Secret:
    """Apply a reduction in the input's own dtype."""
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    trivial = [x.shape[place] for place in axes].count(1) == len(axes)
    return _drop(x if trivial and not _mask_along(x, axes) else op(axes)(x), axes, keepdims)


def _drop(reduced: Secret, axes: tuple[int, ...], keepdims: bool) -> Secret:
    rest = [size for place, size in enumerate(reduced.shape) if place not in axes]
    return reduced if keepdims else reshape(reduced, rest)


def _numbers(x: Any) -> Any:
    require(
        not has_kind(x, "id"),
        "ids have no arithmetic. Use count or nunique, or the table's min and max",
    )
    return x


def _check_codes(x: Any) -> None:
    """The mean of two codes is a share. A column of yes, no and gaps has three."""
    if (meaning := meaning_of(x)) and meaning.kind == "category":
        own = meaning.encodings[0]
        if own.categories > 2 and _DIRECT.issuperset(calling_modules()):
            warn(
                f"{own.column!r} holds {own.categories} categories, of which one may stand for "
                'gaps, and this adds up their codes. For a share, write (column == "yes").mean(). '
                "To add up codes with no warning, add 0 to the column first."
            )


def _summable(x: Any) -> Secret:
    secret = as_secret(_numbers(x))
    return secret if secret.dtype.kind == "f" else astype(secret, INT64)


@function
def sum(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The sum. Integers and booleans add up as int64."""
    _check_codes(x)
    return reduce_with(Sum, _summable(x), axis, keepdims)


@function
def mean(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The mean; NaN over an empty axis."""
    _check_codes(x)
    x = floating(_numbers(x))
    return sum(x, axis, keepdims=keepdims) / _divisor(x, axis)


@function
def prod(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The product. Multiplied in pairs, so every derivative is right at zeros too."""
    x = _summable(x)
    axes = as_axes(axis, x.ndim)
    if mask := _mask_along(x, axes):
        x = mask.filled(x, 1)
    kept = tuple(1 if place in axes else size for place, size in enumerate(x.shape))
    terms = reshape(moveaxis(x, axes, range(len(axes))), (_count(x.shape, axes), *kept))
    if not len(terms):
        terms = concatenate([terms, full(TensorType((1, *kept), x.dtype), 1)])
    while (half := len(terms) // 2) > 0:
        pairs = terms[:half] * terms[half : 2 * half]
        terms = concatenate([pairs, terms[-1:]]) if len(terms) % 2 else pairs
    return _drop(reshape(terms, kept), axes, keepdims)


@function
def max(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The largest value, or NaN. Ties split the gradient equally."""
    return reduce_with(Max, as_secret(_numbers(x)), axis, keepdims)


@function
def min(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """The smallest value, or NaN. Ties split the gradient equally."""
    return reduce_with(Min, as_secret(_numbers(x)), axis, keepdims)


@function
def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """Whether some value is non-zero."""
    return sum(astype(x, BOOL), axis, keepdims=keepdims) > 0


@function
def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Secret:
    """Whether every value is non-zero."""
    return ~any(~astype(x, BOOL), axis, keepdims=keepdims)


@function
def var(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Secret:
    """The variance, from squared distances to the mean, divided by n - ddof."""
    x = floating(_numbers(x))
    spread = sum(square(x - mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    return spread / _divisor(x, axis, ddof)


@function
def std(x: Any, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Secret:
    """The square root of `var`."""
    return sqrt(var(x, axis, ddof=ddof, keepdims=keepdims))


@function
def cumsum(x: Any, axis: int | None = None) -> Secret:
    """Running sums. With `axis=None`, of the flattened tensor."""
    secret = _summable(x)
    if axis is None:
        secret, axis = reshape(secret, secret.size), 0
    return Cumsum(as_axis(axis, secret.ndim))(secret)
