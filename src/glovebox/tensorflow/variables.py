"""TensorFlow's variables and types, as the layers below see them."""

from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.types import DTYPES, Array, TensorType
from glovebox.errors import UnsupportedError


def tensor_type(tensor: Any) -> TensorType:
    """The type of a TensorFlow tensor or variable, if Secrets can have it."""
    if tensor.dtype.name not in DTYPES:
        raise UnsupportedError(f"dtype {tensor.dtype.name} (use one of {', '.join(DTYPES)})")
    if tensor.shape.rank is None:
        raise UnsupportedError("a tensor of unknown rank (give it one with tf.ensure_shape)")
    return TensorType(tuple(tensor.shape), DTYPES[tensor.dtype.name])


class TensorFlowVariable:
    """A tf.Variable, or the one inside a Keras variable, as a `training.variables.Variable`."""

    __slots__ = ("_variable",)

    def __init__(self, variable: Any) -> None:
        self._variable = variable if isinstance(variable, tf.Variable) else variable.value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorFlowVariable) and other._variable is self._variable

    def __hash__(self) -> int:
        return id(self._variable)

    @property
    def name(self) -> str:
        return str(self._variable.name).removesuffix(":0")

    @property
    def type(self) -> TensorType:
        return tensor_type(self._variable)

    def read(self) -> Array:
        return np.asarray(self._variable.value())

    def assign(self, value: Any) -> None:
        self._variable.assign(value)
