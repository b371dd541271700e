"""Calls a function of Secrets many times, and records it only once for each set of types."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from glovebox.client.runtime import Runtime
from glovebox.core import tree
from glovebox.core.lower import lower
from glovebox.core.program import Program
from glovebox.core.secret import Secret, placeholder, type_of
from glovebox.core.types import TensorType

T = TypeVar("T")


class _CompiledCall(NamedTuple):
    program: Program
    constants: list[Any]
    # The function's result, over placeholders.
    result: Any
    types: list[TensorType]
    # Stands for the program in the session's cache.
    key: object


class Compiler:
    """Arguments and results are nests of Secrets. An argument may hold arrays, and both None.

    A function must be hashable, and use no Secret but its arguments.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._recordings: dict[object, _CompiledCall] = {}

    def __call__(self, function: Callable[..., T], *args: Any) -> T:
        """One round trip, if the arguments have been computed."""
        runtime, leaves = self._runtime, tree.leaves(args)
        types = tuple(None if x is None else TensorType(x.shape, x.dtype) for x in leaves)
        if (recording := self._recordings.get((function, types))) is None:
            recording = self._recordings[function, types] = _record(function, args, types)
        handles = iter(runtime.handles([x for x in leaves if isinstance(x, Secret)]))
        inputs = [next(handles) if isinstance(x, Secret) else x for x in leaves if x is not None]
        program, constants, result, kept, key = recording
        outputs = runtime.session.run(program, inputs + constants, kept, key=key)
        stored = map(runtime.stored, outputs)
        found: T = tree.map_leaves(lambda x: None if x is None else next(stored), result)
        return found


def _record(
    function: Callable[..., Any], args: Any, types: tuple[TensorType | None, ...]
) -> _CompiledCall:
    inputs = [None if type is None else placeholder(type) for type in types]
    result = function(*tree.rebuild(args, inputs))
    outputs = [x for x in tree.leaves(result) if x is not None]
    first = [x for x in inputs if x is not None]
    program, sources = lower(outputs, first)
    return _CompiledCall(
        program, sources[len(first) :], result, list(map(type_of, outputs)), object()
    )
