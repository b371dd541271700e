"""Traces Keras's recurrent layers."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def as_scans(model: Any) -> Iterator[None]:
    yield
