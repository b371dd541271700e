"""Constant folding: TensorFlow itself runs an op whose inputs are all known while tracing."""

import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.errors import ShapeError


def can_fold(op: Any, inputs: list[Any]) -> bool:
    return (
        not op.op_def.is_stateful
        and all(isinstance(value, np.ndarray) for value in inputs)
        and all(tensor.dtype not in (tf.variant, tf.resource) for tensor in op.outputs)
        and hasattr(tf.raw_ops, op.type)
        and "Random" not in op.type
        and op.type != "Placeholder"
    )


def fold(op: Any, inputs: list[Any]) -> list[Any]:
    """Run the op eagerly, through `tf.raw_ops`, and return its outputs as arrays."""
    raw = getattr(tf.raw_ops, op.type)
    attributes = op.node_def.attr
    with tf.init_scope():
        tensors = [tf.constant(v, t.dtype) for v, t in zip(inputs, op.inputs, strict=True)]
        names, arguments = list(inspect.signature(raw).parameters), {}
        for argument in op.op_def.input_arg:
            if argument.number_attr or argument.type_list_attr:
                counted = attributes[argument.number_attr or argument.type_list_attr]
                count = counted.i or len(counted.list.type)
                arguments[names.pop(0)], tensors = tensors[:count], tensors[count:]
            else:
                arguments[names.pop(0)] = tensors.pop(0)
        arguments.update({name: op.get_attr(name) for name in names if name in attributes})
        try:
            results = raw(**arguments)
        except tf.errors.OpError as error:
            raise ShapeError(f"{op.name}: {error.message}") from None
    return [np.asarray(result.numpy()) for result in tf.nest.flatten(results) if op.outputs]
