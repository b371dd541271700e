"""Finds the ops of a traced graph through which a GradientTape carries a gradient."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from glovebox.errors import UnsupportedError
from glovebox.tensorflow import internals

# The op that stands for a call of `tape.gradient`. TensorFlow never runs it.
MARKER = "PyFuncStateless"
_COLLECTION = "glovebox.gradients"
# TensorFlow registers a gradient for these, but it is None.
_STEP_FUNCTIONS = {"Ceil", "Floor", "Rint", "Round"}
# The gradients of these do not depend on their inputs' values.
_LINEAR = {"Add", "AddN", "AddV2", "BiasAdd", "Identity", "Mean", "Neg", "Reshape", "Sub", "Sum"}

# Sets of tensors hold their `ref()`, as a tensor cannot be hashed.
Tensors = set[Any]


@dataclass
class GradientPaths:
    """The way from a gradient's sources to its targets."""

    ops: list[Any]
    # The tensors on the way, with the sources and targets that are connected.
    tensors: Tensors
    # Inputs of the ops that depend on a source in a way that the tape did not record.
    cuts: Tensors

    def is_lookup(self, tensor: Any) -> bool:
        """Whether only lookups of rows use this tensor or variable handle."""
        own = set(self.ops)
        users = [op for op in tensor.consumers() if op in own]
        return bool(users) and all(
            self.is_lookup(op.outputs[0])
            if op.type in ("Identity", "ReadVariableOp")
            else _gathers_rows(op)
            for op in users
        )


@dataclass
class GradientCall:
    """A call of `tape.gradient`. Its `op` has an output for each source, a tensor or a variable."""

    op: Any
    targets: list[Any]
    cotangents: list[Any]
    sources: list[Any]
    paths: GradientPaths
    # For each source: whether it is an embedding, of which only some rows have a gradient.
    sparse: list[bool]

    def register(self) -> None:
        self.op.graph.add_to_collection(_COLLECTION, self)

    def operands(self) -> list[Any]:
        """The tensors that the gradients are a function of."""
        curved = [op for op in self.paths.ops if op.type not in _LINEAR]
        return [*self.cotangents, *(tensor for op in curved for tensor in op.inputs)]


def gradient_calls(graph: Any) -> dict[Any, GradientCall]:
    """By their ops."""
    return {call.op: call for call in graph.get_collection(_COLLECTION) if call.op.graph is graph}


def is_differentiable(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype in (tf.resource, tf.variant))


def find_paths(
    graph: Any, recorded: Iterable[Any], sources: Sequence[Any], targets: Sequence[Any]
) -> GradientPaths:
    """`recorded` has the tape's ops, oldest first. A variable's handle stands for it."""
    calls = gradient_calls(graph)

    def operands(op: Any) -> Tensors:
        tensors = calls[op].operands() if op in calls else op.inputs
        return {tensor.ref() for tensor in tensors if is_differentiable(tensor)}

    def results(op: Any) -> Tensors:
        return {tensor.ref() for tensor in op.outputs if is_differentiable(tensor)}

    def downstream(start: Tensors, ops: Iterable[Any]) -> tuple[Tensors, list[Any]]:
        found, passed = set(start), []
        for op in ops:
            if not found.isdisjoint(operands(op)):
                found |= results(op)
                passed.append(op)
        return found, passed

    start = {source.ref() for source in sources if is_differentiable(source)}
    live, candidates = downstream(start, filter(_has_gradient, recorded))
    tensors, ops, others = live & {target.ref() for target in targets}, [], set[Any]()
    for op in reversed(candidates):
        if not tensors.isdisjoint(results(op)):
            ops.append(op)
            tensors |= operands(op) & live
            others |= operands(op) - live

    # What enters a branch or a loop's body may depend on a source too.
    is_nested = graph.outer_graph.building_function
    entering = [t for t in graph.inputs if is_nested and t.dtype != tf.resource]
    dependent, _ = downstream(start | {t.ref() for t in entering}, graph.get_operations())
    paths = GradientPaths(ops[::-1], tensors, others & dependent)
    inner = {op for outer in ops if outer in calls for op in calls[outer].paths.ops}
    if not inner.issubset(recorded) and any(cut.deref().op in inner for cut in paths.cuts):
        raise UnsupportedError(
            "a tape differentiates another tape's gradient, but did not record the forward pass "
            "behind it. Put the inner tape's whole `with` block inside the outer tape's"
        )
    return paths


def _has_gradient(op: Any) -> bool:
    try:
        registered = internals.get_gradient_function(op) is not None
    except LookupError:  # TensorFlow would raise. The op's rule gives it a gradient.
        return True
    return registered and op.type not in _STEP_FUNCTIONS


def _gathers_rows(op: Any) -> bool:
    if op.type not in ("GatherV2", "ResourceGather") or op.get_attr("batch_dims"):
        return False
    return bool(op.type == "ResourceGather" or tf.get_static_value(op.inputs[2]) == 0)
