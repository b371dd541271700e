"""LayerNorm and its gradient. RMSNorm needs no rule: PyTorch composes it of other ops."""

import math
from collections.abc import Sequence

from glovebox.core.secret import Secret
from glovebox.ops import reduce
from glovebox.ops.elementwise import sqrt, square
from glovebox.torch.rules.registry import aten, rule


def _normalized_axes(x: Secret, shape: Sequence[int], *weights: Secret | None) -> tuple[int, ...]:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(
            f"Given normalized_shape={list(shape)}, expected an input that ends in those sizes, "
            f"but got one of size {list(x.shape)}"
        )
    if x.dtype.kind != "f":
        raise RuntimeError(f"layer_norm takes floats, not {x.dtype}")
    for weight in weights:
        if weight is not None and (weight.shape, weight.dtype) != (tuple(shape), x.dtype):
            raise RuntimeError(
                f"Expected the weight and the bias to be {x.dtype} of normalized_shape="
                f"{list(shape)}, but got {weight.dtype} of size {list(weight.shape)}"
            )
    return tuple(range(x.ndim - len(shape), x.ndim))


def _mean(x: Secret, axes: tuple[int, ...]) -> Secret:
    """As in PyTorch, the mean of no features is 0."""
    count = math.prod(x.shape[axis] for axis in axes)
    return reduce.sum(x, axes, keepdims=True) / max(count, 1)


@rule(aten.native_layer_norm.default)
def layer_norm(
    x: Secret, shape: Sequence[int], weight: Secret | None, bias: Secret | None, eps: float
) -> tuple[Secret, Secret, Secret]:
    """The result, the mean, and the reciprocal of the standard deviation."""
    axes = _normalized_axes(x, shape, weight, bias)
    mean = _mean(x, axes)
    centred = x - mean
    scale = 1 / sqrt(reduce.mean(square(centred), axes, keepdims=True) + eps)
    y = centred * scale
    if weight is not None:
        y = y * weight
    return (y if bias is None else y + bias), mean, scale


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    g: Secret,
    x: Secret,
    shape: Sequence[int],
    mean: Secret,
    scale: Secret,
    weight: Secret | None,
    bias: Secret | None,
    wanted: Sequence[bool],
) -> tuple[Secret | None, ...]:
    axes = _normalized_axes(x, shape)
    leading = tuple(range(axes[0]))
    normal = (x - mean) * scale
    weighted = g if weight is None else g * weight
    gradients = (
        (weighted - _mean(weighted, axes) - normal * _mean(weighted * normal, axes)) * scale,
        reduce.sum(g * normal, leading),
        reduce.sum(g, leading),
    )
    return tuple(part if want else None for part, want in zip(gradients, wanted, strict=True))
