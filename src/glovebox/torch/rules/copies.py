"""Ops that allocate, copy and convert. `translation` handles the strides and narrow dtypes."""

from typing import Any

from glovebox.core.secret import Secret
from glovebox.core.types import DType
from glovebox.ops.shape import broadcast_to
from glovebox.torch.rules.operands import chosen_dtype, default_float, full
from glovebox.torch.rules.registry import aten, overload, rule


@rule(aten.empty.memory_format, aten.empty_strided.default)
def empty(size: list[int], *strides: Any, dtype: DType | None) -> Secret:
    return full(size, 0, chosen_dtype(dtype, default_float()))


@rule(aten.new_empty.default, aten.new_empty_strided.default)
def new_empty(x: Secret, size: list[int], *strides: Any, dtype: DType | None) -> Secret:
    return empty(size, dtype=chosen_dtype(dtype, x.dtype))


@rule(aten.empty_like.default)
def empty_like(x: Secret, *, dtype: DType | None) -> Secret:
    return new_empty(x, list(x.shape), dtype=dtype)


@rule(aten.clone.default, aten.lift_fresh_copy.default, overload("_to_copy.default"))
def convert(x: Secret, *, dtype: DType | None = None) -> Secret:
    return x if dtype is None else x.astype(dtype)


@rule(aten.copy.default, aten.copy_.default)
def copy(x: Secret, source: Secret | float) -> Secret:
    if not isinstance(source, Secret):
        return full(x.shape, source, x.dtype)
    return broadcast_to(source.astype(x.dtype), x.shape)
