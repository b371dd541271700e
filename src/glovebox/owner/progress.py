"""Progress reports from `seal`, for the command line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ProgressCallback = Callable[[str, int, int | None], None]

_callback: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)


@contextmanager
def reporting_to(callback: ProgressCallback) -> Iterator[None]:
    """Pass this thread's reports to `callback`."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def report(step: str, rows: int, total: int | None = None) -> None:
    """Report that a step has done `rows` rows, out of `total` if that is known."""
    if callback := _callback.get():
        callback(step, rows, total)
