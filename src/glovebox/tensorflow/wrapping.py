"""gb.tensorflow.function: TensorFlow code and Keras layers, on Secrets."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from glovebox.core import tree
from glovebox.core.pending import defer
from glovebox.core.registry import opaque
from glovebox.core.secret import (
    Secret,
    as_secret,
    keeps_of,
    keras_mask,
    node_of,
    set_keras_mask,
)
from glovebox.core.types import require
from glovebox.errors import PolicyError
from glovebox.ops.random import draw_seed
from glovebox.tensorflow import derived, internals
from glovebox.tensorflow.effects import assigning_ops, is_input_independent
from glovebox.tensorflow.lookup_layers import vocabularies
from glovebox.tensorflow.naming import Names
from glovebox.tensorflow.replay import Problem, Replay
from glovebox.tensorflow.row_counts import traced_type
from glovebox.tensorflow.tape import FRONT_END
from glovebox.tensorflow.trace import Trace, static_value
from glovebox.tensorflow.variables import TensorFlowVariable, tensor_type
from glovebox.training.host_values import host_value
from glovebox.training.variables import Variable, VariableTape

_CACHED_TRACES = 16


@opaque
def function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, a TensorFlow function or a Keras layer, as a function from Secrets to Secrets.

    Secrets, arrays and tensors among the arguments become the graph's inputs. Other arguments are
    fixed into it, as with `tf.function`. Gradients reach the variables and tensors that `fn` uses.
    Raises one UnsupportedError that lists whatever the enclave cannot run.
    """
    require(callable(fn), f"gb.tensorflow.function takes a function, not a {type(fn).__name__}")
    traces: dict[object, _TracedFunction] = {}

    def on_secrets(*args: Any, **kwargs: Any) -> Any:
        call = tree.map_leaves(lambda v: as_secret(v) if _is_tensor(v) else v, (args, kwargs))
        given = [leaf for leaf in tree.leaves(call) if isinstance(leaf, Secret)]
        inputs = [part for secret in given for part in _with_mask(secret)]
        template = tree.map_leaves(lambda v: _Input(v) if isinstance(v, Secret) else v, call)
        if FRONT_END.is_tracing() or internals.in_stateless_scope():
            # Not cached: the trace is valid only within that outer graph or scope.
            return _TracedFunction(fn, template).run(inputs)
        key = _cache_key(fn, template)
        traces[key] = traces.pop(key) if key in traces else _TracedFunction(fn, template)
        if len(traces) > _CACHED_TRACES:
            del traces[next(iter(traces))]
        return traces[key].run(inputs)

    return opaque(functools.wraps(fn, updated=())(on_secrets))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or FRONT_END.owns(value)


def _with_mask(secret: Secret) -> list[Secret]:
    mask = keras_mask(secret)
    return [secret] if mask is None else [secret, mask]


def _alias(secret: Secret) -> Secret:
    """A new Secret for the same value. An output may be an input, whose mask must not change."""
    return Secret(node_of(secret), keeps_of(secret))


class _Input:
    """Stands for a Secret argument in a call's template: its type, and that of its Keras mask."""

    def __init__(self, secret: Secret) -> None:
        self.types = [traced_type(part) for part in _with_mask(secret)]

    def take(self, tensors: Iterator[Any]) -> Any:
        tensor = next(tensors)
        if len(self.types) > 1:
            internals.set_tensor_mask(tensor, next(tensors))
        return tensor


def _cache_key(fn: Any, template: Any) -> object:
    def part(leaf: Any) -> object:
        if isinstance(leaf, _Input):
            return leaf.types
        # The trace keeps the template, so an id cannot pass to another object.
        return repr(leaf) if isinstance(leaf, int | float | str | slice | None) else id(leaf)

    outer = internals.outer_layer_call()
    trainable = [layer.trainable for layer in _layers(fn)]
    trainable += [id(table.resource_handle) for table in vocabularies(_layers(fn))]
    training = outer and [outer.get_value("training")]
    return repr((tree.map_leaves(part, template), training, trainable, derived.version(fn)))


def _layers(fn: Any) -> list[Any]:
    return internals.all_layers(fn) if isinstance(fn, keras.Layer) else []


