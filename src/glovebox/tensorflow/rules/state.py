"""Rules for variables."""

from typing import Any

import numpy as np

from glovebox.core.secret import Secret, as_secret
from glovebox.ops.shape import broadcast_to
from glovebox.primitives.index import scatter_add
from glovebox.tensorflow.rules.arrays import gather
from glovebox.tensorflow.rules.registry import RuleContext, rule
from glovebox.tensorflow.variables import TensorFlowVariable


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
