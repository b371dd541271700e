"""Keeping a file that is being written from outliving its process."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

# These end a process without unwinding it. SIGINT raises an exception, unless told otherwise.
_ENDING_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM")
# `read` gets a line if the writer lives to send one, and the end of the pipe if it dies.
_WATCH = 'trap "" HUP INT QUIT TERM; read -r done || command -p rm -f -- "$@"'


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
def removing(*drafts: Path, secret: bool) -> Iterator[None]:
    """Remove `drafts` when the block ends, and `secret` ones also if the process dies within it.

    A signal handler removes them before the process is gone. No handler runs for SIGKILL, and only
    the main thread can set one, so another process watches too.
    """
    with ExitStack() as guards:
        if secret:
            guards.enter_context(_watched(drafts))
            guards.enter_context(_handling_signals(drafts))
        guards.callback(_remove, drafts)
        yield


def _remove(drafts: Sequence[Path]) -> None:
    # Unlinking a missing file has other errors too, as in a folder that is read-only.
    for draft in filter(os.path.lexists, drafts):
        draft.unlink()


@contextmanager
def _handling_signals(drafts: Sequence[Path]) -> Iterator[None]:
    """Signals that the program handles or ignores, as under nohup, are left to it."""

    def end(number: int, _: FrameType | None) -> None:
        with suppress(OSError):
            _remove(drafts)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # The first process of a container survives the signal.

    with ExitStack() as handlers:
        with suppress(ValueError):  # This is not the main thread.
            for number in signal.Signals:
                if number.name in _ENDING_SIGNALS and signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, end)
                    handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextmanager
def _watched(drafts: Sequence[Path]) -> Iterator[None]:
    try:
        # In a session of its own, so that a signal to the writer's process group misses it.
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCH, "sh", *drafts],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError:
        watcher = None  # There is no shell, or no room for a process.
    try:
        yield
    finally:
        if watcher:
            watcher.communicate(b"\n")
