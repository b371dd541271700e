"""The decorator that every function on Secrets goes through."""

import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from glovebox.core import tree
from glovebox.core.pending import defer
from glovebox.core.registry import FUNCTIONS, front_end_of, opaque
from glovebox.core.secret import Secret, node_of
from glovebox.errors import ShapeError

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN = (Secret, int, float, str, slice, np.ndarray, np.generic, np.dtype, type(None))
# Parameters that are sizes or axes. A framework's tensor there is a number, not an operand.
_STATIC = {
    *("axes", "axis", "depth", "dilations", "indices_or_sections", "ksize", "noise_shape"),
    *("output_shape", "pad_width", "reps", "shape", "stride", "strides"),
}
# Options of NumPy's and TensorFlow's that change nothing here: with these values, or with any.
_IGNORED: dict[str, tuple[Any, ...]] = {
    "data_format": (None, "NWC", "NHWC", "NDHWC"),
    "kind": (),
    "name": (),
    "optimize": (),
    "order": (None, "C"),
    "out": (None,),
    "stable": (),
}
_ALIASES = {"a_min": "min", "a_max": "max"}


class _Depth(threading.local):
    inside = False


_depth = _Depth()


def function(body: Callable[P, R]) -> Callable[P, R]:
    """Register `body` under its name, and let it assume that every shape is known.

    The outermost call captures a framework's tensors, waits if a shape is pending, and puts its
    own name and its operands' types into any ShapeError.
    """

    names = list(inspect.signature(body).parameters)

    @functools.wraps(body)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _depth.inside:
            return body(*args, **kwargs)
        _depth.inside = True
        try:
            operands: Any = args
            if kwargs or not all(isinstance(arg, _PLAIN) for arg in args):
                args = tuple(map(_capture, itertools.chain(names, itertools.repeat("")), args))
                kwargs = {name: _capture(name, value) for name, value in _needed(kwargs)}
                operands = tree.leaves((args, kwargs))
            if any(isinstance(leaf, Secret) and node_of(leaf).pending for leaf in operands):
                return defer(body, args, kwargs)
            return body(*args, **kwargs)
        except ShapeError as error:
            raise ShapeError(f"{body.__name__}({_describe(args, kwargs)}): {error}") from None
        finally:
            _depth.inside = False

    FUNCTIONS.setdefault(body.__name__, wrapper)
    return cast(Callable[P, R], opaque(wrapper))


def _capture(name: str, argument: Any) -> Any:
    def capture(leaf: Any) -> Any:
        if isinstance(leaf, _PLAIN) or (front := front_end_of(leaf)) is None:
            return leaf
        return front.sizes(leaf) if name in _STATIC else front.capture(leaf)

    return tree.map_leaves(capture, argument)


def _needed(options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if name not in _IGNORED:
            yield _ALIASES.get(name, name), value
        elif _IGNORED[name] and not (isinstance(value, str | None) and value in _IGNORED[name]):
            raise ShapeError(f"{name} can only be {' or '.join(map(repr, _IGNORED[name]))} here")


def _describe(*arguments: Any) -> str:
    shown = [
        f"{leaf.dtype.name} {leaf.shape}"
        for leaf in tree.leaves(arguments)
        if isinstance(leaf, Secret | np.ndarray)
    ]
    return ", ".join(shown[:6] + ["..."] * (len(shown) > 6))
