"""Runs a traced TensorFlow graph on Secrets.

A value here is a Secret, or something that is known while tracing: an array, a variable, or a
tuple of values for a TensorList. Ops whose inputs are all arrays are left to TensorFlow itself.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import get_gradient_function

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret, as_secret, placeholder, type_of, with_gradient
from glovebox.errors import ShapeError, UnsupportedError
from glovebox.ops.select import mask, where
from glovebox.tensorflow.effects import READS, function_graph
from glovebox.tensorflow.rules import RULES
from glovebox.tensorflow.rules.table import SHAPE_ONLY, Context
from glovebox.tensorflow.variables import tensor_type
from glovebox.training.variables import VariableTape

_MAX_UNROLLED = 10_000
# Ops that are marked stateful but change no variable. Nothing may raise or print on a secret.
_NO_EFFECT = {"Assert", "PrintV2", *READS}
# Stands for the output of an unsupported op, where not even its type can be imitated.
_UNKNOWN = object()

Values = dict[Any, Any]


class Problem(NamedTuple):
    """Something that cannot be replayed. `scope` has the names of the op and of those around it."""

    scope: str
    reason: str


class Replay:
    """Goes on past what it cannot do, so that `problems` lists all of it at the end."""

    def __init__(self, variables: VariableTape, problems: list[Problem], scope: str = "") -> None:
        self.variables = variables
        self.problems = problems
        self._scope = scope

    def graph(self, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a function graph, given its arguments and then its captures."""
        values = {tensor.ref(): value for tensor, value in zip(graph.inputs, inputs, strict=True)}
        return self.tensors(graph.outputs, values, filter(_has_effect, graph.get_operations()))

    def tensors(self, wanted: Sequence[Any], values: Values, also: Iterable[Any] = ()) -> list[Any]:
        """Run the ops that `wanted` and `also` need, in the order in which they were traced."""
        needed = {*also, *(tensor.op for tensor in wanted if tensor.ref() not in values)}
        stack = list(needed)
        while stack:
            for tensor in stack.pop().inputs:
                if tensor.ref() not in values and tensor.op not in needed:
                    needed.add(tensor.op)
                    stack.append(tensor.op)
        for op in sorted(needed, key=lambda op: op._id):
            try:
                results = self._apply(op, [values[tensor.ref()] for tensor in op.inputs], values)
            except UnsupportedError as error:
                # Keras casts a layer's input outside that layer's scope.
                blamed = [*op.outputs[0].consumers(), op][0] if op.type == "Cast" else op
                self.problems.append(Problem(f"{self._scope}{blamed.name}", str(error)))
                results = list(map(_stand_in, op.outputs))
            values.update(zip([tensor.ref() for tensor in op.outputs], results, strict=True))
        return [values[tensor.ref()] for tensor in wanted]

    def _apply(self, op: Any, inputs: list[Any], values: Values) -> Sequence[Any]:
        if op.type == "Const":
            return [tf.make_ndarray(op.get_attr("value"))]
        if op.type == "IdentityN":
            return self._identities(op, inputs, values)
        if op.type not in SHAPE_ONLY and op.type not in CONTROL and _is_static(op, inputs):
            return _fold(op, inputs)
        if op.type not in RULES and op.type not in CONTROL:
            raise UnsupportedError(f"TensorFlow op {op.type}")
        if any(value is _UNKNOWN for value in inputs):
            return list(map(_stand_in, op.outputs))
        if op.type in CONTROL:
            inner = Replay(self.variables, self.problems, f"{self._scope}{op.name}/")
            return CONTROL[op.type](inner, op, inputs)
        try:
            results = RULES[op.type](Context(op, self.variables), *inputs)
        except UnsupportedError as error:
            raise UnsupportedError(f"TensorFlow op {op.type} with {error}") from None
        except ShapeError as error:
            name = re.sub(r"glovebox\.[0-9]+\./", "", f"{self._scope}{op.name}")
            raise ShapeError(f"{name}: {error}") from None
        results = results if isinstance(results, list) else [results] * len(op.outputs)
        return list(map(_conform, results, op.outputs))

    def _identities(self, op: Any, inputs: list[Any], values: Values) -> Sequence[Any]:
        """`tf.custom_gradient` leaves this op, over a function's results and its arguments."""
        if "_gradient_op_type" not in op.node_def.attr:
            return inputs
        places = [place for place, value in enumerate(inputs) if isinstance(value, Secret)]

        def rule(output: int) -> Callable[..., list[Secret | None]]:
            def gradient(g: Secret, *_: Secret) -> list[Secret | None]:
                with op.graph.as_default():
                    seeds = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in op.outputs]
                    shares = get_gradient_function(op)(op, *seeds)
                    live = {
                        p: tf.convert_to_tensor(shares[p]) for p in places if shares[p] is not None
                    }
                for place, (seed, value) in enumerate(zip(seeds, inputs, strict=True)):
                    is_number = isinstance(value, Secret | np.ndarray)
                    zeros = full(type_of(as_secret(value)), 0) if is_number else _UNKNOWN
                    values[seed.ref()] = g if place == output else zeros
                inner = Replay(self.variables, [])
                found = dict(
                    zip(live, inner.tensors(list(live.values()), dict(values)), strict=True)
                )
                if inner.problems:
                    raise UnsupportedError(f"the gradient of {op.name}: {inner.problems[0].reason}")
                return [as_secret(found[place]) if place in found else None for place in places]

            return gradient

        sources = tuple(inputs[place] for place in places)
        return [
            with_gradient(value, rule(place), sources) if place in places else value
            for place, value in enumerate(inputs)
        ]

    def _function(self, op: Any, attribute: str, inputs: Sequence[Any]) -> list[Any]:
        return self.graph(function_graph(op, attribute), inputs)

    def _call(self, op: Any, inputs: list[Any]) -> list[Any]:
        return self._function(op, "f", inputs)

    def _if(self, op: Any, inputs: list[Any]) -> list[Any]:
        """A secret condition runs both branches, and selects between results and writes."""
        condition, *operands = inputs
        if not isinstance(condition, Secret):
            return self._function(op, "then_branch" if condition else "else_branch", operands)
        condition = condition.astype(bool).reshape(())
        sides, results = [], []
        for attribute, taken in (("then_branch", condition), ("else_branch", ~condition)):

            def guard(value: Any, taken: Secret = taken) -> Any:
                # The other branch's gradient is zero times something, which may be NaN.
                if not isinstance(value, Secret):
                    return value
                return with_gradient(value, lambda g, _: [mask(g, taken)], (value,))

            sides.append(self.variables.branch(guard))
            inner = Replay(sides[-1], self.problems, self._scope)
            results.append(inner._function(op, attribute, list(map(guard, operands))))
        for variable in {**sides[0].written, **sides[1].written}:
            if sides[0].written.get(variable) is not sides[1].written.get(variable):
                chosen = where(condition, *[side.read(variable) for side in sides])
                self.variables.write(variable, chosen)
        return [_select(condition, a, b) for a, b in zip(*results, strict=True)]

    def _while(self, op: Any, inputs: list[Any]) -> list[Any]:
        """Unrolled, so the number of turns must follow from shapes and constants."""
        for _ in range(_MAX_UNROLLED):
            (going,) = self._function(op, "cond", inputs)
            if not isinstance(going, np.ndarray):
                raise UnsupportedError("a loop whose length depends on data")
            if not going:
                return inputs
            inputs = self._function(op, "body", inputs)
        raise UnsupportedError(f"a loop of more than {_MAX_UNROLLED} turns")


