"""Runs a traced TensorFlow graph on Secrets.

A value here is a Secret, a Text, or something that is known while tracing: an array, a variable,
or a tuple of values for a TensorList. Ops whose inputs are all arrays are constant-folded.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from glovebox.core.autodiff import full
from glovebox.core.secret import Secret, as_secret, placeholder, type_of, with_gradient
from glovebox.errors import ShapeError, UnsupportedError
from glovebox.ops.mask_rules import DroppedRowsError
from glovebox.ops.origins import ColumnError
from glovebox.ops.select import where
from glovebox.primitives.select import mask
from glovebox.tensorflow import internals
from glovebox.tensorflow.effects import READ_OPS
from glovebox.tensorflow.folding import can_fold, fold
from glovebox.tensorflow.gradient_paths import gradient_calls
from glovebox.tensorflow.gradient_rows import asks_for_rows, rows_of
from glovebox.tensorflow.loops import unroll
from glovebox.tensorflow.row_counts import as_operand, is_filtered, on_kept_rows
from glovebox.tensorflow.rules import RULES
from glovebox.tensorflow.rules.integers import NARROW, wrapped
from glovebox.tensorflow.rules.registry import SHAPE_ONLY, RuleContext
from glovebox.tensorflow.rules.strings import rule_for
from glovebox.tensorflow.tape_gradients import TapeGradients
from glovebox.tensorflow.variables import tensor_type
from glovebox.training.variables import VariableTape

# Ops that are marked stateful but change no variable. Nothing may raise or print on a secret.
_NO_EFFECT = {"Assert", "PrintV2", *READ_OPS}
# Stands for the output of an unsupported op, if no placeholder can be made for it.
_UNKNOWN = object()

Values = dict[Any, Any]


class Problem(NamedTuple):
    """Something that cannot be replayed. `scope` has the names of the op and of those around it."""

    scope: str
    reason: str
    op: Any = None


class Replay:
    """An interpreter of graphs. It continues past unsupported ops, so `problems` lists them all."""

    def __init__(self, variables: VariableTape, problems: list[Problem], scope: str = "") -> None:
        self.variables = variables
        self.problems = problems
        self._scope = scope

    def graph(self, graph: Any, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a function graph, given its arguments and then its captures."""
        values = {tensor.ref(): value for tensor, value in zip(graph.inputs, inputs, strict=True)}
        return self.tensors(graph.outputs, values, filter(_has_effect, graph.get_operations()))

    def tensors(
        self, outputs: Sequence[Any], values: Values, side_effects: Iterable[Any] = ()
    ) -> list[Any]:
        """Run the ops that `outputs` and `side_effects` need, in the order of their tracing."""
        needed = {*side_effects, *(tensor.op for tensor in outputs if tensor.ref() not in values)}
        stack = list(needed)
        while stack:
            for tensor in stack.pop().inputs:
                if tensor.ref() not in values and tensor.op not in needed:
                    needed.add(tensor.op)
                    stack.append(tensor.op)
        ops = sorted(needed, key=internals.creation_order)
        gradients = TapeGradients(gradient_calls(ops[0].graph) if ops else {})
        gradients.separate(list(values), values)
        for op in ops:
            try:
                if op in gradients.calls:
                    results = self._gradient(op, gradients, values)
                else:
                    results = self._on_rows(op, [values[t.ref()] for t in op.inputs], values)
            except UnsupportedError as error:
                # Keras casts a layer's input outside that layer's scope.
                blamed = [*op.outputs[0].consumers(), op][0] if op.type == "Cast" else op
                self.problems.append(Problem(f"{self._scope}{blamed.name}", str(error), op))
                results = list(map(_dummy_output, op.outputs))
            made = [tensor.ref() for tensor in op.outputs]
            values.update(zip(made, results, strict=True))
            gradients.separate(made, values)
        return [values[tensor.ref()] for tensor in outputs]

    def _gradient(self, op: Any, gradients: TapeGradients, values: Values) -> Sequence[Any]:
        if any(values.get(t) is _UNKNOWN for t in gradients.calls[op].paths.tensors):
            return list(map(_dummy_output, op.outputs))
        return gradients.answer(op, values, self.variables)

    def _on_rows(self, op: Any, inputs: list[Any], values: Values) -> Sequence[Any]:
        if op.type in CONTROL or not is_filtered(inputs):
            return self._apply(op, inputs, values)
        return on_kept_rows(op, inputs, lambda given: self._apply(op, given, values))

    def _apply(self, op: Any, inputs: list[Any], values: Values) -> Sequence[Any]:
        if op.type == "Const":
            return [tf.make_ndarray(op.get_attr("value"))]
        if asks_for_rows(op):
            return rows_of(op, as_secret(inputs[0]))
        if op.type == "IdentityN":
            return self._identity_n(op, inputs, values)
        if op.type not in SHAPE_ONLY and op.type not in CONTROL and can_fold(op, inputs):
            return fold(op, inputs)
        if op.type not in RULES and op.type not in CONTROL:
            raise UnsupportedError(f"TensorFlow op {op.type}")
        if any(value is _UNKNOWN for value in inputs):
            return list(map(_dummy_output, op.outputs))
        if op.type in CONTROL:
            inner = Replay(self.variables, self.problems, f"{self._scope}{op.name}/")
            return CONTROL[op.type](inner, op, inputs)
        try:
            results = rule_for(op, inputs)(RuleContext(op, self.variables), *inputs)
        except (ColumnError, DroppedRowsError):
            raise
        except UnsupportedError as error:
            raise UnsupportedError(f"TensorFlow op {op.type} with {error}") from None
        except ShapeError as error:
            name = re.sub(r"glovebox\.[0-9]+\./", "", f"{self._scope}{op.name}")
            raise ShapeError(f"{name}: {error}") from None
        results = results if isinstance(results, list) else [results] * len(op.outputs)
        return list(map(_conform, results, op.outputs))

    def _identity_n(self, op: Any, inputs: list[Any], values: Values) -> Sequence[Any]:
        """`tf.custom_gradient` emits an IdentityN over a function's results and its arguments."""
        if not internals.has_custom_gradient(op):
            return inputs
        positions = [position for position, value in enumerate(inputs) if isinstance(value, Secret)]

        def rule(output: int) -> Callable[..., list[Secret | None]]:
            def gradient(g: Secret, *_: Secret) -> list[Secret | None]:
                with op.graph.as_default():
                    cotangents = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in op.outputs]
                    input_grads = internals.get_gradient_function(op)(op, *cotangents)
                    grad_tensors = {
                        p: tf.convert_to_tensor(input_grads[p])
                        for p in positions
                        if input_grads[p] is not None
                    }
                for position, (cotangent, value) in enumerate(zip(cotangents, inputs, strict=True)):
                    is_number = isinstance(value, Secret | np.ndarray)
                    zeros = full(type_of(as_secret(value)), 0) if is_number else _UNKNOWN
                    values[cotangent.ref()] = g if position == output else zeros
                inner = Replay(self.variables, [])
                replayed = inner.tensors(list(grad_tensors.values()), dict(values))
                grads = dict(zip(grad_tensors, replayed, strict=True))
                if inner.problems:
                    raise UnsupportedError(f"the gradient of {op.name}: {inner.problems[0].reason}")
                return [as_secret(grads[p]) if p in grads else None for p in positions]

            return gradient

        sources = tuple(inputs[position] for position in positions)
        return [
            with_gradient(value, rule(position), sources) if position in positions else value
            for position, value in enumerate(inputs)
        ]

    def _function(self, op: Any, attribute: str, inputs: Sequence[Any]) -> list[Any]:
        return self.graph(internals.function_graph(op, attribute), inputs)

    def _call(self, op: Any, inputs: list[Any]) -> list[Any]:
        return self._function(op, "f", inputs)

    def _if(self, op: Any, inputs: list[Any]) -> list[Any]:
        """A secret condition runs both branches, and selects between results and writes."""
        condition, operands = as_operand(inputs[0]), inputs[1:]
        if not isinstance(condition, Secret):
            return self._function(op, "then_branch" if condition else "else_branch", operands)
        condition = condition.astype(bool).reshape(())
        branches, results = [], []
        for attribute, taken in (("then_branch", condition), ("else_branch", ~condition)):

            def guard(value: Any, taken: Secret = taken) -> Any:
                # Mask the gradient of the branch not taken: it is 0 times what may be NaN.
                if not isinstance(value, Secret):
                    return value
                return with_gradient(value, lambda g, _: [mask(g, taken)], (value,))

            branches.append(self.variables.branch(guard))
            inner = Replay(branches[-1], self.problems, self._scope)
            results.append(inner._function(op, attribute, list(map(guard, operands))))
        for variable in {**branches[0].written, **branches[1].written}:
            if branches[0].written.get(variable) is not branches[1].written.get(variable):
                chosen = where(condition, *[branch.read(variable) for branch in branches])
                self.variables.write(variable, chosen)
        return [_select(condition, a, b) for a, b in zip(*results, strict=True)]

    def _while(self, op: Any, inputs: list[Any]) -> list[Any]:
        return unroll(op, inputs, functools.partial(self._function, op), _has_effect)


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


