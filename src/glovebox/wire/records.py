"""Typed messages: a record's annotations are its schema, and `parse` is the only check of it."""

import dataclasses
import inspect
import operator
import typing
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Annotated, Any, ClassVar, Self, Union

from glovebox.errors import EnclaveError
from glovebox.wire.codec import Message


@typing.dataclass_transform(frozen_default=True, eq_default=False)
class Record:
    """Each subclass is a frozen dataclass. It has no repr, as it may hold a token or a grant.

    A field that holds its default is not sent. A parsed record's sequences are tuples.
    """

    _schema: ClassVar[list[tuple[str, Any, Callable[[Any], bool]]]]  # Name, default and check.

    def __init_subclass__(cls: Any) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))
        cls._schema = [(field.name, field.default, _compile_check(field.type)) for field in fields]

    @classmethod
    def parse(cls, message: Message) -> Self:
        """Unknown fields are ignored. A missing one reads as its default, or else as None."""
        record = object.__new__(cls)
        for name, default, check in cls._schema:
            value = message.get(name, None if default is dataclasses.MISSING else default)
            if not check(value):
                expected = inspect.formatannotation(typing.get_type_hints(cls)[name])
                raise EnclaveError(f"malformed message: {name} must be of type {expected}")
            record.__dict__[name] = value
        return record

    def to_message(self) -> Message:
        held = self.__dict__
        return {name: held[name] for name, default, _ in self._schema if held[name] is not default}


def _compile_check(annotation: Any) -> Callable[[Any], bool]:
    """Types must match exactly, so a bool is no int. `Annotated` gives an array's dtype."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return lambda x: True
    if classes := _classes(annotation):
        return lambda x: type(x) in classes
    if origin is Sequence and (classes := _classes(args[0])):  # Most fields: no call for each item.
        return lambda x: type(x) is tuple and classes.issuperset(map(type, x))
    if origin is Annotated:
        return lambda x: type(x) is args[0] and x.dtype == args[1]
    checks, size = list(map(_compile_check, args)), len(args)
    if origin is Sequence:
        return lambda x: type(x) is tuple and all(map(checks[0], x))
    if origin is tuple:
        return lambda x: type(x) is tuple and len(x) == size and all(map(operator.call, checks, x))
    if origin in (Union, UnionType) and size == 2:
        return lambda x: checks[0](x) or checks[1](x)
    raise TypeError(f"a record cannot have a field of type {annotation}")


def _classes(annotation: Any) -> set[type]:
    """The classes that it allows, if it is a plain class or a union of such. Otherwise none."""
    found = set(annotation.__args__) if isinstance(annotation, UnionType) else {annotation}
    return found if all(type(item) is type for item in found) else set()
