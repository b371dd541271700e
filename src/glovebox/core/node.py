"""The graph behind Exprs. A graph is never sent: only programs reach the enclave."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from glovebox.core.types import Array, TensorType

N = TypeVar("N", bound="ExprNode")

# Numbers the nodes in the order in which they are made.
serials = itertools.count()


@dataclass(eq=False, slots=True)
class Constant:
    """A plain value, sent along with the program."""

    value: Array


class ExprNode:
    """An op applied to earlier nodes. With no inputs, `op` is a Constant, or None for an input."""

    __slots__ = ("inputs", "op", "serial", "type")

    def __init__(self, op: Any, inputs: tuple["ExprNode", ...], type: TensorType) -> None:
        self.op = op
        self.inputs = inputs
        self.type = type
        self.serial = next(serials)


def ancestors(roots: Iterable[N], follow: Callable[[N], Iterable[N]]) -> list[N]:
    """`roots` and all that `follow` reaches from them, oldest first, so inputs precede users."""
    stack = list(dict.fromkeys(roots))  # In a fixed order, as `follow` may make requests.
    seen = set(stack)
    while stack:
        for node in follow(stack.pop()):
            if node not in seen:
                seen.add(node)
                stack.append(node)
    return sorted(seen, key=lambda node: node.serial)
