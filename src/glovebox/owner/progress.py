"""Telling the command line how far a sealing has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Watcher = Callable[[str, int, int | None], None]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    """Pass this thread's reports to `watcher`."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report(step: str, rows: int, total: int | None = None) -> None:
    """Say that a step has done so many rows, out of `total` if that is known."""
    if watcher := _watcher.get():
        watcher(step, rows, total)
