"""Reductions, norms and scans."""

import math
from collections.abc import Callable, Sequence

from glovebox.core.secret import Secret
from glovebox.core.types import BOOL, FLOAT64, INT64, DType, require
from glovebox.ops import reduce
from glovebox.ops.shape import along, concatenate
from glovebox.primitives import elementwise as primitives
from glovebox.primitives.reduce import Cumsum, Max, Min, Sum
from glovebox.primitives.select import mask
from glovebox.torch.rules.elementwise import power
from glovebox.torch.rules.operands import (
    Dims,
    axes_of,
    cast,
    choose,
    chosen_dtype,
    floating,
    positions,
    with_axis,
)
from glovebox.torch.rules.registry import aten, overload, rule


def _accumulating(x: Secret, dtype: DType | None) -> Secret:
    """`x` in the dtype of its sum or product."""
    return cast(x, chosen_dtype(dtype, x.dtype if x.dtype.kind == "f" else INT64))


@rule(aten.sum.default, aten.sum.dim_IntList)
def total(
    x: Secret, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Secret:
    x = _accumulating(x, dtype)
    if x.dtype == BOOL:
        return total(x, dim, keepdim) > 0
    return reduce.reduce_with(Sum, x, axes_of(dim, x.ndim), keepdim)


@rule(aten.mean.default, aten.mean.dim)
def mean(
    x: Secret, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Secret:
    x = cast(x, chosen_dtype(dtype, x.dtype))
    require(x.dtype.kind == "f", f"the mean takes floats, not {x.dtype}; call .float() first")
    count = reduce.counted(x, axes_of(dim, x.ndim))
    return primitives.divide(total(x, dim, keepdim), cast(count, x.dtype))


@rule(aten.prod.default, aten.prod.dim_int)
def _prod(
    x: Secret, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Secret:
    x = _accumulating(x, dtype)
    return cast(reduce.prod(x, axes_of(dim, x.ndim), keepdims=keepdim), x.dtype)


@rule(aten.amax.default, aten.max.default)
def amax(x: Secret, dim: Dims = None, keepdim: bool = False) -> Secret:
    return reduce.reduce_with(Max, x, axes_of(dim, x.ndim), keepdim)


@rule(aten.amin.default, aten.min.default)
def amin(x: Secret, dim: Dims = None, keepdim: bool = False) -> Secret:
    return reduce.reduce_with(Min, x, axes_of(dim, x.ndim), keepdim)


@rule(aten.any.default, aten.any.dim, aten.any.dims, overload("_is_any_true"))
def _any(x: Secret, dim: Dims = None, keepdim: bool = False) -> Secret:
    """Unlike the other reductions, it takes an empty list for no axes."""
    truth = cast(x, BOOL)
    return truth if dim in ([], ()) else total(truth, dim, keepdim) > 0


@rule(aten.all.default, aten.all.dim, aten.all.dims, overload("_is_all_true"))
def _all(x: Secret, dim: Dims = None, keepdim: bool = False) -> Secret:
    return ~_any(~cast(x, BOOL), dim, keepdim)


@rule(aten.var_mean.correction)
def _var_mean(
    x: Secret, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Secret, Secret]:
    centre = mean(x, dim, keepdim)
    ddof = 1 if correction is None else correction
    return reduce.var(x, axes_of(dim, x.ndim), ddof=ddof, keepdims=keepdim), centre


@rule(aten.std_mean.correction)
def _std_mean(
    x: Secret, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Secret, Secret]:
    variance, centre = _var_mean(x, dim, correction=correction, keepdim=keepdim)
    return primitives.sqrt(variance), centre


rule(aten.var.correction)(lambda *args, **options: _var_mean(*args, **options)[0])
rule(aten.std.correction)(lambda *args, **options: _std_mean(*args, **options)[0])


@rule(aten.linalg_vector_norm.default)
def vector_norm(
    x: Secret,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Secret:
    require(x.dtype.kind == "f", f"a norm takes floats, not {x.dtype}; call .float() first")
    x = cast(x, chosen_dtype(dtype, x.dtype))
    if math.prod(x.shape[axis] for axis in axes_of(dim, x.ndim)) == 1 and ord != 0:
        return total(abs(x), dim, keepdim)  # Its power might overflow.
    if ord == 2:
        return primitives.sqrt(total(primitives.square(x), dim, keepdim))
    if ord == 0:
        return total(cast(x != 0, x.dtype), dim, keepdim)
    if math.isinf(ord):
        return (amax if ord > 0 else amin)(abs(x), dim, keepdim)
    return power(total(power(abs(x), ord), dim, keepdim), 1 / ord)


@rule(aten.dist.default)
def _dist(a: Secret, b: Secret, p: float = 2) -> Secret:
    return vector_norm(primitives.subtract(*floating(a, b)), p)


@rule(aten.logsumexp.default)
def _logsumexp(x: Secret, dim: Sequence[int], keepdim: bool = False) -> Secret:
    (x,) = floating(x)
    if not x.size:
        return primitives.log(total(x, dim, keepdim))
    top = amax(x, dim, True)
    top = mask(top, primitives.isfinite(top))
    logarithm = primitives.log(total(primitives.exp(x - top), dim, keepdim))
    return logarithm + top.reshape(logarithm.shape)


@rule(aten.logaddexp.default)
def _logaddexp(a: Secret, b: Secret) -> Secret:
    a, b = floating(a, b)
    gap = mask(abs(a - b), a != b)  # Two equal infinities have no difference.
    return primitives.maximum(a, b) + primitives.log1p(primitives.exp(-gap))


def _scan(x: Secret, dim: int, combine: Callable[[Secret, Secret], Secret]) -> Secret:
    """Running results of an associative function, in steps that double their reach."""
    found, axis = with_axis(x, dim)
    reach = 1
    while reach < found.shape[axis]:
        earlier, later = (found[along(axis, part)] for part in (slice(-reach), slice(reach, None)))
        found = concatenate([found[along(axis, slice(reach))], combine(earlier, later)], axis)
        reach *= 2
    return found.reshape(x.shape)


@rule(aten.cumsum.default)
def _cumsum(x: Secret, dim: int, *, dtype: DType | None = None) -> Secret:
    values, axis = with_axis(_accumulating(x, dtype), dim)
    return Cumsum(axis)(values).reshape(x.shape)


@rule(aten.cumprod.default)
def _cumprod(x: Secret, dim: int, *, dtype: DType | None = None) -> Secret:
    x = _accumulating(x, dtype)
    wide = cast(x, FLOAT64 if x.dtype.kind == "f" else x.dtype)  # As PyTorch accumulates.
    return cast(_scan(wide, dim, primitives.multiply), x.dtype)


@rule(aten.logcumsumexp.default)
def _logcumsumexp(x: Secret, dim: int) -> Secret:
    return _scan(x, dim, _logaddexp)


def _running_extreme(x: Secret, dim: int, better: primitives.Ufunc) -> tuple[Secret, Secret]:
    """Of equal values, and of NaNs, the last one wins."""
    values, axis = with_axis(x, dim)
    best = _scan(values, axis, better)
    records = choose((values == best) | (values != values), positions(values.shape, axis), 0)
    return best.reshape(x.shape), _scan(records, axis, primitives.maximum).reshape(x.shape)


rule(aten.cummax.default)(lambda x, dim: _running_extreme(x, dim, primitives.maximum))
rule(aten.cummin.default)(lambda x, dim: _running_extreme(x, dim, primitives.minimum))
