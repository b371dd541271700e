"""Changes a Keras object for the length of a trace."""

import contextlib
from collections.abc import Iterator
from typing import Any

_MISSING = object()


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
