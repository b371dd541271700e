"""A value in the enclave that is computed when a program first needs it, and then kept."""

from collections.abc import Callable
from typing import Any

from glovebox.core.graph import Node, Stored
from glovebox.core.secret import Secret, node_of, type_of
from glovebox.core.types import TensorType


class Deferred(Stored):
    def __init__(self, runtime: Any, make: Callable[[], Secret]) -> None:
        self.categories, self.source, self.column = (0, 0), None, 0
        self._runtime, self._handle = runtime, None
        self._make: Callable[[], Secret] | None = make

    @property
    def handle(self) -> Any:
        if (make := self._make) is not None:
            (self._handle,) = self._runtime.handles([make()])
            self._make = None  # It may hold other values in the enclave.
        return self._handle


def deferred(runtime: Any, type: TensorType, make: Callable[[], Secret]) -> Secret:
    """The result of `make`, which has this type and may ask things of the enclave."""
    return Secret(Node(Deferred(runtime, make), (), type, runtime))


def once(value: Secret) -> Secret:
    """`value`, computed at most once, however many programs use it."""
    runtime = node_of(value).runtime
    return value if runtime is None else deferred(runtime, type_of(value), lambda: value)
