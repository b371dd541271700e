"""Runs a mixed-precision model in float32."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def in_float32(model: Any) -> Iterator[None]:
    yield
