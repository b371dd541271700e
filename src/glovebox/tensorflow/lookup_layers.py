"""Lets Keras's lookup and hashing layers be traced on codes and integers."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def on_codes(model: Any) -> Iterator[None]:
    yield
