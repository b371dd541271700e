"""Everything that this package uses of TensorFlow and Keras beyond their public APIs.

After an upgrade of either, this is the file to check.
"""

from typing import Any

import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.eager.polymorphic_function.autograph_util import py_func_from_autograph
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.eager.record import could_possibly_record, should_record_backprop
from tensorflow.python.framework.errors_impl import InaccessibleTensorError
from tensorflow.python.framework.ops import get_gradient_function
from tensorflow.python.framework.tensor_util import constant_value_as_shape, try_evaluate_constant
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from glovebox.errors import UnsupportedError

# Names that are passed on as they are.
__all__ = [
    "Function",
    "InaccessibleTensorError",
    "constant_value_as_shape",
    "could_possibly_record",
    "get_gradient_function",
    "in_stateless_scope",
    "should_record_backprop",
    "try_evaluate_constant",
]


def function_graph(op: Any, attribute: str) -> Any:
    """The graph of the function that an op's attribute names, such as the body of a loop."""
    function = op.graph._get_function(op.get_attr(attribute).name)
    if not hasattr(function, "graph"):
        raise UnsupportedError(
            f"TensorFlow op {op.type} with a TensorFlow 1 function (Defun), as in the CTC loss"
        )
    return function.graph


def creation_order(op: Any) -> Any:
    """A sort key that puts a graph's ops in the order in which they were traced."""
    return op._id


def latest_order(graph: Any) -> int:
    """The `creation_order` of the op that was last added to the graph."""
    return int(graph.version) + 1


def accessed_variables(graph: Any) -> list[Any]:
    """Those that a graph has used so far. Its `variables` are set only when its trace ends."""
    return list(graph._watched_variables)


def has_custom_gradient(op: Any) -> bool:
    return "_gradient_op_type" in op.node_def.attr


def has_tangents(tensors: list[Any]) -> bool:
    """Whether forward-mode differentiation is following any of the tensors."""
    return bool(pack_tangents(tensors).tangents)


def in_xla_context() -> bool:
    """Whether the graph that is being traced will be compiled by XLA."""
    if tf.executing_eagerly():
        return False
    return bool(GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def with_autograph(fn: Any) -> Any:
    """`fn` with its `if` and `while` on tensors turned into graph ops, as tf.function does."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(fn, ControlStatusCtx(Status.ENABLED), user_requested=False)


def run_body(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the Python function of a tf.function, through AutoGraph if it uses that."""
    if not function._autograph:
        return function.python_function(*args, **kwargs)
    with ControlStatusCtx(Status.ENABLED):
        return py_func_from_autograph(function.python_function)(*args, **kwargs)


def tensor_mask(tensor: Any) -> Any:
    """The mask that Keras has attached to a tensor, or None."""
    return getattr(tensor, "_keras_mask", None)


def set_tensor_mask(tensor: Any, mask: Any) -> None:
    tensor._keras_mask = mask


def all_layers(layer: Any) -> list[Any]:
    """A Keras layer, and every layer that is nested in it."""
    return list(layer._flatten_layers())


def added_losses(layer: Any) -> Any:
    """The list that this layer's `add_loss` appends to. It is the layer's own, and not a copy."""
    return layer._losses


def outer_layer_call() -> Any:
    """Keras's call context, which is set while a layer runs. Inner layers get `training` there."""
    return global_state.get_global_attribute("current_call_ctx")
