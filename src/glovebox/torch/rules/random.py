"""Random ops. Each draws its seed from PyTorch's CPU generator, so the host knows the noise."""

from collections.abc import Sequence
from typing import Any

from glovebox.core.secret import Secret, constant
from glovebox.core.types import BOOL, FLOAT64, INT64, DType, broadcast_shapes, require
from glovebox.ops import elementwise
from glovebox.ops.order import argmax, argsort
from glovebox.ops.shape import broadcast_to
from glovebox.primitives.random import Normal, Uniform
from glovebox.primitives.select import mask
from glovebox.torch.rules.operands import chosen_dtype, default_float, floating
from glovebox.torch.rules.registry import aten, rule


@rule(aten.rand.default, aten.rand.generator, random=True)
def rand(size: Sequence[int], *, dtype: DType | None, seed: Secret) -> Secret:
    return Uniform(tuple(size), chosen_dtype(dtype, default_float()).name)(seed)


@rule(aten.randn.default, aten.randn.generator, random=True)
def randn(size: Sequence[int], *, dtype: DType | None, seed: Secret) -> Secret:
    return Normal(tuple(size), chosen_dtype(dtype, default_float()).name)(seed)


@rule(aten.rand_like.default, aten.rand_like.generator, random=True)
def rand_like(x: Secret, *, dtype: DType | None = None, seed: Secret) -> Secret:
    return rand(x.shape, dtype=chosen_dtype(dtype, x.dtype), seed=seed)


@rule(aten.randn_like.default, aten.randn_like.generator, random=True)
def randn_like(x: Secret, *, dtype: DType | None = None, seed: Secret) -> Secret:
    return randn(x.shape, dtype=chosen_dtype(dtype, x.dtype), seed=seed)


@rule(aten.uniform_.default, random=True)
def uniform(x: Secret, low: float, high: float, *, seed: Secret) -> Secret:
    require(low <= high, f"the range from {low} to {high} is empty")
    return low + (high - low) * rand_like(x, seed=seed)


@rule(aten.normal_.default, random=True)
def normal(x: Secret, mean: float, std: float, *, seed: Secret) -> Secret:
    require(std >= 0, f"std cannot be negative, got {std}")
    return mean + std * randn_like(x, seed=seed)


@rule(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor, random=True)
def normal_around(mean: Secret | float, std: Secret | float, *, seed: Secret) -> Secret:
    given = [x for x in (mean, std) if isinstance(x, Secret)]
    shape = broadcast_shapes(*[x.shape for x in given])
    return (mean + std * randn(shape, dtype=given[0].dtype, seed=seed)).astype(given[0].dtype)


@rule(aten.exponential_.default, random=True)
def exponential(x: Secret, rate: float, *, seed: Secret) -> Secret:
    require(rate > 0, f"lambd must be positive, got {rate}")
    # In float64, so that a draw of exactly 0, whose logarithm callers take, all but never comes.
    return -elementwise.log1p(-rand_like(x, dtype=FLOAT64, seed=seed)).astype(x.dtype) / rate


@rule(aten.log_normal_.default, random=True)
def log_normal(x: Secret, mean: float, std: float, *, seed: Secret) -> Secret:
    return elementwise.exp(normal(x, mean, std, seed=seed))


@rule(aten.bernoulli.p, aten.bernoulli_.float, aten.bernoulli_.Tensor, random=True)
def bernoulli(x: Secret, p: Secret | float, *, seed: Secret) -> Secret:
    require(isinstance(p, Secret) or 0 <= p <= 1, f"p must be from 0 to 1, got {p}")
    dtype = x.dtype if x.dtype.kind == "f" else None
    hits: Secret = rand(x.shape, dtype=dtype, seed=seed) < p
    return hits.astype(x.dtype)


@rule(aten.bernoulli.default, random=True)
def bernoulli_of(p: Secret, *, seed: Secret) -> Secret:
    return bernoulli(p, p, seed=seed)


@rule(aten.randint.low, aten.randint.low_generator, random=True)
def randint(
    low: int, high: int, size: Sequence[int], *, dtype: DType | None, seed: Secret
) -> Secret:
    require(0 < high - low <= 2**52, f"the range must hold 1 to 2**52 integers, not {high - low}")
    steps = (rand(size, dtype=FLOAT64, seed=seed) * (high - low)).astype(INT64)
    return (steps + low).astype(chosen_dtype(dtype, INT64))


@rule(aten.randint.default, aten.randint.generator, random=True)
def randint_below(high: int, size: Sequence[int], **options: Any) -> Secret:
    return randint(0, high, size, **options)


@rule(aten.randint_like.low_dtype, getattr(aten.random_, "from"), random=True)
def randint_like(
    x: Secret, low: int, high: int | None, *, dtype: DType | None = None, seed: Secret
) -> Secret:
    require(high is not None, "give the end of the range too")
    return randint(low, high or 0, x.shape, dtype=chosen_dtype(dtype, x.dtype), seed=seed)


@rule(aten.randint_like.default, aten.random_.to, random=True)
def randint_like_below(x: Secret, high: int, **options: Any) -> Secret:
    return randint_like(x, 0, high, **options)


@rule(aten.randperm.default, aten.randperm.generator, random=True)
def randperm(count: int, *, dtype: DType | None, seed: Secret) -> Secret:
    order = argsort(rand([count], dtype=FLOAT64, seed=seed))
    return order.astype(chosen_dtype(dtype, INT64))


@rule(aten.multinomial.default, random=True)
def multinomial(weights: Secret, count: int, replacement: bool, *, seed: Secret) -> Secret:
    """Each category waits an exponential time with its weight as the rate, and the first wins."""
    require(weights.ndim in (1, 2), "the weights need one or two axes")
    require(count > 0, "num_samples must be positive")
    if replacement:
        *rows, kinds = weights.shape
        weights = broadcast_to(weights[..., None, :], (*rows, count, kinds))
        return argmax(weights / exponential(weights, 1, seed=seed), -1)
    require(count <= weights.shape[-1], "without replacement, there are too few categories")
    return argsort(-weights / exponential(weights, 1, seed=seed), -1)[..., :count]


@rule(aten.native_dropout.default, random=True)
def dropout(x: Secret, p: float, train: bool | None, *, seed: Secret) -> tuple[Secret, Secret]:
    if train is False:
        return x, broadcast_to(constant(True, BOOL), x.shape)
    keep = rand_like(x, seed=seed) >= p
    return dropout_backward(x, keep, 1 / (1 - p) if p < 1 else 0), keep


@rule(aten.native_dropout_backward.default)
def dropout_backward(gradient: Secret, keep: Secret, scale: float) -> Secret:
    return mask(elementwise.multiply(*floating(gradient, scale)), keep)
