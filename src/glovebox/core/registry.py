"""Where higher layers register what this one needs of them."""

from collections.abc import Callable
from importlib import import_module
from sys import modules
from types import FunctionType
from typing import Any, Protocol, TypeVar

# Functions on Secrets by their NumPy names: what Python's operators and `np.exp(secret)` call.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
# The packages that fill it as they are imported.
_FUNCTION_PACKAGES = ("glovebox.ops", "glovebox.nn", "glovebox.linalg")

T = TypeVar("T")


def find_function(name: str) -> Callable[..., Any]:
    """FUNCTIONS[name], whichever parts of Glovebox the caller has imported so far."""
    if name not in FUNCTIONS:
        for package in _FUNCTION_PACKAGES:
            import_module(package)
    return FUNCTIONS[name]


def stats_module(name: str) -> Any:
    """A module of `glovebox.stats`, to which a Table hands the calls that have `privacy=`."""
    return import_module(f"glovebox.stats.{name}")


def opaque(thing: T) -> T:
    """Mark a function, or a class's methods, so that TensorFlow's AutoGraph does not rewrite it."""
    for member in vars(thing).values() if isinstance(thing, type) else [thing]:
        if isinstance(member, FunctionType):
            vars(member)["autograph_info__"] = None
    return thing


class FrontEnd(Protocol):
    """A framework whose tensors mix with Secrets."""

    def owns(self, value: object) -> bool:
        """Whether `value` is one of the framework's tensors or variables."""

    def capture(self, value: Any) -> Any:
        """A Secret that holds the present value of `value`."""

    def sizes(self, value: Any) -> Any:
        """A tensor as Python numbers. One that is unknown while tracing is a pending Secret."""

    def is_tracing(self) -> bool:
        """Whether operations are being recorded into a graph instead of run."""

    def step_seed(self, seed: int | None) -> Any:
        """While tracing: a tensor of two integers that changes each time the graph runs."""

    def value(self, tensor: Any) -> Any:
        """A captured tensor as an array."""

    def apply(self, compute: Any, grads: Any, inputs: list[Any], types: list[Any], /) -> list[Any]:
        """`compute(*arrays)` as tensors, with the gradients `grads(index, g, outputs, inputs)`."""

    def release(self, runtime: Any, secrets: list[Any]) -> list[Any]:
        """The Secrets' values as tensors that the framework can differentiate."""


# A front end is loaded only once the user has imported its framework.
_FRONT_ENDS = {"tensorflow": "glovebox.tensorflow.tape"}


def front_ends() -> list[FrontEnd]:
    return [
        (modules.get(ours) or import_module(ours)).FRONT_END
        for framework, ours in _FRONT_ENDS.items()
        if framework in modules
    ]


def front_end_of(value: object) -> FrontEnd | None:
    return next((front for front in front_ends() if front.owns(value)), None)


def tracing_front_end() -> FrontEnd | None:
    return next((front for front in front_ends() if front.is_tracing()), None)
