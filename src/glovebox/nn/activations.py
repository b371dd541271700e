"""Activation functions, by TensorFlow's names and rules."""

import math
from typing import Any

from glovebox.core.function import function
from glovebox.core.secret import Secret, as_secret
from glovebox.ops import reduce
from glovebox.ops.axes import as_axis
from glovebox.ops.elementwise import exp, expm1, log, minimum, square, tanh
from glovebox.ops.operands import floating
from glovebox.ops.select import where
from glovebox.ops.shape import stop_gradient
from glovebox.ops.special import erfc
from glovebox.primitives.activations import Relu, Sigmoid, Softplus

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@function
def relu(features: Any) -> Secret:
    """max(x, 0), with a gradient of 0 at 0."""
    return Relu()(as_secret(features))


@function
def leaky_relu(features: Any, alpha: Any = 0.2) -> Secret:
    """x above 0, and alpha * x elsewhere."""
    x = floating(features)
    return where(x > 0, x, x * alpha)


@function
def elu(features: Any) -> Secret:
    """x above 0, and exp(x) - 1 elsewhere."""
    x = floating(features)
    return where(x < 0, expm1(minimum(x, 0)), x)


@function
def selu(features: Any) -> Secret:
    """The self-normalising, scaled form of `elu`."""
    x = floating(features)
    return _SELU_SCALE * where(x < 0, _SELU_ALPHA * expm1(minimum(x, 0)), x)


@function
def gelu(features: Any, approximate: bool = False) -> Secret:
    """x times the normal distribution function at x, or the tanh approximation of that."""
    x = floating(features)
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * square(x))))
    return 0.5 * x * erfc(x * -math.sqrt(0.5))


@function
def sigmoid(x: Any) -> Secret:
    """1 / (1 + exp(-x))."""
    return Sigmoid()(floating(x))


@function
def softplus(features: Any) -> Secret:
    """log(1 + exp(x)), without overflow."""
    return Softplus()(floating(features))


def _shifted(logits: Any, axis: int | None) -> tuple[Secret, int]:
    x = floating(logits)
    axis = as_axis(-1 if axis is None else axis, x.ndim)
    return (x - stop_gradient(reduce.max(x, axis, keepdims=True)) if x.size else x), axis


@function
def softmax(logits: Any, axis: int | None = None) -> Secret:
    """Probabilities along an axis, by default the last, without overflow."""
    shifted, axis = _shifted(logits, axis)
    weights = exp(shifted)
    return weights / reduce.sum(weights, axis, keepdims=True)


@function
def log_softmax(logits: Any, axis: int | None = None) -> Secret:
    """The logarithm of `softmax`, exact where the probabilities underflow."""
    shifted, axis = _shifted(logits, axis)
    return shifted - log(reduce.sum(exp(shifted), axis, keepdims=True))
