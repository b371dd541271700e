"""The ops of a small network and its optimizer."""

from typing import Any

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret
from glovebox.core.types import DType, TensorType
from glovebox.ops import elementwise, reduce
from glovebox.torch.rules.registry import aten, rule


@rule(aten.add.Tensor, aten.add.Scalar)
def add(a: Secret, b: Any, alpha: Any = 1) -> Secret:
    return a + (b if alpha == 1 else b * alpha)


@rule(aten.mul.Tensor, aten.mul.Scalar)
def multiply(a: Secret, b: Any) -> Secret:
    return a * b


@rule(aten.relu.default)
def relu(x: Secret) -> Secret:
    return elementwise.maximum(x, 0)


@rule(aten.mm.default)
def product(a: Secret, b: Secret) -> Secret:
    return a @ b


@rule(aten.sum.default)
def total(x: Secret, *, dtype: DType | None) -> Secret:
    return reduce.sum(x if dtype is None else x.astype(dtype))


@rule(aten.ones_like.default)
def ones_like(x: Secret, *, dtype: DType | None) -> Secret:
    return full(TensorType(x.shape, x.dtype if dtype is None else dtype), 1)
