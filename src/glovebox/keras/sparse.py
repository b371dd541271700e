"""Updates only the rows of an embedding that a batch looked up, where the optimizer allows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from glovebox.core.autodiff import full
from glovebox.core.graph import Constant, Node
from glovebox.core.secret import Secret, node_of, type_of
from glovebox.core.types import INT64
from glovebox.ops.index import ScatterAdd, gather, scatter_add
from glovebox.ops.order import argsort
from glovebox.ops.select import where
from glovebox.ops.shape import Broadcast, concatenate


def _updates_rows_alone(optimizer: Any) -> bool:
    """Whether rows without a gradient stay as they are."""
    options = ["clipnorm", "global_clipnorm", "clipvalue", "gradient_accumulation_steps"]
    return (
        type(optimizer) in (keras.optimizers.SGD, keras.optimizers.Adagrad)
        and optimizer.loss_scale_factor is None
        and not any(getattr(optimizer, option, None) for option in ("momentum", *options))
    )


def is_zeros(node: Node) -> bool:
    base = node.inputs[0].op if isinstance(node.op, Broadcast) else node.op
    return isinstance(base, Constant) and not base.value.any()


def as_rows(gradient: Secret, optimizer: Any) -> list[Secret] | None:
    """[values, row numbers], if the gradient comes from lookups alone and the optimizer allows."""
    node, ids, values = node_of(gradient), [], []
    while isinstance(node.op, ScatterAdd):
        node, chosen, rows = node.inputs
        ids.append(Secret(chosen).reshape(chosen.type.size).astype(INT64))
        values.append(Secret(rows).reshape(chosen.type.size, *gradient.shape[1:]))
    if not (ids and is_zeros(node) and _updates_rows_alone(optimizer)):
        return None
    found = [concatenate(values), concatenate(ids)]
    return found if type(optimizer) is keras.optimizers.SGD else _summed(*found)


def _summed(values: Secret, ids: Secret) -> list[Secret]:
    """Each row's whole gradient in one place, and zeros at its repeats, so it can be squared."""
    order = argsort(ids)
    ids = gather(ids, order)
    fresh = concatenate([[True], ids[1:] != ids[:-1]])
    runs = fresh.cumsum() - 1
    totals = scatter_add(full(type_of(values), 0), runs, gather(values, order))
    return [gather(totals, where(fresh, runs, -1)), ids]


@contextmanager
def updating_rows(optimizer: Any) -> Iterator[None]:
    """Around a trace. Given rows, Keras's Adagrad would still take the root of a whole table."""

    def update_step(gradient: Any, variable: Any, rate: Any) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            keras.optimizers.Adagrad.update_step(optimizer, gradient, variable, rate)
            return
        values, ids = gradient.values, gradient.indices
        squares = optimizer._accumulators[optimizer._get_variable_index(variable)]
        optimizer.assign_add(squares, tf.IndexedSlices(tf.square(values), ids))
        scale = tf.sqrt(tf.gather(squares.value, ids) + optimizer.epsilon)
        change = tf.cast(rate, values.dtype) * values / scale
        optimizer.assign_sub(variable, tf.IndexedSlices(change, ids))

    if type(optimizer) is not keras.optimizers.Adagrad:
        yield
        return
    vars(optimizer)["update_step"] = update_step
    try:
        yield
    finally:
        del vars(optimizer)["update_step"]
