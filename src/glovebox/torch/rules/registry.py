"""The table of rules: how each ATen op is computed on Secrets.

A rule is a pure function. It gets the op's arguments in the order of its schema, with defaults
filled in, and keyword-only ones by name. Tensors come as Secrets, and dtypes as NumPy's. Arguments
about placement, such as `device` and `memory_format`, are left out. It returns what the op does:
a Secret, or a tuple or list of Secrets and Nones. It must promote dtypes as PyTorch does.

A rule runs once for each set of shapes and plain arguments, on placeholders. The in-place, `out=`
and `_foreach_` variants of its op are derived from it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from glovebox.core.secret import Secret
from glovebox.torch import internals

aten: Any = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])


class AtenRule(NamedTuple):
    function: Callable[..., Any]
    # Whether the function takes tensors on the device, and not Secrets.
    on_tensors: bool = False
    # Whether it takes a `seed`.
    random: bool = False


class Mutation(NamedTuple):
    """What a rule returns if its op writes to some arguments: their new values, by name."""

    result: Any
    written: dict[str, Secret]


RULES: dict[Any, AtenRule] = {}
# Functions of tensors that stand in for an op before autograd sees it.
COMPOSITES: dict[Any, Callable[..., Any]] = {}


def rule(*ops: Any, random: bool = False) -> Callable[[F], F]:
    """Register a function of Secrets for these overloads, such as `aten.add.Tensor`.

    With `random`, it also gets `seed=`, an int64[2] Secret. The rule of an in-place op returns the
    new value of its first argument.
    """
    return lambda function: _register(ops, AtenRule(function, random=random), function)


def decomposition(*ops: Any) -> Callable[[F], F]:
    """Register a function of tensors, which calls other ops. It is traced once, as a rule is."""
    return lambda function: _register(ops, AtenRule(function, on_tensors=True), function)


def decompose(*ops: Any) -> None:
    """Use PyTorch's own decompositions of these overloads."""
    for op in ops:
        decomposition(op)(internals.stock_decomposition(op))


def composite(*ops: Any) -> Callable[[F], F]:
    """Replace ops that PyTorch would split up before autograd, such as `aten.lstm.input`.

    The function takes tensors, runs at each call, and is differentiated by autograd.
    """

    def register(function: F) -> F:
        COMPOSITES.update(dict.fromkeys(ops, function))
        return function

    return register


def _register(ops: tuple[Any, ...], entry: AtenRule, function: F) -> F:
    for op in ops:
        if not internals.is_overload(op) or op in RULES:
            raise ValueError(f"{op} is not an overload, or has a rule already")
        RULES[op] = entry
    return function


def overload(name: str) -> Any:
    """An overload by its name, such as "_softmax.default". ATen has many with an underscore."""
    packet, _, variant = name.partition(".")
    return getattr(getattr(aten, packet), variant or "default")
