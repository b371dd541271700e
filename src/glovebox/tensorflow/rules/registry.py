"""The registry of rules, by TensorFlow op type, and what a rule is given."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from glovebox.errors import UnsupportedError
from glovebox.training.variables import VariableTape

# A rule takes a RuleContext and the op's inputs. It returns a value, or a list for several outputs.
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
# Ops that are never constant-folded, because their rules avoid building a large array.
SHAPE_ONLY = {"BroadcastTo", "Fill", "Identity", "OnesLike", "Shape", "ZerosLike"}


class RuleContext(NamedTuple):
    op: Any
    variables: VariableTape

    def attr(self, name: str) -> Any:
        value = self.op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the op's first output."""
        dtype: np.dtype[Any] = np.dtype(self.op.outputs[0].dtype.as_numpy_dtype)
        return dtype


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        assert not RULES.keys() & names
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def simple_rules(functions: dict[str, Callable[..., Any]]) -> None:
    """Register functions that need no attribute of their op."""
    for name, function in functions.items():
        rule(name)(lambda context, *inputs, function=function: function(*inputs))


def static(value: Any) -> Any:
    """A shape, axis or count, as Python numbers. It must be known while tracing."""
    if not isinstance(value, np.ndarray):
        raise UnsupportedError("a size or an axis that depends on data or on a variable")
    return value.tolist()
