"""Rules for activations and losses."""

from typing import Any

from glovebox import nn
from glovebox.core.secret import Secret, as_secret
from glovebox.ops import elementwise as e
from glovebox.ops.index import one_hot
from glovebox.ops.select import where
from glovebox.ops.shape import broadcast_to, reshape
from glovebox.tensorflow.rules.registry import RuleContext, rule, simple_rules

simple_rules(
    {
        "Elu": nn.elu,
        "L2Loss": lambda x: e.square(x).sum() / 2,
        "LogSoftmax": nn.log_softmax,
        "Relu": nn.relu,
        "Relu6": lambda x: where(x >= 6, 6, nn.relu(x)),
        "Selu": nn.selu,
        "Sigmoid": nn.sigmoid,
        "Softmax": nn.softmax,
        "Softplus": nn.softplus,
        "Softsign": lambda x: x / (1 + e.abs(x)),
    }
)


@rule("LeakyRelu")
def _leaky_relu(context: RuleContext, x: Secret) -> Secret:
    return nn.leaky_relu(x, context.attr("alpha"))


@rule("BiasAdd")
def _bias_add(context: RuleContext, x: Any, bias: Any) -> Secret:
    if context.attr("data_format") == "NCHW":
        bias = reshape(bias, (-1, *[1] * (x.ndim - 2)))
    return e.add(x, bias)


# The second output of these two is the gradient, which TensorFlow's own backward pass reads.


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(context: RuleContext, logits: Any, labels: Any) -> list[Secret]:
    labels = broadcast_to(labels, logits.shape)
    return [nn.softmax_cross_entropy_with_logits(labels, logits), nn.softmax(logits) - labels]


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(context: RuleContext, logits: Any, labels: Any) -> list[Secret]:
    return [
        nn.sparse_softmax_cross_entropy_with_logits(labels, logits),
        nn.softmax(logits) - one_hot(as_secret(labels), logits.shape[-1], dtype=logits.dtype),
    ]


# The gradient ops that tf.gradients emits for the commonest ops.
simple_rules(
    {
        "EluGrad": lambda g, y: where(y < 0, g * (y + 1), g),
        "ReciprocalGrad": lambda y, g: -g * y * y,
        "ReluGrad": lambda g, x: where(x > 0, g, 0),
        "RsqrtGrad": lambda y, g: -0.5 * g * y * y * y,
        "SigmoidGrad": lambda y, g: g * y * (1 - y),
        "SoftplusGrad": lambda g, x: g * nn.sigmoid(x),
        "SqrtGrad": lambda y, g: 0.5 * g / y,
        "TanhGrad": lambda y, g: g * (1 - y * y),
    }
)


@rule("LeakyReluGrad")
def _leaky_relu_gradient(context: RuleContext, g: Any, x: Any) -> Secret:
    return where(x > 0, g, g * context.attr("alpha"))


@rule("BiasAddGrad")
def _bias_gradient(context: RuleContext, g: Secret) -> Secret:
    channel = 1 if context.attr("data_format") == "NCHW" else g.ndim - 1
    return g.sum([axis for axis in range(g.ndim) if axis != channel])
