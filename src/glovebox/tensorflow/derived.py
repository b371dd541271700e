"""Makes what a layer derives from its variables follow them, while the layer is traced.

Keras lets a layer keep constants that its `finalize_state` computes, and a graph would fix those.
Such a layer gets a `call` of its own, for good, since a closure that uses it cannot be searched.
Outside a trace for the enclave, that `call` computes what the layer's own does.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from glovebox.core.registry import opaque
from glovebox.errors import UnsupportedError
from glovebox.tensorflow.internals import all_layers
from glovebox.tensorflow.patching import patched
from glovebox.tensorflow.variable_internals import in_symbolic_scope
from glovebox.tensorflow.variables import TensorFlowVariable, report_read
from glovebox.training.host_values import HostValue, host_value


@dataclass
class _Boundaries:
    """A Discretization layer's boundaries as a variable. Keras keeps them in a list."""

    variable: Any
    serial: int
    # The layer's list when the two last agreed, and a copy of it.
    source: Any = None
    values: list[float] | None = None


_for_enclave = ContextVar("for_enclave", default=False)
# Each layer that was looked at, and whether it is followed.
_FOLLOWED = weakref.WeakKeyDictionary[Any, bool]()
_BOUNDARIES = weakref.WeakKeyDictionary[Any, _Boundaries]()
# Counts the changes that outdate a trace of unknown layers.
_changes = 0


@contextlib.contextmanager
def following_variables(model: Any) -> Iterator[None]:
    """Around a trace for the enclave. `model` may be a function."""
    follow(model)
    token = _for_enclave.set(True)
    try:
        yield
    finally:
        _for_enclave.reset(token)


def follow(model: Any) -> None:
    """Give each layer that derives something its own `call`, and renew that on each fetch."""
    global _changes
    for layer in _layers(model):
        if layer not in _FOLLOWED and hasattr(layer, "finalize_state"):
            if wrapper := _wrapper_for(layer):
                _wrap_call(layer, wrapper)
                _changes += 1
            if wrapper or layer.built:
                _FOLLOWED[layer] = wrapper is not None
        if _FOLLOWED.get(layer):
            for host in _sources(layer):
                host.on_fetch = functools.partial(_derive_on_host, weakref.ref(layer))


def version(model: Any) -> object:
    """Takes over boundaries that were set on the host. Changes when `model`'s traces are stale."""
    follow(model)
    if not isinstance(model, keras.Layer):
        for layer in list(_BOUNDARIES):
            boundaries_of(layer)
        return _changes
    learnt = boundaries(model)
    return [
        _BOUNDARIES[layer].serial if layer in learnt else np.array(layer.bin_boundaries).tolist()
        for layer in _layers(model)
        if isinstance(layer, keras.layers.Discretization)
    ]


def refresh(model: Any) -> None:
    """On the host: derive everything again from the variables that are current there."""
    follow(model)
    for layer in filter(_FOLLOWED.get, _layers(model)):
        _derive_on_host(weakref.ref(layer))
        # Keras's own graphs hold the earlier constants.
        model.train_function = model.test_function = model.predict_function = None


def learns_boundaries(layer: Any) -> bool:
    binning = getattr(type(layer), "call", None) is keras.layers.Discretization.call
    return binning and (layer.num_bins or 0) > 1


def boundaries(model: Any) -> dict[Any, Any]:
    """The variable of each layer that learns its boundaries."""
    return {layer: boundaries_of(layer) for layer in _layers(model) if learns_boundaries(layer)}


def boundaries_of(layer: Any, count: int | None = None) -> Any:
    """The layer's variable, with what was set on the host. It is NaN until the layer is adapted.

    `count` is the number of boundaries that the caller is about to give it.
    """
    global _changes
    own, source = _BOUNDARIES.get(layer), layer.bin_boundaries
    if count is not None and source is not None and len(source) != count:
        layer.bin_boundaries = source = None
    values = None if source is None else list(map(float, source))
    size = layer.num_bins - 1 if values is None else len(values)
    with tf.init_scope():
        if own is None or own.variable.shape != (size,):
            unknown = tf.Variable(np.full(size, np.nan, "float32"), False, name="bin_boundaries")
            own = _BOUNDARIES[layer] = _Boundaries(unknown, _changes)
            _changes += 1
        if values is not None and (source is not own.source or values != own.values):
            own.variable.assign(values)
        own.source, own.values = source, values
    return own.variable


def is_adapted(layer: Any) -> bool:
    """Whether the layer has boundaries, on the host or in an enclave."""
    variable = TensorFlowVariable(boundaries_of(layer))
    return host_value(variable).outdated or not np.isnan(variable.read()).any()


