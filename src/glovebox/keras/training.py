"""The two halves of a training step. Keras supplies both, and our autodiff joins them."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from glovebox.core.secret import Secret, type_of
from glovebox.core.types import TensorType
from glovebox.keras import internals
from glovebox.keras.optimizers import in_effect
from glovebox.keras.sparse import sparse_for
from glovebox.tensorflow.replay import Problem
from glovebox.tensorflow.trace import Trace
from glovebox.training.variables import VariableTape

Tracer = Callable[[object, Callable[..., None], list[TensorType]], Trace]


def loss_function(model: Any) -> Callable[[Any], Any]:
    """The forward pass, loss and metrics as one trace, so cross-entropy can use the logits."""

    def loss_of(batch: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        predicted = model(x, training=True) if internals.takes_training(model) else model(x)
        loss = internals.training_loss(model, x, y, predicted, weights)
        rows = keras.ops.shape(next(leaf for leaf in keras.tree.flatten(x) if leaf is not None))[0]
        internals.loss_tracker(model).update_state(loss, sample_weight=rows)
        model.compute_metrics(x, y, predicted, sample_weight=weights)
        return model.optimizer.scale_loss(loss)

    return loss_of


def apply_gradients(
    model: Any,
    gradients: Sequence[Secret | None],
    tape: VariableTape,
    problems: list[Problem],
    trace: Tracer,
) -> None:
    """Replay the optimizer. Each trainable weight has a Secret, or None."""
    weights, acting = model.trainable_weights, in_effect(model, model.optimizer)
    parts: list[Sequence[Secret]] = [
        [] if g is None else sparse_for(acting, g) or [g] for g in gradients
    ]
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
    types = [type_of(secret) for secret in flat]
    trace(("optimizer", counts, *types), apply, types).replay(flat, tape, problems)
