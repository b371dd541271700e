"""Finds the variables that a graph assigns. It runs nothing, so shapes may be unknown."""

from typing import Any

from glovebox.tensorflow.internals import function_graph

READ_OPS = {"ReadVariableOp", "ResourceGather", "VariableShape"}


def assigning_ops(handle: Any) -> list[Any]:
    """The ops of a graph that may assign the variable behind one of its inputs."""
    found = []
    for op in handle.consumers():
        if op.type == "Identity":
            found += assigning_ops(op.outputs[0])
        elif bodies := [
            a for a in ("f", "body", "then_branch", "else_branch") if a in op.node_def.attr
        ]:
            # An If's first input is its condition.
            positions = [
                p - ("If" in op.type) for p, tensor in enumerate(op.inputs) if tensor is handle
            ]
            if any(
                assigning_ops(function_graph(op, a).inputs[p]) for a in bodies for p in positions
            ):
                found.append(op)
        elif op.type not in READ_OPS:
            found.append(op)
    return found


def is_input_independent(handle: Any, ops: list[Any]) -> bool:
    """Whether `ops` use nothing but this variable and constants, as when a seed is incremented."""
    seen, stack = set(ops), list(ops)
    while stack:
        op = stack.pop()
        if (op.type == "Placeholder" and op is not handle.op) or "Random" in op.type:
            return False
        unseen = {tensor.op for tensor in op.inputs} - seen
        seen |= unseen
        stack += unseen
    return True
