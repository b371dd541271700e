"""PyTorch's conventions for operands: type promotion, Python numbers and dimensions."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from glovebox.core.secret import Secret, constant
from glovebox.core.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, Shape, require
from glovebox.primitives.select import Cast, Where
from glovebox.primitives.shape import broadcast_to
from glovebox.torch.dtypes import enclave_dtype

Operand: TypeAlias = Secret | float
Dims: TypeAlias = Sequence[int] | int | None

_WIDTH = {BOOL: 0, INT32: 1, INT64: 2, FLOAT32: 3, FLOAT64: 4}
_KIND = {BOOL: 0, INT32: 1, INT64: 1, FLOAT32: 2, FLOAT64: 2}


def default_float() -> DType:
    return enclave_dtype(torch.get_default_dtype())


def chosen_dtype(dtype: DType | None, default: DType) -> DType:
    """What an op's optional `dtype` argument asks for."""
    return default if dtype is None else dtype


def _precedence(x: Operand) -> tuple[int, int, int, DType]:
    if isinstance(x, Secret):
        return _KIND[x.dtype], 2 if x.shape else 1, _WIDTH[x.dtype], x.dtype
    dtype = BOOL if isinstance(x, bool) else INT64 if isinstance(x, int) else default_float()
    return _KIND[dtype], 0, 0, dtype


def result_dtype(*operands: Operand) -> DType:
    """As `torch.result_type`. Floats outrank integers, which outrank booleans.

    Within a kind, a tensor with axes outranks one with none, which outranks a Python number.
    """
    return max(map(_precedence, operands))[-1]


def cast(x: Operand, dtype: DType) -> Secret:
    if isinstance(x, Secret):
        return x if x.dtype == dtype else Cast(dtype.name)(x)
    if dtype.kind == "f" and abs(x) < 1e38:
        return constant(x, dtype)
    if dtype.kind == "i" and isinstance(x, float):
        require(abs(x) < 2 ** (8 * dtype.itemsize - 1), f"{x} does not fit a tensor of {dtype}")
    with np.errstate(all="ignore"):  # A number that does not fit overflows, as in PyTorch.
        return constant(np.array(x).astype(dtype))


def promote(*operands: Operand) -> list[Secret]:
    dtype = result_dtype(*operands)
    return [cast(x, dtype) for x in operands]


def floating(*operands: Operand) -> list[Secret]:
    """As `promote`, but integers and booleans become the default floats."""
    dtype = result_dtype(*operands)
    return [cast(x, dtype if dtype.kind == "f" else default_float()) for x in operands]


def choose(condition: Secret, a: Operand, b: Operand) -> Secret:
    """`a` where the condition holds, and `b` elsewhere."""
    return Where()(condition, *promote(a, b))


def full(shape: Sequence[int], value: Operand, dtype: DType) -> Secret:
    return broadcast_to(cast(value, dtype), tuple(shape))


def limit(dtype: DType, *, upper: bool) -> Any:
    """The value that no other of this dtype is above, or below."""
    if dtype.kind == "i":
        return np.iinfo(dtype).max if upper else np.iinfo(dtype).min
    return upper if dtype == BOOL else np.inf if upper else -np.inf


def axis_of(dim: int, rank: int) -> int:
    """A dimension counted from the front. A tensor with no axes takes 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range: expected {-rank} to {rank - 1}")
    return dim % rank


def axes_of(dims: Dims, rank: int) -> tuple[int, ...]:
    """The axes that a reduction takes. None, and an empty list, stand for all of them."""
    found = [axis_of(dim, rank) for dim in ([dims] if isinstance(dims, int) else dims or ())]
    return tuple(found) if found and rank else tuple(range(rank))


def with_axis(x: Secret, dim: int) -> tuple[Secret, int]:
    """`x` with at least one axis, and the axis that `dim` names."""
    return x if x.shape else x.reshape(1), axis_of(dim, x.ndim)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape`, with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def positions(shape: Shape, axis: int) -> Secret:
    """0, 1, 2, ... along one axis of `shape`, ready to broadcast against it."""
    return constant(np.arange(shape[axis]).reshape(resized((1,) * len(shape), axis, shape[axis])))
