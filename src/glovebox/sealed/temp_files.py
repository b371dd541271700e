"""Temporary files that do not outlive the process that writes them."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

# These end a process without unwinding it. SIGINT raises an exception, unless told otherwise.
_FATAL_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM")
# `read` gets a line if the writer lives to send one, and the end of the pipe if it dies.
_WATCHDOG_SCRIPT = 'trap "" HUP INT QUIT TERM; read -r done || command -p rm -f -- "$@"'


def open_unnamed(folder: Path, mode: int) -> int | None:
    """A new file that vanishes with its descriptor. None where the system has no such files."""
    if hasattr(os, "O_TMPFILE"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


def link_unnamed(descriptor: int, path: Path) -> bool:
    """Name an unnamed file. False if the name is taken, or without /proc or hard links."""
    try:
        # The descriptor only makes Python call linkat(2): link(2) would not follow /proc's link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
    except OSError:
        return False
    return True


@contextmanager
def removing(*paths: Path, secret: bool) -> Iterator[None]:
    """Remove `paths` when the block ends and, if `secret`, also if the process dies within it.

    A signal handler removes them before the process is gone. No handler runs for SIGKILL, and only
    the main thread can set one, so a watchdog process is started too, except on Windows.
    """
    with ExitStack() as guards:
        if secret:
            if sys.platform != "win32":
                guards.enter_context(_watchdog(paths))
            guards.enter_context(_handling_signals(paths))
        guards.callback(_remove, paths)
        yield


def _remove(paths: Sequence[Path]) -> None:
    # Not `missing_ok`: unlinking a missing file can raise other errors, as in a read-only folder.
    for path in filter(os.path.lexists, paths):
        path.unlink()


@contextmanager
def _handling_signals(paths: Sequence[Path]) -> Iterator[None]:
    """Signals that the program handles or ignores, as under nohup, are left to it."""

    def clean_up_and_die(number: int, _: FrameType | None) -> None:
        with suppress(OSError):
            _remove(paths)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # PID 1 of a container survives the signal.

    with ExitStack() as handlers:
        with suppress(ValueError):  # This is not the main thread.
            for number in signal.Signals:
                if number.name in _FATAL_SIGNALS and signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, clean_up_and_die)
                    handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextmanager
def _watchdog(paths: Sequence[Path]) -> Iterator[None]:
    try:
        # In a session of its own, so that a signal to the writer's process group misses it.
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError:
        watchdog = None  # There is no shell, or the process limit is reached.
    try:
        yield
    finally:
        if watchdog:
            watchdog.communicate(b"\n")