CONTROL: dict[str, Callable[[Replay, Any, list[Any]], list[Any]]] = {
    "If": Replay._if,
    "StatelessIf": Replay._if,
    "While": Replay._while,
    "StatelessWhile": Replay._while,
    "PartitionedCall": Replay._call,
    "StatefulPartitionedCall": Replay._call,
}


def _has_effect(op: Any) -> bool:
    return bool(op.op_def.is_stateful) and op.type not in _NO_EFFECT


def _is_static(op: Any, inputs: list[Any]) -> bool:
    return (
        not op.op_def.is_stateful
        and all(isinstance(value, np.ndarray) for value in inputs)
        and all(tensor.dtype not in (tf.variant, tf.resource) for tensor in op.outputs)
        and hasattr(tf.raw_ops, op.type)
        and "Random" not in op.type
        and op.type != "Placeholder"
    )


def _fold(op: Any, inputs: list[Any]) -> list[Any]:
    raw = getattr(tf.raw_ops, op.type)
    attributes = op.node_def.attr
    with tf.init_scope():
        tensors = [tf.constant(v, t.dtype) for v, t in zip(inputs, op.inputs, strict=True)]
        names, arguments = list(inspect.signature(raw).parameters), {}
        for argument in op.op_def.input_arg:
            if argument.number_attr or argument.type_list_attr:
                counted = attributes[argument.number_attr or argument.type_list_attr]
                count = counted.i or len(counted.list.type)
                arguments[names.pop(0)], tensors = tensors[:count], tensors[count:]
            else:
                arguments[names.pop(0)] = tensors.pop(0)
        arguments.update({name: op.get_attr(name) for name in names if name in attributes})
        try:
            results = raw(**arguments)
        except tf.errors.OpError as error:
            raise ShapeError(f"{op.name}: {error.message}") from None
    return [np.asarray(result.numpy()) for result in tf.nest.flatten(results) if op.outputs]


def _conform(value: Any, tensor: Any) -> Any:
    """Give a rule's result TensorFlow's dtype, and check it against TensorFlow's shape."""
    if isinstance(value, np.ndarray | np.generic) and tensor.dtype != tf.string:
        return np.asarray(value, tensor.dtype.as_numpy_dtype)
    if not isinstance(value, Secret) or tensor.dtype == tf.uint64:  # uint64: a random op's key.
        return value
    assert tensor.shape.is_compatible_with(value.shape), f"{tensor} replayed as {value}"
    return value.astype(tensor_type(tf.TensorSpec(value.shape, tensor.dtype)).dtype)


def _stand_in(tensor: Any) -> Any:
    try:
        type = tensor_type(tensor)
    except UnsupportedError:
        return _UNKNOWN
    return _UNKNOWN if None in type.shape else placeholder(type)


def _select(condition: Secret, a: Any, b: Any) -> Any:
    if a is b or a is _UNKNOWN or b is _UNKNOWN:
        return a if a is b else _UNKNOWN
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b):
        return a
    if not all(isinstance(side, Secret | np.ndarray) for side in (a, b)) or a.shape != b.shape:
        raise UnsupportedError("a condition on data whose branches give different shapes")
    return where(condition, a, b)
