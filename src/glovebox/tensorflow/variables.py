"""TensorFlow's variables and types, as the layers below see them."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.core.registry import opaque
from glovebox.core.types import DTYPES, Array, TensorType
from glovebox.errors import UnsupportedError
from glovebox.tensorflow.variable_internals import in_symbolic_scope
from glovebox.training.host_values import HostValue, host_value

_ATTRIBUTE = "glovebox_variable"
_READS = ("value", "read_value", "sparse_read", "gather_nd")
_LIBRARIES = ("glovebox", "keras", "numpy", "optree", "tensorflow")


def tensor_type(tensor: Any) -> TensorType:
    """The type of a TensorFlow tensor or variable, if Secrets can have it."""
    if tensor.dtype.name not in DTYPES:
        raise UnsupportedError(f"dtype {tensor.dtype.name} (use one of {', '.join(DTYPES)})")
    if tensor.shape.rank is None:
        raise UnsupportedError("a tensor of unknown rank (give it one with tf.ensure_shape)")
    return TensorType(tuple(tensor.shape), DTYPES[tensor.dtype.name])


class TensorFlowVariable:
    """A tf.Variable, or the one inside a Keras variable, as a `training.variables.Variable`.

    Each tf.Variable has just one, which lives as long as it does. TensorFlow has no hook for reads
    and assignments, so that variable's own methods are wrapped to report them.
    """

    __slots__ = ("__weakref__", "_variable")
    _variable: Any

    def __new__(cls, variable: Any) -> "TensorFlowVariable":
        variable = variable if isinstance(variable, tf.Variable) else variable.value
        if (self := cls.known(variable)) is None:
            self = vars(variable)[_ATTRIBUTE] = super().__new__(cls)
            self._variable, host = variable, host_value(self)
            for name in _READS:
                vars(variable)[name] = _reporting_read(getattr(variable, name), host)
            vars(variable)["assign"] = _reporting_assignment(variable.assign, host)
        return self

    @staticmethod
    def known(value: Any) -> "TensorFlowVariable | None":
        """That of `value`, if it is a variable that has one."""
        variable = value if isinstance(value, tf.Variable) else getattr(value, "value", None)
        return vars(variable).get(_ATTRIBUTE) if isinstance(variable, tf.Variable) else None

    @property
    def name(self) -> str:
        return str(self._variable.name).removesuffix(":0")

    @property
    def type(self) -> TensorType:
        return tensor_type(self._variable)

    def tensor(self) -> Any:
        """The host's value. Like `read` and `assign`, this is not reported."""
        return type(self._variable).value(self._variable)

    def read(self) -> Array:
        with tf.init_scope():
            return np.asarray(self.tensor())

    def assign(self, value: Any) -> None:
        type(self._variable).assign(self._variable, value)


def _reporting_read(method: Callable[..., Any], host: HostValue) -> Callable[..., Any]:
    @opaque
    def read(*args: Any, **kwargs: Any) -> Any:
        report_read(host)
        return method(*args, **kwargs)

    return read


def _reporting_assignment(method: Callable[..., Any], host: HostValue) -> Callable[..., Any]:
    @opaque
    def assign(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if tf.executing_eagerly():  # What a graph assigns shows as a changed value.
            host.on_assign()
        return result

    return assign


def report_read(host: HostValue) -> None:
    """Warn of a weight that is used on the host while an enclave has a newer value."""
    if not host.outdated or in_symbolic_scope():
        return
    frame, packages = sys._getframe(), list[str]()
    while frame.f_back:
        frame = frame.f_back
        packages.append(frame.f_globals.get("__name__", "").partition(".")[0])
    if not tf.executing_eagerly() and "glovebox" in packages[1:]:
        return  # The graph is being traced for the enclave.
    host.on_read()
    if host.is_weight:
        depth = next((i for i, name in enumerate(packages) if name not in _LIBRARIES), 0)
        warnings.warn(
            "This reads the host's weights, which are from before the enclave trained them. Use "
            "the model through gb.keras.SecretModel or gb.tensorflow.function, or fetch the "
            "trained weights first with to_keras.",
            stacklevel=depth + 2,
        )
