"""TensorFlow's tensors as operands of Secrets, and Secrets as tensors on a gradient tape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.core.autodiff import full, on_paths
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
    with_gradient,
)
from glovebox.core.types import INT64, Array, TensorType
from glovebox.core.widening import widen
from glovebox.errors import ShapeError, UnsupportedError
from glovebox.tensorflow import internals
from glovebox.tensorflow.round_trip import (
    Signature,
    call_python,
    refuse_unsupported_modes,
    round_trip,
)
from glovebox.tensorflow.trained import trained_values
from glovebox.tensorflow.variables import TensorFlowVariable


class TensorFlowFrontEnd:
    """TensorFlow's implementation of the `FrontEnd` protocol, which documents each method."""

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
        if (variable := TensorFlowVariable.known(value)) is not None:
            return self.capture_variables([variable])[0]
        tensor = tf.convert_to_tensor(value)
        if tensor.shape.rank is None:
            raise ShapeError("this tensor's rank is unknown; give it one with tf.ensure_shape")
        if tensor.dtype == tf.bfloat16:
            tensor = tf.cast(tensor, tf.float32)
        dtype = widen(tensor.dtype.as_numpy_dtype)
        secret = record(Foreign(tf.cast(tensor, dtype)), (), TensorType(tuple(tensor.shape), dtype))
        if (mask := internals.tensor_mask(value)) is not None:
            set_keras_mask(secret, self.capture(mask))
        return secret

    def capture_variables(
        self, variables: Sequence[TensorFlowVariable], inputs: Sequence[Secret] = ()
    ) -> list[Secret]:
        """Their newest values, for use with `inputs`. A tape's gradients reach the variables."""
        runtime = next(filter(None, (node_of(secret).runtime for secret in inputs)), None)
        trained = trained_values(variables, runtime, inputs)
        plain = [self.capture(variable.tensor()) for variable in variables]
        return [
            with_gradient(trained[variable], lambda g, _: [g], (x,)) if variable in trained else x
            for variable, x in zip(variables, plain, strict=True)
        ]

    def sizes(self, value: Any) -> Any:
        tensor = tf.convert_to_tensor(value)
        known = internals.try_evaluate_constant(tensor) if tf.is_symbolic_tensor(tensor) else tensor
        if known is not None:
            return np.asarray(known).tolist()
        if not tensor.dtype.is_integer or not tensor.shape.is_fully_defined():
            raise ShapeError("sizes and axes must be integers, and a known number of them")
        if tensor.shape.rank == 1:
            partial_shape, (length,) = internals.constant_value_as_shape(tensor), tensor.shape
            sizes = list(partial_shape) if partial_shape.rank == length else [None] * length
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
        tensors = self._to_tensors(runtime, [*secrets, *masks]) if secrets else []
        plain_masks = iter(tensors[len(secrets) :])
        for secret, tensor in zip(secrets, tensors, strict=False):
            if keras_mask(secret) is not None:
                internals.set_tensor_mask(tensor, next(plain_masks))
        return tensors[: len(secrets)]

    def apply(
        self,
        compute: Callable[..., list[Array]],
        input_grads: Callable[..., list[Secret | None]],
        inputs: list[Secret],
        types: list[TensorType],
    ) -> list[Any]:
        tensors = [
            node_of(x).op.tensor
            if isinstance(node_of(x).op, Foreign)
            else self._to_tensors(None, [x])[0]
            for x in inputs
        ]
        refuse_unsupported_modes(tensors)
        values = call_python(compute, list(map(tf.stop_gradient, tensors)), types)
        return _with_custom_gradient(values, input_grads, tensors)

    def _to_tensors(self, runtime: Runtime | None, secrets: list[Secret]) -> list[Any]:
        if tf.executing_eagerly() and not internals.could_possibly_record():
            values = runtime.values(secrets) if runtime else _evaluate_locally(secrets, self)
            return list(map(tf.convert_to_tensor, values))
        nodes = ancestors([node_of(s) for s in secrets], lambda n: n.inputs if n.foreign else ())
        leaves = [node for node in nodes if isinstance(node.op, Foreign)]

        def build(signature: Signature) -> tuple[list[Secret], list[Secret]]:
            inputs, known = [], dict[Node, Any]()
            for node, actual in zip(leaves, signature, strict=True):
                type = node.type if isinstance(actual, int) else TensorType(actual, node.type.dtype)
                inputs.append(placeholder(type) if node.pending else Secret(node))
                known[node] = actual if isinstance(actual, int) else inputs[-1]
            return inputs, resolve(secrets, known)

        differentiable = set(on_paths([node_of(secret) for secret in secrets], set(leaves)))
        return round_trip(
            runtime,
            build,
            [node.op.tensor for node in leaves],
            [type_of(secret) for secret in secrets],
            [index for index, node in enumerate(leaves) if node in differentiable],
            {index for index, node in enumerate(leaves) if node.op.is_size},
        )


def _evaluate_locally(secrets: Sequence[Secret], front_end: TensorFlowFrontEnd) -> list[Array]:
    """Compute Secrets that depend on no enclave, such as the next state of a dropout seed."""
    program, sources = lower(secrets)
    values = [front_end.value(s.op.tensor) if isinstance(s, Node) else s for s in sources]
    return interpret(program, values)


def _with_custom_gradient(
    values: list[Any], input_grads: Callable[..., Any], tensors: Sequence[Any]
) -> list[Any]:
    """`values` as differentiable functions of `tensors`. The backward pass reuses the values."""

    def output(index: int) -> Any:
        def forward(*inputs: Any) -> Any:
            def backward(cotangent: Any) -> list[Any]:
                # Wrapped again, so that a second derivative sees that they depend on the inputs.
                outputs = _with_custom_gradient(values, input_grads, inputs)
                g, ys, xs = tree.map_leaves(FRONT_END.capture, (cotangent, outputs, inputs))

                def dense(g: Secret, ys: Any, xs: Any) -> list[Secret]:
                    pairs = zip(input_grads(index, g, ys, xs), xs, strict=True)
                    return [full(type_of(x), 0) if s is None else s for s, x in pairs]

                if any(node_of(secret).pending for secret in (g, *ys, *xs)):
                    found = defer(dense, (g, ys, xs), {}, [type_of(x) for x in xs])
                else:
                    found = dense(g, ys, xs)
                return FRONT_END._to_tensors(None, found)

            return tf.identity(values[index]), backward

        return tf.custom_gradient(forward)(*map(tf.identity, tensors))

    return list(map(output, range(len(values))))


FRONT_END = TensorFlowFrontEnd()
