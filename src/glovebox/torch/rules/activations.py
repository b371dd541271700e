"""Activation functions, and the ops that PyTorch's autograd calls for their gradients."""

import numpy as np

from glovebox.core.secret import Secret
from glovebox.primitives import elementwise as primitives
from glovebox.primitives.activations import Relu, Sigmoid, Softplus
from glovebox.primitives.select import mask
from glovebox.torch.rules.elementwise import clamp
from glovebox.torch.rules.operands import cast, choose, floating, full
from glovebox.torch.rules.registry import aten, rule

relu, sigmoid, softplus = Relu(), Sigmoid(), Softplus()
rule(aten.relu.default)(lambda x: relu(x))
rule(aten.sigmoid.default)(lambda x: sigmoid(*floating(x)))


def _complement(x: Secret) -> Secret:
    return primitives.subtract(cast(1, x.dtype), x)


@rule(aten.threshold_backward.default)
def _threshold_backward(g: Secret, x: Secret, threshold: float) -> Secret:
    """NaN passes the gradient on."""
    return mask(g, primitives.logical_not(primitives.less_equal(x, cast(threshold, x.dtype))))


@rule(aten.sigmoid_backward.default)
def _sigmoid_backward(g: Secret, y: Secret) -> Secret:
    return g * _complement(y) * y


@rule(aten.tanh_backward.default)
def _tanh_backward(g: Secret, y: Secret) -> Secret:
    return g * _complement(primitives.square(y))


@rule(aten.silu.default)
def _silu(x: Secret) -> Secret:
    return x * sigmoid(x)


@rule(aten.leaky_relu.default)
def _leaky_relu(x: Secret, negative_slope: float = 0.01) -> Secret:
    return choose(x > 0, x, x * negative_slope)


@rule(aten.leaky_relu_backward.default)
def _leaky_relu_backward(g: Secret, x: Secret, negative_slope: float, is_result: bool) -> Secret:
    if is_result and negative_slope < 0:
        raise RuntimeError("leaky_relu with a negative slope has no gradient if it is in place")
    return choose(x > 0, g, g * negative_slope)


@rule(aten.elu.default)
def _elu(x: Secret, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Secret:
    return choose(x > 0, x * scale, primitives.expm1(x * input_scale) * (alpha * scale))


@rule(aten.hardtanh.default)
def _hardtanh(x: Secret, min_val: float = -1, max_val: float = 1) -> Secret:
    return clamp(x, cast(min_val, x.dtype), cast(max_val, x.dtype))


@rule(aten.hardtanh_backward.default)
def _hardtanh_backward(g: Secret, x: Secret, min_val: float, max_val: float) -> Secret:
    return mask(g, ~((x <= min_val) | (x >= max_val)))


@rule(aten.hardsigmoid_backward.default)
def _hardsigmoid_backward(g: Secret, x: Secret) -> Secret:
    """PyTorch's slope is a float32, whatever the dtype."""
    return mask(g * float(np.float32(1 / 6)), abs(x) < 3)


@rule(aten.softplus.default)
def _softplus(x: Secret, beta: float = 1, threshold: float = 20) -> Secret:
    return choose(x * beta > threshold, x, softplus(x * beta) / beta)


@rule(aten.softplus_backward.default)
def _softplus_backward(g: Secret, x: Secret, beta: float, threshold: float) -> Secret:
    return choose(x * beta > threshold, g, g * sigmoid(x * beta))


@rule(aten.log_sigmoid_forward.default)
def _log_sigmoid(x: Secret) -> tuple[Secret, Secret]:
    """The second result is a buffer for the gradient, which needs none here."""
    return -softplus(-x), full((0,), 0, x.dtype)


@rule(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(g: Secret, x: Secret, buffer: Secret) -> Secret:
    return g * sigmoid(-x)


@rule(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def _shrink_backward(g: Secret, x: Secret, lambd: float) -> Secret:
    return mask(g, ~(abs(x) <= lambd))
