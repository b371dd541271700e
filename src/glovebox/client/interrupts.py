"""Keeps Ctrl-C from cutting a message in two, which would end the connection."""

# The `signal` module wraps these in enums, which would add a tenth to a small request's time.
import _signal as signal  # type: ignore[import-not-found]
import _thread
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends. A second one does not wait."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed: list[FrameType | None] = []

    def note(number: int, frame: FrameType | None) -> None:
        if pressed:
            handler(number, pressed.pop())
        else:
            pressed.append(frame)

    try:
        signal.signal(signal.SIGINT, note)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(signal.SIGINT, pressed[0])


def reraise_later() -> None:
    """Raise Ctrl-C again soon. In a finalizer, Python would only print the error and go on."""
    threading.Timer(0.01, _thread.interrupt_main).start()
