"""Applies a matrix op to whatever it is given: arrays, a framework's tensors or Secrets."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from glovebox.core import tree
from glovebox.core.op import OPS
from glovebox.core.pending import defer
from glovebox.core.registry import FrontEnd, front_end_of, opaque
from glovebox.core.secret import (
    Secret,
    as_secret,
    is_lazy,
    node_of,
    snapshot,
    type_of,
    with_gradient,
)
from glovebox.core.types import FLOAT32, FLOAT64, Array
from glovebox.errors import UnsupportedError
from glovebox.primitives.matrix import MatrixPrimitive, unpack

# An array of another dtype is converted first.
_FLOATS = FLOAT32, FLOAT64


def call(op: MatrixPrimitive, *inputs: Any) -> Any:
    """One output is returned bare, several as a tuple."""
    lazy = [leaf for x in inputs if is_lazy(x) for leaf in tree.leaves(x)]
    if any(isinstance(leaf, Secret) for leaf in lazy):
        outputs: Sequence[Any] = _on_secrets(op, list(map(as_secret, inputs)))
    elif front := next(filter(None, map(front_end_of, lazy)), None):
        outputs = _on_tensors(op, front, list(map(as_secret, inputs)))
    else:
        outputs = _on_arrays(op, *inputs)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@opaque
def _on_arrays(op: MatrixPrimitive, *inputs: Any) -> list[Array]:
    arrays = [x if type(x) is np.ndarray and x.dtype in _FLOATS else snapshot(x) for x in inputs]
    batch, types = op.output_types(arrays)
    outputs = [np.empty(*type) for type in types]
    op.run(batch, arrays, outputs)
    return outputs


def _on_tensors(op: MatrixPrimitive, front: FrontEnd, inputs: list[Secret]) -> list[Any]:
    types = [type_of(y) for y in _on_secrets(op, inputs)]
    compute, input_grads = (functools.partial(rule, op) for rule in (_on_arrays, _input_grads))
    return front.apply(compute, input_grads, inputs, types)


def _on_secrets(op: MatrixPrimitive, inputs: list[Secret]) -> list[Secret]:
    if OPS.get(op.name) is not type(op) and any(node_of(x).runtime for x in inputs):
        raise UnsupportedError(
            f"the enclave runs no code of the host's, so {op.name} cannot take "
            "Secrets; compose it from gb.* and gb.linalg.*"
        )
    if any(node_of(x).pending for x in inputs):
        return list(defer(_on_secrets, (op, inputs), {}))
    dtype = op.output_types(inputs)[1][0].dtype
    inputs = [x.astype(dtype) for x in inputs]
    return _outputs(op, op(*inputs), inputs)


def _outputs(op: MatrixPrimitive, packed: Secret, inputs: Sequence[Secret]) -> list[Secret]:
    """Each has a gradient rule of its own, so that an unused one costs nothing."""

    def rule(index: int, g: Secret, packed: Secret, *inputs: Secret) -> list[Secret | None]:
        return [None, *_input_grads(op, index, g, _outputs(op, packed, inputs), inputs)]

    return [
        with_gradient(part, functools.partial(rule, index), (packed, *inputs))
        for index, part in enumerate(unpack(packed, op.output_types(inputs)[1]))
    ]


@opaque
def _input_grads(
    op: MatrixPrimitive, index: int, g: Secret, outputs: Sequence[Secret], inputs: Sequence[Secret]
) -> list[Secret | None]:
    """The inputs' gradients, from the cotangent of one output."""
    cotangents = [g if place == index else None for place in range(len(outputs))]
    return op.input_grads(cotangents, outputs, inputs)
