"""Tensors that are made from sizes and numbers."""

from collections.abc import Sequence
from typing import Any

from glovebox.core.secret import Secret, constant
from glovebox.core.types import DType
from glovebox.torch.dtypes import TORCH_DTYPES
from glovebox.torch.rules.operands import chosen_dtype, default_float, full, result_dtype
from glovebox.torch.rules.registry import aten, overload, rule


@rule(aten.full.default)
def _full(size: Sequence[int], value: float, *, dtype: DType | None) -> Secret:
    return full(size, value, chosen_dtype(dtype, result_dtype(value)))


@rule(aten.scalar_tensor.default)
def _scalar(value: float, *, dtype: DType | None) -> Secret:
    return full((), value, chosen_dtype(dtype, default_float()))


@rule(aten.new_full.default)
def _new_full(x: Secret, size: Sequence[int], value: float, *, dtype: DType | None) -> Secret:
    return full(size, value, chosen_dtype(dtype, x.dtype))


@rule(aten.full_like.default)
def _full_like(x: Secret, value: float, *, dtype: DType | None = None) -> Secret:
    return _new_full(x, x.shape, value, dtype=dtype)


rule(aten.zeros.default, overload("_efficientzerotensor"))(
    lambda size, dtype: _full(size, 0.0, dtype=dtype)
)
rule(aten.ones.default)(lambda size, dtype: _full(size, 1.0, dtype=dtype))
rule(aten.new_zeros.default)(lambda x, size, dtype: _new_full(x, size, 0, dtype=dtype))
rule(aten.new_ones.default)(lambda x, size, dtype: _new_full(x, size, 1, dtype=dtype))
rule(aten.zeros_like.default, aten.zero.default)(
    lambda x, dtype=None: _full_like(x, 0, dtype=dtype)
)
rule(aten.ones_like.default)(lambda x, dtype: _full_like(x, 1, dtype=dtype))


def _made_on_host(op: Any) -> None:
    """Nothing about these tensors is secret, so PyTorch itself computes them."""

    @rule(op)
    def make(*args: Any, dtype: DType | None) -> Secret:
        wanted = None if dtype is None else TORCH_DTYPES[dtype]
        return constant(op(*args, dtype=wanted, device="cpu").numpy())


for _name in (
    *("arange", "arange.start", "arange.start_step", "linspace", "logspace"),
    *("eye", "eye.m", "tril_indices", "triu_indices"),
):
    _made_on_host(overload(_name))
