"""A round trip to the enclave as one differentiable TensorFlow op.

The gradient of decrypt is encrypt, and the gradient of encrypt is decrypt. So the backward pass is
another round trip, for the Secrets that autodiff gives, and it can be differentiated again.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from glovebox.client.runtime import Runtime
from glovebox.core.autodiff import full, vjp
from glovebox.core.lower import interpret, lower
from glovebox.core.secret import Secret, placeholder, type_of
from glovebox.core.types import Array, Shape, TensorType
from glovebox.core.widening import widen
from glovebox.errors import UnsupportedError
from glovebox.tensorflow import internals

_CACHED_SHAPES = 16

# Each input's shape at run time, or its value if it serves as a size.
Signature = tuple[Shape | int, ...]
# Traces the program for one signature. Returns the Secrets of its inputs, and of its outputs.
Builder = Callable[[Signature], tuple[list[Secret], list[Secret]]]


def round_trip(
    runtime: Runtime | None,
    build: Builder,
    tensors: list[Any],
    types: list[TensorType],
    needs_grad: list[int],
    size_inputs: set[int],
) -> list[Any]:
    """One TensorFlow op that runs a program on `tensors`, and returns tensors of `types`.

    `needs_grad` and `size_inputs` are indices into `tensors`: of those that get gradients, and of
    those whose values serve as sizes. Without a `runtime`, the program runs in this process.
    """
    refuse_unsupported_modes([tensors[index] for index in needs_grad])
    if tf.executing_eagerly():
        # Each gradient is a release, so compute only those that a tape watches. In a graph all are
        # kept, since it may be differentiated later.
        needs_grad = [
            index for index in needs_grad if internals.should_record_backprop([tensors[index]])
        ]
    build = functools.lru_cache(_CACHED_SHAPES)(build)

    @functools.lru_cache(_CACHED_SHAPES)
    def compiled(signature: Signature) -> tuple[Any, ...]:
        inputs, outputs = build(signature)
        program, sources = lower(outputs, inputs)
        return program, sources[len(inputs) :]

    def run(*values: Any) -> list[Array]:
        arrays = list(map(np.asarray, values))
        program, rest = compiled(
            tuple(int(a) if index in size_inputs else a.shape for index, a in enumerate(arrays))
        )
        if runtime is None:
            return interpret(program, arrays + rest)
        results: list[Array] = runtime.session.run(program, arrays + rest, [None] * len(types))
        return results

    float_outputs = [index for index, type in enumerate(types) if type.dtype.kind == "f"]

    def build_backward(signature: Signature) -> tuple[list[Secret], list[Secret]]:
        inputs, outputs = build(signature[: len(tensors)])
        output_grads = [placeholder(type_of(outputs[index])) for index in float_outputs]
        sources = [inputs[index] for index in needs_grad]
        input_grads = vjp([outputs[index] for index in float_outputs], sources, output_grads)
        pairs = zip(sources, input_grads, strict=True)
        return inputs + output_grads, [full(type_of(x), 0) if g is None else g for x, g in pairs]

    def forward(*inputs: Any) -> Any:
        outputs = call_python(run, inputs, types)

        def backward(*cotangents: Any) -> list[Any]:
            output_grads = [
                tf.zeros_like(outputs[index])
                if cotangents[index] is None
                else tf.convert_to_tensor(cotangents[index])
                for index in float_outputs
            ]
            given = [*inputs, *output_grads]
            grad_types = [
                TensorType(tuple(inputs[p].shape), widen(inputs[p].dtype.as_numpy_dtype))
                for p in needs_grad
            ]
            next_needs_grad = [*needs_grad, *range(len(inputs), len(given))]
            grads = round_trip(
                runtime, build_backward, given, grad_types, next_needs_grad, size_inputs
            )
            input_grads = dict(zip(needs_grad, grads, strict=True))
            return [input_grads.get(index) for index in range(len(inputs))]

        return outputs, backward

    if not needs_grad:
        return [tf.stop_gradient(output) for output in forward(*tensors)[0]]
    # The identities bring an outer graph's tensors into this one, where `backward` can use them.
    return list(tf.custom_gradient(forward)(*map(tf.identity, tensors)))


def refuse_unsupported_modes(tensors: list[Any]) -> None:
    """Forward-mode differentiation and XLA cannot follow a call into Python."""
    if internals.has_tangents(tensors):
        raise UnsupportedError("forward-mode differentiation is not supported; use tf.GradientTape")
    if internals.in_xla_context():
        raise UnsupportedError(
            "XLA cannot compile a call into Glovebox. Pass jit_compile=False to tf.function "
            "or to model.compile: Keras turns XLA on by itself when it sees a GPU"
        )


def call_python(run: Callable[..., list[Array]], inputs: Any, types: list[TensorType]) -> list[Any]:
    """`run(*inputs)` on NumPy arrays: at once if eager, or else as an op of the graph."""
    if tf.executing_eagerly():
        return list(map(tf.convert_to_tensor, run(*map(np.asarray, inputs))))
    outputs = tf.numpy_function(run, inputs, [type.dtype for type in types], name="glovebox")
    for output, type in zip(outputs, types, strict=True):
        output.set_shape(type.shape)
    return list(outputs)
