"""How a command that fails ends: one line on stderr, and an exit status."""

import errno
import os
import sys

from glovebox.cli.display import printable
from glovebox.errors import Error

_REMEDIES = {
    errno.ENOENT: "Check the path.",
    errno.ENOTDIR: "Check the path.",
    errno.EISDIR: "Give the path of a file.",
    errno.EEXIST: "Choose another output with -o.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose another output with -o.",
    errno.ENOSPC: "Free some space, or choose another output with -o.",
}


def report_failure(error: Error | OSError | ModuleNotFoundError | KeyboardInterrupt) -> int:
    """Print what went wrong, and return the exit status."""
    if isinstance(error, KeyboardInterrupt):
        return _fail("Interrupted.", 130)
    if isinstance(error, BrokenPipeError):
        # The reader has gone, as after `| head`. Python flushes once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    if isinstance(error, Error):
        return _fail(str(error))
    if isinstance(error, ModuleNotFoundError):
        if error.name != "resource":
            raise error
        return _fail("An enclave or a worker does not run on Windows. Use Linux or WSL for it.")
    where = f"{error.filename}: " if error.filename else ""
    remedy = _REMEDIES.get(error.errno or 0, "")
    return _fail(f"{where}{error.strerror or error}. {remedy}".strip())


def _fail(message: str, status: int = 1) -> int:
    print(f"glovebox: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return status
