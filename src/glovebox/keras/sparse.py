"""Updates only the rows of an embedding that a batch looked up, where the optimizer allows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from glovebox.core.secret import Secret
from glovebox.keras import internals
from glovebox.tensorflow.gradient_rows import as_rows
from glovebox.tensorflow.patching import patched
from glovebox.training.sparse import SparseGradient, as_sparse


def _updates_rows_alone(optimizer: Any) -> bool:
    """Whether rows without a gradient stay as they are."""
    options = ["clipnorm", "global_clipnorm", "clipvalue", "gradient_accumulation_steps"]
    return (
        type(optimizer) in (keras.optimizers.SGD, keras.optimizers.Adagrad)
        and optimizer.loss_scale_factor is None
        and not any(getattr(optimizer, option, None) for option in ("momentum", *options))
    )


def sparse_for(optimizer: Any, gradient: Secret) -> SparseGradient | None:
    """The gradient as rows, if it comes from lookups alone and the optimizer can take it so."""
    if not _updates_rows_alone(optimizer) or (sparse := as_sparse(gradient)) is None:
        return None
    return sparse if type(optimizer) is keras.optimizers.SGD else sparse.coalesced()


def rows_for(optimizer: Any, gradient: Any) -> Any:
    """The same, while tracing, for a gradient that the model's own tape gave."""
    if not _updates_rows_alone(optimizer):
        return gradient
    return as_rows(gradient, coalesce=type(optimizer) is not keras.optimizers.SGD)


@contextmanager
def updating_rows(optimizer: Any) -> Iterator[None]:
    """Patches Adagrad for a trace. Given rows, Keras's would take the root of the whole table."""

    def update_step(gradient: Any, variable: Any, rate: Any) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            keras.optimizers.Adagrad.update_step(optimizer, gradient, variable, rate)
            return
        values, ids = gradient.values, gradient.indices
        squares = internals.adagrad_accumulator(optimizer, variable)
        optimizer.assign_add(squares, tf.IndexedSlices(tf.square(values), ids))
        scale = tf.sqrt(tf.gather(squares.value, ids) + optimizer.epsilon)
        change = tf.cast(rate, values.dtype) * values / scale
        optimizer.assign_sub(variable, tf.IndexedSlices(change, ids))

    if type(optimizer) is not keras.optimizers.Adagrad:
        yield
        return
    with patched(optimizer, "update_step", update_step):
        yield
