"""Neural-network functions on Secrets, by TensorFlow's names and rules."""

from glovebox.nn.activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    selu,
    sigmoid,
    softmax,
    softplus,
)
from glovebox.nn.layers import (
    batch_normalization,
    dropout,
    embedding_lookup,
    moments,
    normal_log_prob,
    random_normal,
)
from glovebox.nn.losses import (
    huber,
    log_loss,
    sigmoid_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits,
    sparse_softmax_cross_entropy_with_logits,
)
from glovebox.nn.windows import (
    avg_pool,
    conv1d,
    conv2d,
    conv2d_transpose,
    depthwise_conv2d,
    max_pool,
)
from glovebox.ops.elementwise import tanh

# TensorFlow's other names for these.
avg_pool2d, max_pool2d = avg_pool, max_pool

__all__ = [
    "avg_pool",
    "avg_pool2d",
    "batch_normalization",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "depthwise_conv2d",
    "dropout",
    "elu",
    "embedding_lookup",
    "gelu",
    "huber",
    "leaky_relu",
    "log_loss",
    "log_softmax",
    "max_pool",
    "max_pool2d",
    "moments",
    "normal_log_prob",
    "random_normal",
    "relu",
    "selu",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "softmax",
    "softmax_cross_entropy_with_logits",
    "softplus",
    "sparse_softmax_cross_entropy_with_logits",
    "tanh",
]
