"""Changes an object or a class of Keras's or TensorFlow's for the length of a trace."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tensorflow as tf

F = TypeVar("F", bound=Callable[..., Any])

_MISSING = object()
# Held while a class is patched, so that patches are undone in the reverse of their order.
_CLASSES = threading.RLock()


def unconverted(function: F) -> F:
    """For our own code that traced code calls. AutoGraph would rewrite it, and all it calls."""
    marked: F = tf.autograph.experimental.do_not_convert(function)
    return marked


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute within the block, bypassing Keras's attribute tracking."""
    old = vars(owner).get(name, _MISSING)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if old is _MISSING:
            del vars(owner)[name]
        else:
            vars(owner)[name] = old


@contextlib.contextmanager
def patched_class(owner: type, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method or a property's getter within the block, for this thread alone.

    `replacement` gets the original function, and then that function's arguments.
    """
    with _CLASSES:
        old, thread = vars(owner)[name], threading.get_ident()
        original: Any = old.fget if isinstance(old, property) else old

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        setattr(owner, name, old.getter(dispatch) if isinstance(old, property) else dispatch)
        try:
            yield
        finally:
            setattr(owner, name, old)
