"""Losses, by TensorFlow's names and rules. Every float operand gets a gradient."""

import math
from typing import Any

import numpy as np

from glovebox.core.function import function
from glovebox.core.secret import Secret, as_secret, with_gradient
from glovebox.core.types import broadcast_shapes, require
from glovebox.nn.activations import log_softmax, softmax, softplus
from glovebox.ops import elementwise, reduce
from glovebox.ops.codes import check_lookup
from glovebox.ops.elementwise import log, square
from glovebox.ops.operands import convert, floating
from glovebox.ops.select import where
from glovebox.ops.shape import expand_dims
from glovebox.primitives.select import mask


def _matching(labels: Any, scores: Any) -> tuple[Secret, Secret]:
    """Both in the scores' dtype. Broadcasting [n] against [n, 1] would give a wrong loss."""
    scores = floating(scores)
    labels = convert(labels, scores.dtype)
    require(
        labels.shape == scores.shape,
        f"the labels' shape {labels.shape} must equal the scores' {scores.shape}; reshape one",
    )
    return labels, scores


@function
def sigmoid_cross_entropy_with_logits(labels: Any, logits: Any) -> Secret:
    """The cross-entropy of each element, for labels in [0, 1]. Exact for logits of any size."""
    truth, x = _matching(labels, logits)
    return truth * softplus(-x) + (1 - truth) * softplus(x)


@function
def softmax_cross_entropy_with_logits(labels: Any, logits: Any, axis: int = -1) -> Secret:
    """The cross-entropy along `axis`, for labels that are probabilities.

    As in TensorFlow, the logits' gradient is softmax - labels, even if the labels do not sum to 1.
    """

    def gradient(g: Secret, truth: Secret, x: Secret) -> list[Secret]:
        spread = expand_dims(g, axis)
        return [-spread * log_softmax(x, axis), spread * (softmax(x, axis) - truth)]

    truth, x = _matching(labels, logits)
    return with_gradient(-reduce.sum(truth * log_softmax(x, axis), axis), gradient, (truth, x))


@function
def sparse_softmax_cross_entropy_with_logits(labels: Any, logits: Any) -> Secret:
    """The cross-entropy along the last axis, for integer labels. One out of range gives NaN."""
    ids, x = as_secret(labels), floating(logits)
    require(ids.dtype.kind == "i", f"the labels must be integers, not {ids.dtype}; use astype")
    require(
        x.ndim and ids.shape == x.shape[:-1],
        f"the labels' shape {ids.shape} must be the logits' {x.shape} without its last axis",
    )
    check_lookup(ids, x.shape[-1], "classes")
    valid = (ids >= 0) & (ids < x.shape[-1])
    # A mask in place of a lookup keeps this row-wise, so that it streams.
    hits = where(valid, ids, 0)[..., None] == np.arange(x.shape[-1], dtype=ids.dtype)
    chosen = reduce.sum(mask(log_softmax(x), hits), -1)
    return chosen * where(valid, convert(-1, x.dtype), math.nan)


@function
def huber(y_true: Any, y_pred: Any, delta: Any = 1.0) -> Secret:
    """For each element: half the squared error up to `delta`, and linear beyond it."""
    truth, predicted = _matching(y_true, y_pred)
    error, limit = predicted - truth, convert(delta, predicted.dtype)
    size = elementwise.abs(error)
    return where(size <= limit, 0.5 * square(error), limit * (size - 0.5 * limit))


@function
def log_loss(
    labels: Any,
    predictions: Any,
    weights: Any = 1.0,
    epsilon: float = 1e-7,
    reduction: str = "mean",
) -> Secret:
    """-weights * (labels * log(p + epsilon) + (1 - labels) * log(1 - p + epsilon)).

    `reduction` is "none", "sum", or "mean", which divides the sum by the number of elements.
    """
    require(reduction in ("mean", "sum", "none"), "reduction must be 'mean', 'sum' or 'none'")
    truth, p = _matching(labels, predictions)
    scale = convert(weights, p.dtype)
    require(
        broadcast_shapes(p.shape, scale.shape) == p.shape,
        f"the weights' shape {scale.shape} must broadcast to the predictions' {p.shape}",
    )
    losses = -scale * (truth * log(p + epsilon) + (1 - truth) * log(1 - p + epsilon))
    if reduction == "none":
        return losses
    return reduce.sum(losses) if reduction == "sum" else reduce.mean(losses)