class _TracedFunction:
    """One trace of `fn`, and the side effects that replaying it has on plain objects."""

    def __init__(self, fn: Any, template: Any) -> None:
        self._template, self._names = template, Names("the function")
        self._loss_owners: list[Any] = []
        types = [
            t for leaf in tree.leaves(template) if isinstance(leaf, _Input) for t in leaf.types
        ]

        converted = fn if _layers(fn) else internals.with_autograph(fn)

        def call(*tensors: Any) -> Any:
            given = iter(tensors)
            args, kwargs = tree.map_leaves(
                lambda leaf: leaf.take(given) if isinstance(leaf, _Input) else leaf, template
            )
            outputs = converted(*args, **kwargs)
            masks = [internals.tensor_mask(leaf) for leaf in tf.nest.flatten(outputs)]
            return outputs, masks, self._take_losses(fn)

        with self._names.marking(fn) if _layers(fn) else derived.following_variables(fn):
            self._trace = Trace(call, types)
        graph = self._trace.graph
        # Variables whose new value depends on the inputs, and the ops that update all other ones.
        self._assigned: list[tf.Variable] = []
        self._local_updates: list[Any] = []
        for handle, capture in zip(graph.inputs[len(types) :], self._trace.captures, strict=True):
            if isinstance(capture, tf.Variable) and (ops := assigning_ops(handle)):
                if is_input_independent(handle, ops):
                    self._local_updates += ops
                else:
                    self._assigned.append(capture)

    def _take_losses(self, fn: Any) -> list[Any]:
        """What `add_loss` recorded, if an outer Keras model will want it."""
        found = []
        self._loss_owners.clear()
        for layer in _layers(fn):
            losses = internals.added_losses(layer)
            own = [t for t in losses if getattr(t, "graph", None) is _current_graph()]
            losses[:] = [t for t in losses if not any(t is o for o in own)]
            if internals.outer_layer_call():
                found += own
                self._loss_owners += [layer] * len(own)
        return found

    def run(self, inputs: list[Secret]) -> Any:
        captures = self._trace.captures
        variables = [TensorFlowVariable(c) for c in captures if isinstance(c, tf.Variable)]
        derived.require_boundaries(variables)
        current = iter(FRONT_END.capture_variables(variables, inputs))
        values = [
            next(current)
            if isinstance(c, tf.Variable)
            else as_secret(c)
            if _is_operand(c)
            else None
            for c in captures
        ]
        operands = (inputs, values, draw_seed(None))
        if any(leaf is not None and node_of(leaf).pending for leaf in tree.leaves(operands)):
            types = [
                *map(tensor_type, self._trace.graph.outputs),
                *map(tensor_type, self._assigned),
            ]
            results = defer(self._replay, operands, {}, types)
        else:
            results = self._replay(*operands)
        remaining = iter(results)
        outputs, masks, losses = tf.nest.map_structure(
            lambda tensor: None if tensor is None else _alias(next(remaining)),
            self._trace.structure,
        )
        for output, mask in zip(tf.nest.flatten(outputs), masks, strict=True):
            if output is not None:
                set_keras_mask(output, mask)
        self._release(losses, list(remaining))
        self._update_locally(values)
        return outputs

    def _variables(self, values: Sequence[Secret | None], seed: Any = None) -> VariableTape:
        pairs = zip(self._trace.captures, values, strict=True)
        initial: dict[Variable, Any] = {
            TensorFlowVariable(c): value for c, value in pairs if isinstance(c, tf.Variable)
        }
        return VariableTape(lambda variable: as_secret(initial[variable]), lambda _: seed)

    def _replay(self, inputs: list[Secret], values: list[Any], seed: Secret) -> list[Secret]:
        variables, problems = self._variables(values, seed), list[Problem]()
        captures = [
            static_value(capture) if value is None or isinstance(capture, tf.Variable) else value
            for capture, value in zip(self._trace.captures, values, strict=True)
        ]
        outputs = self._trace.replay(inputs, variables, problems, captures)
        self._names.refuse(problems)
        found = [leaf for leaf in tf.nest.flatten(outputs) if leaf is not None]
        return found + [variables.read(TensorFlowVariable(v)) for v in self._assigned]

    def _release(self, losses: list[Secret], assigned: list[Secret]) -> None:
        """Decrypt losses and assigned values: Keras's losses and variables hold only plaintext."""
        plain = _plain([*losses, *assigned])
        for layer, loss in zip(self._loss_owners, plain, strict=False):
            layer.add_loss(loss)
        for variable, value in zip(self._assigned, plain[len(losses) :], strict=True):
            _assign(TensorFlowVariable(variable), value)

    def _update_locally(self, values: list[Secret | None]) -> None:
        """Update seeds and counters here on the host, without a round trip."""
        if self._local_updates:
            graph, variables = self._trace.graph, self._variables(values)
            pairs = zip(graph.internal_captures, self._trace.captures, strict=True)
            handles = {t.ref(): capture for t, capture in pairs if isinstance(capture, tf.Variable)}
            Replay(variables, []).tensors([], handles, self._local_updates)
            new = _plain(list(variables.written.values()))
            for variable, value in zip(variables.written, new, strict=True):
                _assign(variable, value)


def _plain(secrets: list[Secret]) -> list[Any]:
    runtime = next(filter(None, (node_of(secret).runtime for secret in secrets)), None)
    try:
        return FRONT_END.release(runtime, secrets)
    except PolicyError:
        raise PolicyError(
            "this function puts values of a sealed table into plain variables or losses, and "
            "the grant forbids that. Call it with training=False, or use gb.keras.SecretModel"
        ) from None


def _assign(variable: Variable, value: Any) -> None:
    """The value comes from the variable's newest one, so it replaces the enclave's too."""
    variable.assign(value)
    if tf.executing_eagerly():
        host_value(variable).settle(outdated=False)
        host_value(variable).on_assign()


def _is_operand(capture: Any) -> bool:
    """Closed-over integer constants stay constants, so that they can serve as sizes and axes."""
    is_number = capture.dtype.is_numeric or capture.dtype.is_bool
    return bool(capture.dtype.is_floating or (is_number and tf.is_symbolic_tensor(capture)))


def _current_graph() -> Any:
    return tf.compat.v1.get_default_graph()
