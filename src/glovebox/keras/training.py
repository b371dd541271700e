"""The two halves of a training step. Keras supplies both, and our autodiff joins them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from glovebox.core.autodiff import full, vjp
from glovebox.core.graph import Constant
from glovebox.core.secret import Secret
from glovebox.core.types import INT64, TensorType
from glovebox.errors import UnsupportedError
from glovebox.ops.index import ScatterAdd
from glovebox.ops.shape import Broadcast, concatenate
from glovebox.tensorflow.replay import Problem
from glovebox.tensorflow.trace import Trace
from glovebox.tensorflow.variables import Variables, type_of

Tracer = Callable[[object, Callable[..., None], list[TensorType]], Trace]


def loss_function(model: Any) -> Callable[[Any], Any]:
    """The forward pass, loss and metrics as one trace, so cross-entropy can use the logits."""

    def loss_of(batch: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        predicted = model(x, training=True) if model._call_has_training_arg else model(x)
        loss = model._compute_loss(x, y, predicted, weights, training=True)
        rows = next(leaf for leaf in keras.tree.flatten(x) if leaf is not None).shape[0]
        model._loss_tracker.update_state(loss, sample_weight=rows)
        model.compute_metrics(x, y, predicted, sample_weight=weights)
        return model.optimizer.scale_loss(loss)

    return loss_of


def apply_gradients(
    model: Any, loss: Secret | None, variables: Variables, problems: list[Problem], trace: Tracer
) -> None:
    """Replay the optimizer on the gradients of `loss`. Without one, only look for problems."""
    weights = model.trainable_weights
    try:
        gradients = _gradients(loss, weights, variables)
    except UnsupportedError as error:
        problems.append(Problem("", str(error)))
        return
    sparse = _updates_rows_alone(model.optimizer)
    parts = [[] if g is None else (sparse and _as_rows(g)) or [g] for g in gradients]
    counts = tuple(map(len, parts))

    def apply(*tensors: Any) -> None:
        remaining, given = iter(tensors), list[Any]()
        for weight, count in zip(weights, counts, strict=True):
            own = [next(remaining) for _ in range(count)]
            if count == 2:
                own = [tf.IndexedSlices(*own, tf.constant(tuple(weight.shape), tf.int64))]
            given.append(own[0] if own else None)
        model.optimizer.apply_gradients(zip(given, weights, strict=True))

    flat = [secret for part in parts for secret in part]
    types = [secret._node.type for secret in flat]
    trace(("optimizer", counts, *types), apply, types).replay(flat, variables, problems)


def _gradients(loss: Secret | None, weights: list[Any], variables: Variables) -> list[Any]:
    if loss is None:
        return [full(type_of(weight.value), 0) for weight in weights]
    versions = [variables.versions.get(weight.value.ref(), []) for weight in weights]
    sources = [version for own in versions for version in own]
    shares = iter(vjp([loss], sources, [full(loss._node.type, 1)]))
    found = [[g for _ in own if (g := next(shares)) is not None] for own in versions]
    return [functools.reduce(operator.add, own) if own else None for own in found]


def _updates_rows_alone(optimizer: Any) -> bool:
    """Whether rows without a gradient stay as they are, and repeated rows simply add up."""
    options = [
        "momentum",
        "clipnorm",
        "global_clipnorm",
        "clipvalue",
        "gradient_accumulation_steps",
    ]
    return (
        type(optimizer) is keras.optimizers.SGD
        and optimizer.loss_scale_factor is None
        and not any(getattr(optimizer, option) for option in options)
    )


def _as_rows(gradient: Secret) -> list[Secret] | None:
    """[values, row numbers], if the gradient comes from lookups alone."""
    node, ids, values = gradient._node, [], []
    while isinstance(node.op, ScatterAdd):
        node, where, rows = node.inputs
        ids.append(Secret(where).reshape(where.type.size).astype(INT64))
        values.append(Secret(rows).reshape(where.type.size, *gradient.shape[1:]))
    base = node.inputs[0].op if isinstance(node.op, Broadcast) else node.op
    if ids and isinstance(base, Constant) and not base.value.any():
        return [concatenate(values), concatenate(ids)]
    return None