def _conform(value: Any, tensor: Any) -> Any:
    """Give a rule's result TensorFlow's dtype, and check it against TensorFlow's shape."""
    if isinstance(value, np.ndarray | np.generic) and tensor.dtype != tf.string:
        return np.asarray(value, tensor.dtype.as_numpy_dtype)
    if not isinstance(value, Secret):
        return value
    assert tensor.shape.is_compatible_with(value.shape), f"{tensor} replayed as {value}"
    if tensor.dtype.name in NARROW:
        return wrapped(value, tensor.dtype.name)
    return value.astype(tensor_type(tf.TensorSpec(value.shape, tensor.dtype)).dtype)


def _dummy_output(tensor: Any) -> Any:
    try:
        type = tensor_type(tensor)
    except UnsupportedError:
        return _UNKNOWN
    return _UNKNOWN if None in type.shape else placeholder(type)


def _select(condition: Secret, a: Any, b: Any) -> Any:
    if a is b or a is _UNKNOWN or b is _UNKNOWN:
        return a if a is b else _UNKNOWN
    a, b = as_operand(a), as_operand(b)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b):
        return a
    if not all(isinstance(branch, Secret | np.ndarray) for branch in (a, b)) or a.shape != b.shape:
        raise UnsupportedError("a condition on data whose branches give different shapes")
    return where(condition, a, b)
