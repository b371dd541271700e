"""Progress reports from long calls, and the line of a terminal that shows them."""

import sys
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


@contextmanager
def progress_line(unit: str = "row", always: bool = False) -> Iterator[ProgressCallback]:
    """Show each step and its count on one line of stderr, if that is a terminal; then erase it."""
    width = 0

    def show(step: str, done: int, total: int | None) -> None:
        nonlocal width
        if always or sys.stderr.isatty():
            count = total or done
            amount = f"{count:,} {unit}{'' if count == 1 else 's'}"
            text = f"{step}: {100 * done // total}% of {amount}" if total else f"{step}: {amount}"
            width = max(width, len(text))
            print(f"\r{text:<{width}}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if width:
            print(f"\r{'':<{width}}\r", end="", file=sys.stderr, flush=True)
