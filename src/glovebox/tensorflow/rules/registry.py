"""The table of rules, and what a rule is given."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from glovebox.errors import UnsupportedError
from glovebox.training.variables import VariableTape

# A rule takes a Context and the op's inputs. It returns one value, or a list for several outputs.
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
# Ops whose rule is used even for constant inputs, because it builds no large array.
SHAPE_ONLY = {"BroadcastTo", "Fill", "Identity", "OnesLike", "Shape", "ZerosLike"}


class Context(NamedTuple):
    op: Any
    variables: VariableTape

    def attr(self, name: str) -> Any:
        value = self.op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the op's first output."""
        dtype: np.dtype[Any] = np.dtype(self.op.outputs[0].dtype.as_numpy_dtype)
        return dtype


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        assert not RULES.keys() & names
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def direct(functions: dict[str, Callable[..., Any]]) -> None:
    """Register functions that need no attribute of their op."""
    for name, function in functions.items():
        rule(name)(lambda context, *inputs, function=function: function(*inputs))


def plain(value: Any) -> Any:
    """A shape, axis or count, as Python numbers."""
    if not isinstance(value, np.ndarray):
        raise UnsupportedError("a size or an axis that depends on data or on a variable")
    return value.tolist()
