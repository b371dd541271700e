"""Which variables a graph assigns, found without running it, so with any shapes."""

from typing import Any

from glovebox.errors import UnsupportedError

READS = {"ReadVariableOp", "ResourceGather", "VariableShape"}


def function_graph(op: Any, attribute: str) -> Any:
    function = op.graph._get_function(op.get_attr(attribute).name)
    if not hasattr(function, "graph"):
        raise UnsupportedError(
            f"TensorFlow op {op.type} with a TensorFlow 1 function (Defun), as in the CTC loss"
        )
    return function.graph


def writers(handle: Any) -> list[Any]:
    """The ops of a graph that may assign the variable behind one of its inputs."""
    found = []
    for op in handle.consumers():
        if op.type == "Identity":
            found += writers(op.outputs[0])
        elif bodies := [
            a for a in ("f", "body", "then_branch", "else_branch") if a in op.node_def.attr
        ]:
            # An If's first input is its condition.
            places = [
                p - ("If" in op.type) for p, tensor in enumerate(op.inputs) if tensor is handle
            ]
            if any(writers(function_graph(op, a).inputs[p]) for a in bodies for p in places):
                found.append(op)
        elif op.type not in READS:
            found.append(op)
    return found


def is_self_contained(handle: Any, ops: list[Any]) -> bool:
    """Whether `ops` use nothing but this variable and constants, as when a seed advances."""
    seen, stack = set(ops), list(ops)
    while stack:
        op = stack.pop()
        if (op.type == "Placeholder" and op is not handle.op) or "Random" in op.type:
            return False
        fresh = {tensor.op for tensor in op.inputs} - seen
        seen |= fresh
        stack += fresh
    return True
