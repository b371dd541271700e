"""Runs a mixed-precision model in float32, without changing the model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from glovebox.tensorflow.internals import all_layers
from glovebox.tensorflow.patching import patched, patched_class

_HALVES = ("float16", "bfloat16")
NOTE = (
    "The enclave has no 16-bit floats, so it runs this mixed-precision model in float32, without "
    "loss scaling. The Keras model keeps its policy."
)


def is_mixed(model: Any) -> bool:
    return any("mixed_" in layer.dtype_policy.name for layer in all_layers(model))


@contextlib.contextmanager
def widening_policies() -> Iterator[set[str]]:
    """Every mixed policy computes in float32. Gives the names of those that the block used."""
    used: set[str] = set()

    def compute_dtype(original: Callable[[Any], str], policy: Any) -> str:
        if (dtype := original(policy)) in _HALVES and policy.variable_dtype == "float32":
            used.add(policy.name)
            return "float32"
        return dtype

    def input_dtype(original: Callable[[Any], str], given: Any) -> str:
        """A model casts its inputs to the dtypes that they had when it was made."""
        return "float32" if original(given) in _HALVES else original(given)

    with (
        patched_class(keras.DTypePolicy, "compute_dtype", compute_dtype),
        patched_class(keras.KerasTensor, "dtype", input_dtype),
        patched_class(keras.layers.InputLayer, "dtype", input_dtype),
    ):
        yield used


@contextlib.contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Widen what the layers took from their policies when they were built."""
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model) if is_mixed(model) else ():
            for owner, name, value in list(_widened(layer)):
                stack.enter_context(patched(owner, name, value))
        yield


def _widened(layer: Any) -> Iterator[tuple[Any, str, Any]]:
    for operation in layer.operations if isinstance(layer, keras.Function) else ():
        if vars(operation).get("dtype") in _HALVES:  # As in ops.cast(mask, x.dtype).
            yield operation, "dtype", "float32"
    for name, value in vars(layer).items():
        is_known = isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
        if is_known and value.dtype.name in _HALVES:
            with tf.init_scope():
                wide = _unrounded(layer, name, value)
            yield layer, name, wide


def _unrounded(layer: Any, name: str, value: Any) -> Any:
    """A variance that was given to Normalization may well have overflowed in 16 bits."""
    is_normalization = isinstance(layer, keras.layers.Normalization)
    given = getattr(layer, f"input_{name}", None) if is_normalization else None
    if given is None:
        return tf.cast(value, tf.float32)
    twin = keras.layers.Normalization(
        layer.axis, layer.input_mean, layer.input_variance, dtype="float32", name=layer.name
    )
    twin.build_from_config(layer.get_build_config())
    return getattr(twin, name)
