"""Python numbers that change from step to step, such as a learning rate or Adam's step count.

While a step is recorded, its optimizer computes with numbers that note their arithmetic on a
tape. Each replay runs the tape on the host, and its results are inputs of the step's program.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Binary: TypeAlias = Callable[[Any, Any], Any]

# Functions that take a tensor with no axes wherever they take a number.
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "lerp", "addcmul", "addcdiv"}


class ScalarTape:
    """Straight-line arithmetic on numbered slots, and the conditions under which it holds.

    `as_tensor` gives the step's input with that number, value and dtype. `refuse` is told of
    whatever the tape cannot repeat.
    """

    def __init__(
        self,
        as_tensor: Callable[[int, float, torch.dtype], torch.Tensor],
        refuse: Callable[[str], None],
    ) -> None:
        self._as_tensor, self.refuse = as_tensor, refuse
        self._values: list[Any] = []
        self._slots: dict[object, int] = {}
        self._steps: list[tuple[int, Binary, int, int]] = []
        self._conditions: dict[int, object] = {}
        self._inputs: list[int] = []
        self._writes: list[tuple[Any, int]] = []

    def apply(self, function: Binary, first: object, second: object) -> "TracedNumber":
        a, b = self._slot(first), self._slot(second)
        if (function, a, b) not in self._slots:
            value = function(self._values[a], self._values[b])
            self._slots[function, a, b] = len(self._values)
            self._steps.append((len(self._values), function, a, b))
            self._values.append(value)
        slot = self._slots[function, a, b]
        return TracedNumber(self, slot, self._values[slot])

    def pin(self, number: "TracedNumber") -> Any:
        """Its plain value, which a replay must find again."""
        self._conditions[number.slot] = number.value
        return number.value

    def write(self, cell: Any, number: "TracedNumber") -> None:
        """`cell[0] = number`, now and after each replay."""
        cell[0] = number.value
        self._writes.append((cell, number.slot))

    def tensor(self, number: "TracedNumber", dtype: torch.dtype) -> torch.Tensor:
        if number.slot not in self._inputs:
            self._inputs.append(number.slot)
        return self._as_tensor(self._inputs.index(number.slot), number.value, dtype)

    def replay(self) -> list[float] | None:
        """The inputs for one more step. None, with nothing changed, if a condition has failed."""
        values = self._values
        try:
            for slot, function, a, b in self._steps:
                values[slot] = function(values[a], values[b])
            for slot, expected in self._conditions.items():
                if values[slot] != expected:
                    return None
            inputs = [float(values[slot]) for slot in self._inputs]
        except (ArithmeticError, LookupError, TypeError):
            return None
        for cell, slot in self._writes:
            cell[0] = values[slot]
        return inputs

    def _slot(self, operand: object) -> int:
        if isinstance(operand, TracedNumber):
            return operand.slot
        key = (type(operand), operand) if isinstance(operand, int | float | str) else id(operand)
        if key not in self._slots:
            self._slots[key] = len(self._values)
            self._values.append(operand)
        return self._slots[key]


def _arithmetic(function: Binary, reflected: bool = False) -> Callable[["TracedNumber", Any], Any]:
    def method(self: "TracedNumber", other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            operand = _operand(self, other)
            return function(other, operand) if reflected else function(operand, other)
        return self.tape.apply(function, *((other, self) if reflected else (self, other)))

    return method


def _comparison(function: Binary) -> Callable[["TracedNumber", Any], Any]:
    def method(self: "TracedNumber", other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return function(float(self), other)
        return self.tape.pin(self.tape.apply(function, self, other))

    return method


class TracedNumber:
    """A number on a tape. It is no float, so nothing can read it without the tape's knowledge."""

    def __init__(self, tape: ScalarTape, slot: int, value: Any) -> None:
        self.tape, self.slot, self.value = tape, slot, value

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __neg__(self) -> "TracedNumber":
        return self.tape.apply(operator.mul, self, -1)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(self.tape.pin(self))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, args = dict(kwargs or {}), list(args)
        if function.__name__.strip("_") in _ARITHMETIC and isinstance(args[0], torch.Tensor):
            for factor in ("alpha", "value"):
                if isinstance(kwargs.get(factor), TracedNumber):
                    args[1] = kwargs.pop(factor) * args[1]
            args = [_operand(x, args[0]) if isinstance(x, TracedNumber) else x for x in args]
        return function(*map(_pinned, args), **{name: _pinned(x) for name, x in kwargs.items()})


def _pinned(x: Any) -> Any:
    return float(x) if isinstance(x, TracedNumber) else x


def _operand(number: TracedNumber, other: torch.Tensor) -> Any:
    if other.is_cpu or not other.is_floating_point():
        return float(number)
    return number.tape.tensor(number, other.dtype)


class TracedCounter(torch.Tensor):  # type: ignore[misc]
    """Stands in for one of an optimizer's numbers that is a tensor on the CPU, such as `step`."""

    plain: torch.Tensor
    number: TracedNumber
    # The plain tensor's memory, and a spare cell that rounds as that does.
    cell: Any
    spare: Any

    @classmethod
    def of(cls, tape: ScalarTape, plain: torch.Tensor) -> "TracedCounter":
        counter: TracedCounter = plain.clone().as_subclass(cls)
        counter.plain = plain
        counter.cell, counter.spare = (x.numpy().reshape(1).data for x in (plain, plain.clone()))
        counter.number = tape.apply(operator.getitem, counter.cell, 0)
        return counter

    def item(self) -> Any:
        return self.number

    def __iadd__(self, other: Any) -> "TracedCounter":
        return self._update(self.number + other)

    def __imul__(self, other: Any) -> "TracedCounter":
        return self._update(self.number * other)

    def _update(self, number: TracedNumber) -> "TracedCounter":
        self.number = number.tape.apply(_rounded, self.spare, number)
        number.tape.write(self.cell, self.number)
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        def plain(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return type(x)(map(plain, x))
            if not isinstance(x, TracedCounter):
                return x
            if function.__name__ != "__get__":
                x.number.tape.refuse(f"its optimizer calls {function.__name__} on a step count")
            return x.plain

        return function(*plain(args), **{name: plain(x) for name, x in (kwargs or {}).items()})


def _rounded(cell: Any, value: float) -> Any:
    cell[0] = value
    return cell[0]
