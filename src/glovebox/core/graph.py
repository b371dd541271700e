"""The graph behind Secrets: what the host adds to the nodes of `node.py`, and their sources."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from glovebox.core.node import Constant, ExprNode, ancestors, serials
from glovebox.core.types import TensorType
from glovebox.errors import EnclaveError

__all__ = ["Alias", "Constant", "Foreign", "Node", "Placeholder", "Stored", "Streamed", "ancestors"]


@dataclass(eq=False, slots=True)
class Stored:
    """A value that exists only in the enclave, such as a table's column."""

    handle: Any
    categories: tuple[int, int] = (0, 0)  # See `ops.codes`.
    # For a part of a table: its source, and the column's index there, or None for the statistics.
    source: Any = None
    column: int | None = 0


@dataclass(eq=False, slots=True)
class Streamed:
    """A column that stays sealed in a file on the host, from which the enclave is sent blocks."""

    source: Any
    column: int
    categories: tuple[int, int] = (0, 0)  # See `ops.codes`.


@dataclass(eq=False, slots=True)
class Foreign:
    """A framework's tensor. Its front end supplies the value and carries gradients back to it."""

    tensor: Any
    # Whether this is a size, known only when a traced graph runs. It then becomes a plain integer.
    is_size: bool = False


@dataclass(eq=False, slots=True)
class Placeholder:
    """An input that is bound each time its program runs."""

    categories: tuple[int, int] = (0, 0)  # See `ops.codes`.


@dataclass(eq=False, slots=True)
class Alias:
    """The value of the first input, with `gradient` in place of its own. Programs skip it."""

    gradient: Callable[..., Any] | None


class Node(ExprNode):
    """An op, a Constant or one of the sources above, applied to earlier nodes.

    `cache` refers weakly to this value in the enclave. Secrets own those values, so that a history
    kept for gradients pins no enclave memory: what was dropped is computed again if it is needed.
    `meaning` says what a column's numbers stand for, while ops only move them: see `ops.meaning`.
    `row_mask` says which of a filtered table's rows count: see `ops.mask_rules`. A new node has an
    input's, until that mask's `follow` has been called.
    """

    __slots__ = ("cache", "foreign", "meaning", "pending", "row_mask", "runtime", "streamed")

    inputs: tuple["Node", ...]

    def __init__(
        self, op: Any, inputs: tuple["Node", ...], type: TensorType, runtime: Any = None
    ) -> None:
        self.op = op  # As in ExprNode, without the cost of a call.
        self.inputs = inputs
        self.type = type
        self.serial = next(serials)
        self.cache: weakref.ref[Any] | None = None
        self.foreign: bool = isinstance(op, Foreign)
        self.pending: bool = None in type.shape or (self.foreign and op.is_size)
        self.streamed: bool = isinstance(op, Streamed)
        self.row_mask: Any = None
        for node in inputs:
            if node.row_mask is not None:
                self.row_mask = node.row_mask
            self.streamed |= node.streamed
            self.foreign |= node.foreign
            self.pending |= node.pending
            if runtime is None:
                runtime = node.runtime
            elif node.runtime is not None and node.runtime is not runtime:
                raise EnclaveError(
                    "these Secrets belong to different Enclave objects; make them in the same one"
                )
        self.runtime: Any = runtime
        self.meaning: Any = inputs[0].meaning.after(self) if inputs and inputs[0].meaning else None

    def handle(self) -> Any:
        """This value in the enclave, or None if it is not there."""
        if isinstance(self.op, Stored):
            return self.op.handle
        return None if self.cache is None else self.cache()
