"""A model's variables on the host, and the record of what one step does to them."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from glovebox.core.autodiff import full, vjp
from glovebox.core.secret import Secret, placeholder, type_of
from glovebox.core.types import Array, TensorType
from glovebox.errors import UnsupportedError
from glovebox.ops.shape import stop_gradient


class Variable(Protocol):
    """A weight, an optimizer's slot, a metric or a seed, wherever its framework keeps it.

    Variables are keys of dicts, so two objects for the same variable must be equal.
    """

    @property
    def name(self) -> str: ...

    @property
    def type(self) -> TensorType: ...

    def read(self) -> Array:
        """The host's value. It may be a view, which a later assignment changes."""

    def assign(self, value: Array) -> None:
        """Set the host's value. The variable may adopt the array's memory."""


@dataclass(eq=False)
class ArrayVariable:
    """A variable that belongs to no framework."""

    name: str
    value: Array

    @property
    def type(self) -> TensorType:
        return TensorType(self.value.shape, self.value.dtype)

    def read(self) -> Array:
        return self.value

    def assign(self, value: Array) -> None:
        self.value = value


class VariableTape:
    """Records a step's reads and writes of variables, as Secrets.

    `initial` gives a variable's value at the start of the step. `seed` gives the step's two
    integers for random ops.
    """

    def __init__(
        self, initial: Callable[[Variable], Secret], seed: Callable[["VariableTape"], Secret]
    ) -> None:
        self._initial = initial
        self._seed: Callable[[], Secret] = lambda: seed(self)
        self._draws = [0]  # A list, so that branches count together.
        self._on_read: Callable[[Secret], Secret] = lambda value: value
        # Every value that each variable has had, first to last. Its gradient is the sum of theirs.
        self.versions: dict[Variable, list[Secret]] = {}
        self.written: dict[Variable, Secret] = {}

    @classmethod
    def for_step(cls, seed: Variable) -> Self:
        """A tape over placeholders. A step that draws random numbers advances `seed`, int64[2]."""

        def step_seed(tape: VariableTape) -> Secret:
            if seed not in tape.written:
                tape.write(seed, tape.first(seed) + np.array([1, 0]))
            return tape.first(seed)

        return cls(lambda variable: placeholder(variable.type), step_seed)

    def first(self, variable: Variable) -> Secret:
        """Its value at the start of the step."""
        if variable not in self.versions:
            self.versions[variable] = [self._initial(variable)]
        return self.versions[variable][0]

    def read(self, variable: Variable) -> Secret:
        value = self.written.get(variable)
        return self._on_read(self.first(variable) if value is None else value)

    def write(self, variable: Variable, value: Secret) -> None:
        """No gradient flows through an assignment."""
        if type_of(value) != type_of(self.first(variable)):
            raise UnsupportedError("a variable that changes its shape")
        self.written[variable] = stop_gradient(value)
        self.versions[variable].append(self.written[variable])

    def branch(self, on_read: Callable[[Secret], Secret]) -> "VariableTape":
        """A copy for one side of a condition. Its writes stay its own."""
        side = copy.copy(self)
        side.written = dict(self.written)
        side._on_read = lambda value: on_read(self._on_read(value))
        return side

    def next_seed(self) -> Secret:
        """A seed for a stateful random op: different for each op, and for each step."""
        self._draws[0] += 1
        return self._seed() + np.array([0, self._draws[0]])

    def gradients(self, loss: Secret, weights: Sequence[Variable]) -> list[Secret | None]:
        """The gradient of `loss` for each weight, or None if the loss does not depend on it."""
        return self.pull_back([loss], [full(type_of(loss), 1)], weights)

    def pull_back(
        self,
        outputs: Sequence[Secret],
        cotangents: Sequence[Secret],
        sources: Sequence[Variable | Secret],
    ) -> list[Secret | None]:
        """As `vjp`, for Secrets and variables alike."""
        versions = [[s] if isinstance(s, Secret) else self.versions.get(s, []) for s in sources]
        grads = iter(vjp(outputs, [version for own in versions for version in own], cotangents))
        found = [[g for _ in own if (g := next(grads)) is not None] for own in versions]
        return [functools.reduce(operator.add, own) if own else None for own in found]
