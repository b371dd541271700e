"""Softmax and GELU, with their gradients.

Attention needs no rule: PyTorch composes it of products, dropout and the safe softmax here.
"""

import math

from glovebox.core.secret import Secret
from glovebox.core.types import DType
from glovebox.nn import activations
from glovebox.ops import reduce
from glovebox.ops.elementwise import exp, square, tanh
from glovebox.ops.select import where
from glovebox.ops.shape import stop_gradient
from glovebox.ops.special import erfc
from glovebox.torch.rules.registry import aten, overload, rule

# GELU's approximation is x (1 + tanh(_SLOPE (x + _CUBIC x^3))) / 2.
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _floats(x: Secret) -> Secret:
    if x.dtype.kind != "f":
        raise RuntimeError(f"it takes floats, not {x.dtype}. Convert the tensor with .float()")
    return x


def _lanes(x: Secret) -> Secret:
    """PyTorch lets a scalar stand for one lane of one element."""
    return _floats(x) if x.ndim else _floats(x).reshape(1)


def _total(x: Secret, dim: int) -> Secret:
    return reduce.sum(_lanes(x), dim, keepdims=True) if x.ndim else x


@rule(overload("_softmax"))
def softmax(x: Secret, dim: int, half_to_float: bool) -> Secret:
    return activations.softmax(_lanes(x), dim).reshape(x.shape)


@rule(overload("_log_softmax"))
def log_softmax(x: Secret, dim: int, half_to_float: bool) -> Secret:
    return activations.log_softmax(_lanes(x), dim).reshape(x.shape)


@rule(overload("_safe_softmax"))
def safe_softmax(x: Secret, dim: int, dtype: DType | None) -> Secret:
    """A lane that is all minus infinity, as for a query that may attend to nothing, gives zeros."""
    logits = _lanes(x if dtype is None else x.astype(dtype))
    if not x.size:
        return logits
    largest = stop_gradient(reduce.max(logits, dim, keepdims=True))
    masked = largest == -math.inf
    weights = exp(logits - where(masked, 0, largest))
    return (weights / where(masked, 1, _total(weights, dim))).reshape(x.shape)


@rule(overload("_softmax_backward_data"))
def softmax_backward(g: Secret, y: Secret, dim: int, input_dtype: DType) -> Secret:
    return (y * (g - _total(g * y, dim))).astype(input_dtype)


@rule(overload("_log_softmax_backward_data"))
def log_softmax_backward(g: Secret, y: Secret, dim: int, input_dtype: DType) -> Secret:
    return (g - exp(y) * _total(g, dim)).astype(input_dtype)


def _normal_cdf(x: Secret, approximate: str) -> Secret:
    if approximate == "tanh":
        return 0.5 + 0.5 * tanh(x * (_SLOPE + _SLOPE * _CUBIC * square(x)))
    if approximate != "none":
        raise RuntimeError("approximate argument must be either none or tanh.")
    return 0.5 * erfc(x * -math.sqrt(0.5))


@rule(aten.gelu.default)
def gelu(x: Secret, *, approximate: str) -> Secret:
    return x * _normal_cdf(_floats(x), approximate)


@rule(aten.gelu_backward.default)
def gelu_backward(g: Secret, x: Secret, *, approximate: str) -> Secret:
    """Whatever this shares with the forward pass is kept from it. So it shares the cdf alone."""
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = cdf * (1 - cdf) * (2 * _SLOPE + 6 * _SLOPE * _CUBIC * x * x)
    else:
        density = exp(-0.5 * square(x)) * (1 / math.sqrt(2 * math.pi))
    return g * (cdf + x * density)
