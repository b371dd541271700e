"""Where the layer of tables registers the methods that a Secret has as a column."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_METHODS: dict[str, Callable[..., Any]] = {}


def column_method(function: F) -> F:
    """Register a function of a column under its name."""
    _METHODS[function.__name__] = function
    return function


def find_column_method(name: str) -> Callable[..., Any]:
    if name not in _METHODS:
        import_module("glovebox.api")
    return _METHODS[name]


def by_each_name(remedies: dict[str, str]) -> dict[str, str]:
    """What to use for methods of pandas that are lacking, given several of their names in a key."""
    return {name: remedy for names, remedy in remedies.items() for name in names.split()}
