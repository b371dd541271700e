"""TensorFlow's variables during a replay: reads and writes of a dict."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.secret import Secret, type_of
from glovebox.core.types import DTYPES, TensorType
from glovebox.errors import UnsupportedError
from glovebox.ops.shape import stop_gradient


def tensor_type(tensor: Any) -> TensorType:
    """The type of a TensorFlow tensor or variable, if Secrets can have it."""
    if tensor.dtype.name not in DTYPES:
        raise UnsupportedError(f"dtype {tensor.dtype.name} (use one of {', '.join(DTYPES)})")
    if tensor.shape.rank is None:
        raise UnsupportedError("a tensor of unknown rank (give it one with tf.ensure_shape)")
    return TensorType(tuple(tensor.shape), DTYPES[tensor.dtype.name])


class Variables:
    """Dicts here are keyed by `variable.ref()`. `initial` gives a variable's value at the start."""

    def __init__(self, initial: Callable[[tf.Variable], Secret], seed: Callable[[], Secret]):
        self._initial = initial
        self._seed = seed
        self._draws = [0]
        self._on_read: Callable[[Secret], Secret] = lambda value: value
        # Every value that each variable has had, first to last. Its gradient is the sum of theirs.
        self.versions: dict[Any, list[Secret]] = {}
        self.written: dict[Any, Secret] = {}

    def first(self, variable: tf.Variable) -> Secret:
        if variable.ref() not in self.versions:
            self.versions[variable.ref()] = [self._initial(variable)]
        return self.versions[variable.ref()][0]

    def read(self, variable: tf.Variable) -> Secret:
        value = self.written.get(variable.ref())
        return self._on_read(self.first(variable) if value is None else value)

    def write(self, variable: tf.Variable, value: Secret) -> None:
        if type_of(value) != type_of(self.first(variable)):
            raise UnsupportedError("a variable that changes its shape")
        # As in TensorFlow, no gradient flows through an assignment.
        self.written[variable.ref()] = stop_gradient(value)
        self.versions[variable.ref()].append(self.written[variable.ref()])

    def branch(self, on_read: Callable[[Secret], Secret]) -> "Variables":
        """A copy for one side of a condition. Its writes stay its own."""
        side = copy.copy(self)
        side.written = dict(self.written)
        side._on_read = lambda value: on_read(self._on_read(value))
        return side

    def next_seed(self) -> Secret:
        """A seed for a stateful random op: different for each op, and for each step."""
        self._draws[0] += 1
        return self._seed() + np.array([0, self._draws[0]])