def require_adapted(model: Any) -> None:
    require_boundaries([TensorFlowVariable(variable) for variable in boundaries(model).values()])


def require_boundaries(variables: Collection[TensorFlowVariable]) -> None:
    """Refuse the boundaries of a layer that has not been adapted."""
    for layer, own in list(_BOUNDARIES.items()):
        if TensorFlowVariable(own.variable) in variables and not is_adapted(layer):
            raise UnsupportedError(
                f"layer {layer.name!r} (Discretization) has no boundaries yet. Call "
                "net.adapt(layer, x), or give it bin_boundaries"
            )


def unfollowed(model: Any) -> list[Any]:
    """The user's layers that derive something from their weights in a way that no graph can."""
    follow(model)
    return [x for x in _layers(model) if _may_derive(x) and not _FOLLOWED.get(x)]


def _layers(model: Any) -> list[Any]:
    return all_layers(model) if isinstance(model, keras.Layer) else []


def _sources(layer: Any) -> list[HostValue]:
    variables = [boundaries_of(layer)] if learns_boundaries(layer) else layer.weights
    return [host_value(TensorFlowVariable(variable)) for variable in variables]


def _derive_on_host(reference: weakref.ref[Any]) -> None:
    if (layer := reference()) is None or any(host.outdated for host in _sources(layer)):
        return
    if not learns_boundaries(layer):
        layer.finalize_state()
    elif is_adapted(layer):
        own = _BOUNDARIES[layer]
        own.values = own.variable.numpy().tolist()
        layer.bin_boundaries = list(own.values)
        own.source = layer.bin_boundaries


def _wrapper_for(layer: Any) -> Callable[..., Any] | None:
    if learns_boundaries(layer):
        return _with_variable_boundaries
    derives = isinstance(layer, keras.layers.Normalization) or _only_derives(layer)
    return _with_derived_tensors if derives else None


def _wrap_call(layer: Any, wrapper: Callable[..., Any]) -> None:
    own = layer.call

    @opaque
    @functools.wraps(own)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(layer, own, *args, **kwargs)

    vars(layer)["call"] = call


def _may_derive(layer: Any) -> bool:
    """Keras's other layers with this method keep lookup tables."""
    method = getattr(layer, "finalize_state", None)
    return bool(method and not method.__module__.startswith("keras.") and layer.weights)


def _only_derives(layer: Any) -> bool:
    """Whether a user's `finalize_state` can run in each step, and change nothing that Keras does.

    It must assign no variable. And in Keras, what it derives does not move with trained weights.
    """
    if not _may_derive(layer) or layer.trainable_weights:
        return False

    def derive() -> None:
        with _derived_anew(layer):
            pass

    try:
        graph = tf.function(derive, autograph=False).get_concrete_function().graph
    except Exception:  # The user's code needs plain values.
        return False
    return all(
        op.type == "ReadVariableOp" for op in graph.get_operations() if op.op_def.is_stateful
    )


@contextlib.contextmanager
def _derived_anew(layer: Any) -> Iterator[None]:
    """What `finalize_state` sets lasts only for the block, as it belongs to one graph."""
    before = dict(vars(layer))
    try:
        layer.finalize_state()
        fresh = {k: v for k, v in vars(layer).items() if k not in before or before[k] is not v}
    finally:
        vars(layer).clear()
        vars(layer).update(before)
    with contextlib.ExitStack() as stack:
        for name, value in fresh.items():
            stack.enter_context(patched(layer, name, value))
        yield


def _with_derived_tensors(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not _for_enclave.get() and not in_symbolic_scope():
        for host in _sources(layer):
            report_read(host)
        return call(*args, **kwargs)
    with _derived_anew(layer):
        return call(*args, **kwargs)


def _with_variable_boundaries(layer: Any, call: Callable[..., Any], inputs: Any) -> Any:
    variable = boundaries_of(layer)
    if not _for_enclave.get() and not in_symbolic_scope():
        report_read(host_value(TensorFlowVariable(variable)))
        return call(inputs)
    x = tf.convert_to_tensor(inputs)
    x = x if x.dtype == tf.float64 else tf.cast(x, tf.float32)
    # As in TensorFlow's Bucketize, a NaN falls into the last bin.
    passed = tf.logical_not(tf.expand_dims(x, -1) < tf.cast(variable, x.dtype))
    bins = tf.reduce_sum(tf.cast(passed, tf.int32), -1)
    # Between these boundaries each bin's number is its own bin, so Keras only encodes it.
    with patched(layer, "bin_boundaries", list(range(1, variable.shape[0] + 1))):
        return call(bins)
