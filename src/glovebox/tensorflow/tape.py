"""TensorFlow's tensors as operands, and `decrypt` as one differentiable TensorFlow op.

The gradient of decrypt is encrypt, and the gradient of encrypt is decrypt: the backward pass is
another `decrypt`, of the Secrets that autodiff gives, so it differentiates again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.eager.record import could_possibly_record, should_record_backprop
from tensorflow.python.framework.tensor_util import constant_value_as_shape, try_evaluate_constant
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.core.autodiff import full, on_paths, vjp
from glovebox.core.graph import Foreign, Node, ancestors
from glovebox.core.lower import interpret, lower
from glovebox.core.pending import defer, resolve
from glovebox.core.secret import (
    Secret,
    keras_mask,
    node_of,
    placeholder,
    record,
    set_keras_mask,
    type_of,
)
from glovebox.core.types import INT64, Array, Shape, TensorType, widen
from glovebox.errors import ShapeError, UnsupportedError

_CACHED_SHAPES = 16

# Each input's real shape, or its value if it serves as a size.
Signature = tuple[Shape | int, ...]
# Gives the Secrets that stand for the inputs, and the outputs.
Builder = Callable[[Signature], tuple[list[Secret], list[Secret]]]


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
        secret = record(Foreign(tf.cast(tensor, dtype)), (), TensorType(tuple(tensor.shape), dtype))
        if (mask := getattr(value, "_keras_mask", None)) is not None:
            set_keras_mask(secret, self.capture(mask))
        return secret

    def sizes(self, value: Any) -> Any:
        tensor = tf.convert_to_tensor(value)
        known = try_evaluate_constant(tensor) if tf.is_symbolic_tensor(tensor) else tensor
        if known is not None:
            return np.asarray(known).tolist()
        if not tensor.dtype.is_integer or not tensor.shape.is_fully_defined():
            raise ShapeError("sizes and axes must be integers, and a known number of them")
        if tensor.shape.rank == 1:
            partly, (length,) = constant_value_as_shape(tensor), tensor.shape
            sizes = list(partly) if partly.rank == length else [None] * length
            return [self.sizes(tensor[i]) if size is None else size for i, size in enumerate(sizes)]
        if tensor.shape.rank:
            return list(map(self.sizes, tf.unstack(tensor)))
        return record(Foreign(tf.cast(tensor, tf.int64), is_size=True), (), TensorType((), INT64))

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

    def release(self, runtime: Runtime | None, secrets: list[Secret]) -> list[Any]:
        masks = [mask for mask in map(keras_mask, secrets) if mask is not None]
        tensors = self._release(runtime, [*secrets, *masks]) if secrets else []
        plain_masks = iter(tensors[len(secrets) :])
        for secret, tensor in zip(secrets, tensors, strict=False):
            if keras_mask(secret) is not None:
                tensor._keras_mask = next(plain_masks)
        return tensors[: len(secrets)]

    def apply(
        self,
        compute: Callable[..., list[Array]],
        shares: Callable[..., list[Secret | None]],
        inputs: list[Secret],
        types: list[TensorType],
    ) -> list[Any]:
        tensors = [
            node_of(x).op.tensor
            if isinstance(node_of(x).op, Foreign)
            else self._release(None, [x])[0]
            for x in inputs
        ]
        _refuse_what_cannot_follow(tensors)
        values = _in_python(compute, list(map(tf.stop_gradient, tensors)), types)
        return _attach(values, shares, tensors)

    def _release(self, runtime: Runtime | None, secrets: list[Secret]) -> list[Any]:
        if tf.executing_eagerly() and not could_possibly_record():
            values = runtime.values(secrets) if runtime else _locally(secrets, self)
            return list(map(tf.convert_to_tensor, values))
        nodes = ancestors([node_of(s) for s in secrets], lambda n: n.inputs if n.foreign else ())
        leaves = [node for node in nodes if isinstance(node.op, Foreign)]

        def build(signature: Signature) -> tuple[list[Secret], list[Secret]]:
            inputs, known = [], dict[Node, Any]()
            for node, real in zip(leaves, signature, strict=True):
                type = node.type if isinstance(real, int) else TensorType(real, node.type.dtype)
                inputs.append(placeholder(type) if node.pending else Secret(node))
                known[node] = real if isinstance(real, int) else inputs[-1]
            return inputs, resolve(secrets, known)

        reached = set(on_paths([node_of(secret) for secret in secrets], set(leaves)))
        return _crossing(
            runtime,
            build,
            [node.op.tensor for node in leaves],
            [type_of(secret) for secret in secrets],
            [place for place, node in enumerate(leaves) if node in reached],
            {place for place, node in enumerate(leaves) if node.op.is_size},
        )


def _locally(secrets: Sequence[Secret], front: TensorFlow) -> list[Array]:
    """Secrets that no enclave has a part in, such as the next state of a dropout seed."""
    program, sources = lower(secrets)
    values = [front.value(s.op.tensor) if isinstance(s, Node) else s for s in sources]
    return interpret(program, values)


def _refuse_what_cannot_follow(tensors: list[Any]) -> None:
    if pack_tangents(tensors).tangents:
        raise UnsupportedError("forward-mode differentiation is not supported; use tf.GradientTape")
    if not tf.executing_eagerly() and GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        raise UnsupportedError(
            "XLA cannot compile a call into Glovebox. Pass jit_compile=False to tf.function "
            "or to model.compile: Keras turns XLA on by itself when it sees a GPU"
        )


def _in_python(run: Callable[..., list[Array]], inputs: Any, types: list[TensorType]) -> list[Any]:
    if tf.executing_eagerly():
        return list(map(tf.convert_to_tensor, run(*map(np.asarray, inputs))))
    outputs = tf.numpy_function(run, inputs, [type.dtype for type in types], name="glovebox")
    for output, type in zip(outputs, types, strict=True):
        output.set_shape(type.shape)
    return list(outputs)


def _attach(values: list[Any], shares: Callable[..., Any], tensors: Sequence[Any]) -> list[Any]:
    """`values` as differentiable functions of `tensors`. The backward pass reuses the values."""

    def output(index: int) -> Any:
        def forward(*inputs: Any) -> Any:
            def backward(cotangent: Any) -> list[Any]:
                # Attached again, so that a second derivative sees that they depend on the inputs.
                outputs = _attach(values, shares, inputs)
                g, ys, xs = tree.map_leaves(FRONT_END.capture, (cotangent, outputs, inputs))

                def dense(g: Secret, ys: Any, xs: Any) -> list[Secret]:
                    pairs = zip(shares(index, g, ys, xs), xs, strict=True)
                    return [full(type_of(x), 0) if s is None else s for s, x in pairs]

                if any(node_of(secret).pending for secret in (g, *ys, *xs)):
                    found = defer(dense, (g, ys, xs), {}, [type_of(x) for x in xs])
                else:
                    found = dense(g, ys, xs)
                return FRONT_END._release(None, found)

            return tf.identity(values[index]), backward

        return tf.custom_gradient(forward)(*map(tf.identity, tensors))

    return list(map(output, range(len(values))))


def _crossing(
    runtime: Runtime | None,
    build: Builder,
    tensors: list[Any],
    types: list[TensorType],
    live: list[int],
    sizes: set[int],
) -> list[Any]:
    """One TensorFlow op that runs a program on `tensors`. Those at `live` get gradients."""
    _refuse_what_cannot_follow([tensors[place] for place in live])
    if tf.executing_eagerly():
        # Each gradient is a release. A graph may be differentiated later, so there all are kept.
        live = [place for place in live if should_record_backprop([tensors[place]])]
    build = functools.lru_cache(_CACHED_SHAPES)(build)

    @functools.lru_cache(_CACHED_SHAPES)
    def compiled(signature: Signature) -> tuple[Any, ...]:
        inputs, outputs = build(signature)
        program, sources = lower(outputs, inputs)
        return program, sources[len(inputs) :]

    def run(*values: Any) -> list[Array]:
        arrays = list(map(np.asarray, values))
        program, rest = compiled(
            tuple(int(a) if place in sizes else a.shape for place, a in enumerate(arrays))
        )
        if runtime is None:
            return interpret(program, arrays + rest)
        results: list[Array] = runtime.session.run(program, arrays + rest, [None] * len(types))
        return results

    floats = [place for place, type in enumerate(types) if type.dtype.kind == "f"]

    def build_backward(signature: Signature) -> tuple[list[Secret], list[Secret]]:
        inputs, outputs = build(signature[: len(tensors)])
        seeds = [placeholder(type_of(outputs[place])) for place in floats]
        sources = [inputs[place] for place in live]
        shares = vjp([outputs[place] for place in floats], sources, seeds)
        pairs = zip(sources, shares, strict=True)
        return inputs + seeds, [full(type_of(x), 0) if g is None else g for x, g in pairs]

    def forward(*inputs: Any) -> Any:
        outputs = _in_python(run, inputs, types)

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
                zip(
                    live,
                    _crossing(runtime, build_backward, given, wanted, further, sizes),
                    strict=True,
                )
            )
            return [shares.get(place) for place in range(len(inputs))]

        return outputs, backward

    if not live:
        return [tf.stop_gradient(output) for output in forward(*tensors)[0]]
    # The identities bring an outer graph's tensors into this one, where `backward` can use them.
    return list(tf.custom_gradient(forward)(*map(tf.identity, tensors)))


FRONT_END = TensorFlow()
