"""Rules for variables and random numbers."""

from typing import Any

import numpy as np

from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import DTYPES
from glovebox.errors import UnsupportedError
from glovebox.ops.elementwise import floor, minimum
from glovebox.ops.shape import broadcast_to
from glovebox.primitives.index import scatter_add
from glovebox.primitives.random import Normal, Uniform
from glovebox.tensorflow.rules.arrays import gather
from glovebox.tensorflow.rules.registry import RuleContext, rule, static
from glovebox.tensorflow.variables import TensorFlowVariable

# TensorFlow's numbers for the Philox generator, and for leaving the choice to the device.
_PHILOX = (1, 3)


@rule("ReadVariableOp")
def _read(context: RuleContext, variable: Any) -> Secret:
    return context.variables.read(TensorFlowVariable(variable))


@rule("VariableShape")
def _variable_shape(context: RuleContext, variable: Any) -> Any:
    return np.array(_read(context, variable).shape)


@rule("ResourceGather")
def _read_rows(context: RuleContext, variable: Any, ids: Any) -> Secret:
    batch_dims = context.attr("batch_dims")
    return gather(_read(context, variable), ids, batch_dims, batch_dims)


@rule("AssignVariableOp")
def _assign(context: RuleContext, variable: Any, value: Any) -> None:
    context.variables.write(TensorFlowVariable(variable), as_secret(value))


@rule("AssignAddVariableOp")
def _assign_add(context: RuleContext, variable: Any, value: Any) -> None:
    _assign(context, variable, _read(context, variable) + value)


@rule("AssignSubVariableOp")
def _assign_subtract(context: RuleContext, variable: Any, value: Any) -> None:
    _assign(context, variable, _read(context, variable) - value)


@rule("ResourceScatterAdd", "ResourceScatterSub")
def _add_to_rows(context: RuleContext, variable: Any, ids: Any, updates: Any) -> None:
    table, updates = _read(context, variable), as_secret(updates)
    signed = -updates if context.op.type.endswith("Sub") else updates
    rows = broadcast_to(signed, ids.shape + table.shape[1:])
    _assign(context, variable, scatter_add(table, as_secret(ids), rows))


def _sample(context: RuleContext, shape: Any, seed: Any) -> Secret:
    if context.dtype.name not in DTYPES or context.dtype.kind != "f":
        raise UnsupportedError(f"dtype {context.dtype.name}")
    kind = Normal if "Normal" in context.op.type else Uniform
    return kind(tuple(static(shape)), context.dtype.name)(as_secret(seed))


@rule("StatelessRandomGetKeyCounter")
def _key_and_counter(context: RuleContext, seed: Any) -> list[Secret]:
    return [as_secret(seed)] * 2  # The random op derives both from the seed itself.


@rule("StatelessRandomUniformV2", "StatelessRandomNormalV2")
def _stateless_random(
    context: RuleContext, shape: Any, seed: Any, counter: Any, algorithm: Any
) -> Secret:
    if not isinstance(seed, Secret) or static(algorithm) not in _PHILOX:
        raise UnsupportedError("a generator other than Philox from a seed")
    return _sample(context, shape, seed)


@rule("RandomUniform", "RandomStandardNormal")
def _stateful_random(context: RuleContext, shape: Any) -> Secret:
    return _sample(context, shape, context.variables.next_seed())


@rule("RandomUniformInt")
def _stateful_random_integers(context: RuleContext, shape: Any, low: Any, high: Any) -> Secret:
    fraction = Uniform(tuple(static(shape)), "float64")(context.variables.next_seed())
    return minimum(floor(fraction * (high - low)).astype(context.dtype) + low, high - 1)
