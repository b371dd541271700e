"""TensorFlow's tensors as operands, and `decrypt` as one differentiable TensorFlow op.

The gradient of decrypt is encrypt, and the gradient of encrypt is decrypt: the backward pass is
another `decrypt`, of the Secrets that autodiff gives, so it differentiates again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record, should_record_backprop
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from glovebox.core.autodiff import full, on_paths, vjp
from glovebox.core.graph import Foreign, Node, ancestors
from glovebox.core.lower import interpret, lower
from glovebox.core.pending import resolve
from glovebox.core.secret import Secret, placeholder, record
from glovebox.core.types import Array, Shape, TensorType, widen
from glovebox.errors import ShapeError, UnsupportedError

_CACHED_SHAPES = 16

# Given the real shapes of the inputs: the Secrets that stand for the inputs, and the outputs.
Builder = Callable[[tuple[Shape, ...]], tuple[list[Secret], list[Secret]]]


class TensorFlow:
    def owns(self, value: object) -> bool:
        # A Keras variable is no tf.Variable, but converts itself to a tensor.
        return isinstance(value, tf.Tensor | tf.Variable | tf.IndexedSlices) or hasattr(
            type(value), "__tf_tensor__"
        )

    def capture(self, value: Any) -> Secret:
        if type(value).__name__ == "KerasTensor":
            raise UnsupportedError(
                "a symbolic KerasTensor has no value. Put the secret part in a layer's `call`"
            )
        tensor = tf.convert_to_tensor(value)
        if tensor.shape.rank is None:
            raise ShapeError("this tensor's rank is unknown; give it one with tf.ensure_shape")
        if tensor.dtype == tf.bfloat16:
            tensor = tf.cast(tensor, tf.float32)
        dtype = widen(tensor.dtype.as_numpy_dtype)
        return record(Foreign(tf.cast(tensor, dtype)), (), TensorType(tuple(tensor.shape), dtype))

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def step_seed(self, seed: int | None) -> Any:
        return tf.random.uniform([2], maxval=2**62, dtype=tf.int64, seed=seed)

    def value(self, tensor: Any) -> Array:
        if tf.is_symbolic_tensor(tensor):
            raise UnsupportedError(
                "this Secret was made inside a tf.function and has no value outside it; "
                "decrypt it in the same function"
            )
        return np.asarray(tensor)

    def release(self, box: Any, secrets: list[Secret]) -> list[Any]:
        if not secrets:
            return []
        if tf.executing_eagerly() and not could_possibly_record():
            values = box._evaluate(secrets, keep=False) if box else _locally(secrets, self)
            return list(map(tf.convert_to_tensor, values))
        nodes = ancestors([s._node for s in secrets], lambda n: n.inputs if n.foreign else ())
        leaves = [node for node in nodes if isinstance(node.op, Foreign)]

        def build(shapes: tuple[Shape, ...]) -> tuple[list[Secret], list[Secret]]:
            inputs = [
                placeholder(TensorType(shape, node.type.dtype)) if node.pending else Secret(node)
                for node, shape in zip(leaves, shapes, strict=True)
            ]
            return inputs, resolve(secrets, dict(zip(leaves, inputs, strict=True)))

        reached = set(on_paths([secret._node for secret in secrets], set(leaves)))
        return _crossing(
            box,
            build,
            [node.op.tensor for node in leaves],
            [secret._node.type for secret in secrets],
            [place for place, node in enumerate(leaves) if node in reached],
        )


def _locally(secrets: Sequence[Secret], front: TensorFlow) -> list[Array]:
    """Secrets that no enclave has a part in, such as the next state of a dropout seed."""
    program, sources = lower(secrets)
    values = [front.value(s.op.tensor) if isinstance(s, Node) else s for s in sources]
    return interpret(program, values)


def _crossing(
    box: Any, build: Builder, tensors: list[Any], types: list[TensorType], live: list[int]
) -> list[Any]:
    """One TensorFlow op that runs a program on `tensors`. Those at `live` get gradients."""
    if tf.executing_eagerly():
        # Each gradient is a release. A graph may be differentiated later, so there all are kept.
        live = [place for place in live if should_record_backprop([tensors[place]])]
    elif GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        raise UnsupportedError(
            "XLA cannot compile a crossing to the enclave. Pass jit_compile=False to tf.function "
            "or to model.compile: Keras turns XLA on by itself when it sees a GPU"
        )
    build = functools.lru_cache(_CACHED_SHAPES)(build)

    @functools.lru_cache(_CACHED_SHAPES)
    def compiled(shapes: tuple[Shape, ...]) -> tuple[Any, ...]:
        inputs, outputs = build(shapes)
        program, sources = lower(outputs, inputs)
        return program, sources[len(inputs) :]

    def run(*values: Any) -> list[Array]:
        arrays = list(map(np.asarray, values))
        program, rest = compiled(tuple(array.shape for array in arrays))
        if box is None:
            return interpret(program, arrays + rest)
        results: list[Array] = box._session.run(program, arrays + rest, [None] * len(types))
        return results

    floats = [place for place, type in enumerate(types) if type.dtype.kind == "f"]

    def build_backward(shapes: tuple[Shape, ...]) -> tuple[list[Secret], list[Secret]]:
        inputs, outputs = build(shapes[: len(tensors)])
        seeds = [placeholder(outputs[place]._node.type) for place in floats]
        sources = [inputs[place] for place in live]
        shares = vjp([outputs[place] for place in floats], sources, seeds)
        pairs = zip(sources, shares, strict=True)
        return inputs + seeds, [full(x._node.type, 0) if g is None else g for x, g in pairs]

    def forward(*inputs: Any) -> Any:
        if tf.executing_eagerly():
            outputs = list(map(tf.convert_to_tensor, run(*inputs)))
        else:
            outputs = tf.numpy_function(run, inputs, [type.dtype for type in types], name="decrypt")
            for output, type in zip(outputs, types, strict=True):
                output.set_shape(type.shape)

        def backward(*cotangents: Any) -> list[Any]:
            seeds = [
                tf.zeros_like(outputs[place])
                if cotangents[place] is None
                else tf.convert_to_tensor(cotangents[place])
                for place in floats
            ]
            given = [*inputs, *seeds]
            wanted = [
                TensorType(tuple(inputs[p].shape), widen(inputs[p].dtype.as_numpy_dtype))
                for p in live
            ]
            further = [*live, *range(len(inputs), len(given))]
            shares = dict(
                zip(live, _crossing(box, build_backward, given, wanted, further), strict=True)
            )
            return [shares.get(place) for place in range(len(inputs))]

        return outputs, backward

    if not live:
        return [tf.stop_gradient(output) for output in forward(*tensors)[0]]
    # The identities bring an outer graph's tensors into this one, where `backward` can use them.
    return list(tf.custom_gradient(forward)(*map(tf.identity, tensors)))


FRONT_END = TensorFlow()
