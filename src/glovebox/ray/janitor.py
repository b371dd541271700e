"""A process that clears up after a local cluster whose driver was killed.

Ray's main processes die with the driver, but its agents would linger for a minute, and its folder
for good. This file is run by its path, so that the process does not load Ray.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def watched(folder: Path) -> Iterator[None]:
    """For the cluster that this process has started in `folder`. End the cluster in the block."""
    pids = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(f"{folder}{os.sep}" in argument for argument in child.cmdline()):
                pids += [own.pid for own in (child, *child.children(recursive=True))]
    command = [sys.executable, "-P", __file__, str(folder), *map(str, pids)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as janitor:
        try:
            yield
        finally:
            # A line, and not only the pipe's end: a fork of this process may hold the pipe open.
            janitor.communicate(b"\n")


def _clear_up(folder: str, pids: list[int]) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(pid))
    sys.stdin.readline()
    for process in processes:
        with suppress(psutil.Error):  # It refuses if the id has passed to another process.
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clear_up(sys.argv[1], list(map(int, sys.argv[2:])))
