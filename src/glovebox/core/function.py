"""The decorator that every function on Secrets goes through."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from glovebox.core import tree
from glovebox.core.pending import defer
from glovebox.core.registry import FUNCTIONS, front_end_of, opaque
from glovebox.core.secret import Secret, as_secret
from glovebox.errors import ShapeError

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN = (Secret, int, float, str, slice, np.ndarray, np.generic, np.dtype, type(None))


class _Depth(threading.local):
    inside = False


_depth = _Depth()


def function(body: Callable[P, R]) -> Callable[P, R]:
    """Register `body` under its name, and let it assume that every shape is known.

    The outermost call captures a framework's tensors, waits if a shape is pending, and puts its
    own name and its operands' types into any ShapeError.
    """

    @functools.wraps(body)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if _depth.inside:
            return body(*args, **kwargs)
        operands: list[Secret] = []

        def capture(leaf: Any) -> Any:
            if not isinstance(leaf, _PLAIN) and front_end_of(leaf):
                leaf = as_secret(leaf)
            if isinstance(leaf, Secret):
                operands.append(leaf)
            return leaf

        _depth.inside = True
        try:
            if kwargs or not all(isinstance(arg, _PLAIN) for arg in args):
                args, kwargs = tree.map_leaves(capture, (args, kwargs))
            else:
                operands = [arg for arg in args if isinstance(arg, Secret)]
            if any(secret._node.pending for secret in operands):
                return cast(R, defer(body, args, kwargs))
            return body(*args, **kwargs)
        except ShapeError as error:
            raise ShapeError(f"{body.__name__}({_describe(args, kwargs)}): {error}") from None
        finally:
            _depth.inside = False

    FUNCTIONS.setdefault(body.__name__, wrapper)
    return opaque(wrapper)


def _describe(*arguments: Any) -> str:
    shown = [
        f"{leaf.dtype.name} {leaf.shape}"
        for leaf in tree.leaves(arguments)
        if isinstance(leaf, Secret | np.ndarray)
    ]
    return ", ".join(shown[:6] + ["..."] * (len(shown) > 6))
