"""tf.GradientTape within a trace. It emits one marker op for each gradient that is asked for.

The replay answers the marker with our own autodiff, so every op that has a rule has a gradient.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from glovebox.errors import UnsupportedError
from glovebox.tensorflow import internals
from glovebox.tensorflow.gradient_paths import MARKER, GradientCall, find_paths, is_differentiable
from glovebox.tensorflow.patching import patched_class, unconverted

_MAX_JACOBIAN_ROWS = 1024


def marking_gradients() -> contextlib.AbstractContextManager[None]:
    """Each tf.GradientTape that is made in a graph within the block is a `MarkingTape`."""

    def initialize(original: Callable[..., None], tape: Any, *args: Any, **kwargs: Any) -> None:
        if tf.executing_eagerly():
            return original(tape, *args, **kwargs)
        own = type(tape)
        is_subclass = own is not tf.GradientTape
        tape.__class__ = type(own.__name__, (own, MarkingTape), {}) if is_subclass else MarkingTape
        return MarkingTape.__init__(tape, *args, **kwargs)

    return patched_class(tf.GradientTape, "__init__", initialize)


@tf.RegisterGradient("GloveboxTapeGradient")  # type: ignore[untyped-decorator]
def _refuse_gradient(*_: Any) -> NoReturn:
    """TensorFlow would take the marker for a constant."""
    raise UnsupportedError(
        "tf.gradients cannot differentiate a gradient that a tape gave. Use an outer GradientTape"
    )


class MarkingTape(tf.GradientTape):  # type: ignore[misc]
    """Has tf.GradientTape's methods. It tells time by the creation order of the graph's ops."""

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._is_persistent, self._watches_variables = persistent, watch_accessed_variables
        self._graph: Any = tf.compat.v1.get_default_graph()
        self._spans: list[tuple[int, float]] = []
        self._watched: list[tuple[Any, int]] = []
        self._is_spent = False

    def __enter__(self) -> "MarkingTape":
        if self._is_recording():
            raise ValueError("this tape is recording already")
        if self._is_spent:
            self._spans, self._watched, self._is_spent = [], [], False
        if not self._spans:
            self._graph = tf.compat.v1.get_default_graph()
        self._spans.append((internals.latest_order(self._graph), math.inf))
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_recording():
            self._spans[-1] = (self._spans[-1][0], internals.latest_order(self._graph))

    @unconverted
    def watch(self, tensor: Any) -> None:
        self._watched += [
            (self._own(t), internals.latest_order(self._graph)) for t in tf.nest.flatten(tensor)
        ]

    @unconverted
    @contextlib.contextmanager
    def stop_recording(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    @unconverted
    def reset(self) -> None:
        self._spans, self._watched = [(internals.latest_order(self._graph), math.inf)], []

    @unconverted
    def watched_variables(self) -> tuple[Any, ...]:
        used = {tensor.ref() for op in self._recorded()[0] for tensor in op.inputs}
        found = {id(v): v for v, _ in self._watched if isinstance(v, tf.Variable)}
        for variable in self._accessed():
            if any(handle.ref() in used for handle in self._tensors([variable])):
                found[id(variable)] = variable
        return tuple(found.values())

    @unconverted
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        with self._using():
            targets = tf.nest.flatten(target)
            given = [None] * len(targets) if output_gradients is None else output_gradients
            found = self._mark(targets, tf.nest.flatten(given), tf.nest.flatten(sources))
            return _packed(sources, found, unconnected_gradients)

    @unconverted
    def jacobian(
        self,
        target: Any,
        sources: Any,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
        *_: Any,
        **options: Any,
    ) -> Any:
        with self._using():
            flat = tf.nest.flatten(sources)
            rows = [self._mark([target], [unit], flat) for unit in _units(target, 0)]
            found = [
                None if own[0] is None else tf.reshape(tf.stack(own), target.shape + own[0].shape)
                for own in zip(*rows, strict=True)
            ]
            return _packed(sources, found, unconnected_gradients, target.shape)

    @unconverted
    def batch_jacobian(self, target: Any, source: Any, *_: Any, **options: Any) -> Any:
        with self._using():
            rows = [self._mark([target], [unit], [source])[0] for unit in _units(target, 1)]
            shape = target.shape + source.shape[1:]
            if rows[0] is None:
                return tf.zeros(shape, target.dtype)
            return tf.reshape(tf.stack(rows, 1), shape)

    def _is_recording(self) -> bool:
        return bool(self._spans) and self._spans[-1][1] == math.inf

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        """A gradient is taken in the tape's own graph, even if a branch asks for it."""
        if self._is_spent or not self._spans:
            raise RuntimeError(
                "a GradientTape gives one set of gradients, after its `with` block has begun. "
                "For more, make it with persistent=True"
            )
        if not self._is_persistent:
            self.__exit__()
            self._is_spent = True
        with self._graph.as_default():
            yield

    def _own(self, value: Any) -> Any:
        """A tf.Variable, or a tensor of the tape's graph."""
        value = value.value if isinstance(value, keras.Variable) else value
        return value if isinstance(value, tf.Variable) else self._tensor(value)

    def _tensor(self, value: Any) -> Any:
        return self._graph.capture(tf.convert_to_tensor(value))

    def _tensors(self, values: Sequence[Any]) -> list[Any]:
        """With its handle for each variable, unless the graph does not use it."""
        handles = {id(outer): inner for outer, inner in self._graph.captures}
        found = [handles.get(id(v.handle)) if isinstance(v, tf.Variable) else v for v in values]
        return [tensor for tensor in found if tensor is not None]

    def _accessed(self) -> list[Any]:
        accessed = internals.accessed_variables(self._graph) if self._watches_variables else []
        return [variable for variable in accessed if variable.trainable]

    def _recorded(self) -> tuple[list[Any], dict[Any, int]]:
        """The ops that ran in the tape's blocks on a watched tensor, and when each was watched.

        The results of those ops are watched too.
        """
        since = {t.ref(): time for v, time in reversed(self._watched) for t in self._tensors([v])}
        since.update({handle.ref(): 0 for handle in self._tensors(self._accessed())})
        found = []
        for op in self._graph.get_operations():
            time = internals.creation_order(op)
            if any(start < time <= end for start, end in self._spans) and any(
                is_differentiable(t) and since.get(t.ref(), time) < time for t in op.inputs
            ):
                found.append(op)
                since.update({tensor.ref(): time for tensor in op.outputs})
        return found, since

    def _mark(self, targets: list[Any], cotangents: list[Any], sources: list[Any]) -> list[Any]:
        """A gradient for each source, or None if the tape recorded no way to it."""
        targets, sources = list(map(self._tensor, targets)), list(map(self._own, sources))
        recorded, watched = self._recorded()
        starts = [tensor for tensor in self._tensors(sources) if tensor.ref() in watched]
        paths = find_paths(self._graph, recorded, starts, targets)
        ends = [[t for t in self._tensors([s]) if t.ref() in paths.tensors] for s in sources]
        connected = [source for source, end in zip(sources, ends, strict=True) if end]
        if not connected:
            return [None] * len(sources)
        pairs = [
            (y, g) for y, g in zip(targets, cotangents, strict=True) if y.ref() in paths.tensors
        ]
        targets = [y for y, _ in pairs]
        cotangents = [
            tf.ones_like(y) if g is None else tf.broadcast_to(tf.cast(g, y.dtype), tf.shape(y))
            for y, g in pairs
        ]
        with self._graph.gradient_override_map({MARKER: "GloveboxTapeGradient"}):
            outputs = tf.raw_ops.PyFuncStateless(
                input=[*targets, *cotangents],
                token="gradient",
                Tout=[source.dtype for source in connected],
                name="gradient",
            )
        for output, source in zip(outputs, connected, strict=True):
            output.set_shape(source.shape)
        sparse = [end[0].dtype == tf.resource and paths.is_lookup(end[0]) for end in ends if end]
        GradientCall(outputs[0].op, targets, cotangents, connected, paths, sparse).register()
        remaining = iter(outputs)
        return [next(remaining) if end else None for end in ends]


def _packed(sources: Any, found: list[Any], unconnected: Any, axes: Sequence[int] = ()) -> Any:
    if tf.UnconnectedGradients(unconnected) == tf.UnconnectedGradients.ZERO:
        found = [
            tf.zeros([*axes, *source.shape], source.dtype) if gradient is None else gradient
            for gradient, source in zip(found, tf.nest.flatten(sources), strict=True)
        ]
    return tf.nest.pack_sequence_as(sources, found)


def _units(target: Any, batch_axes: int) -> Any:
    """A cotangent for each row of a Jacobian."""
    shape = target.shape[batch_axes:]
    if (count := shape.num_elements()) is None or count > _MAX_JACOBIAN_ROWS:
        raise UnsupportedError(
            f"a Jacobian takes a backward pass for each of its target's {shape} values, and at "
            f"most {_MAX_JACOBIAN_ROWS} can run. Use tape.gradient, with output_gradients if you "
            "need a product with the Jacobian"
        )
    return np.eye(count, dtype=np.float32).reshape(count, *shape)
