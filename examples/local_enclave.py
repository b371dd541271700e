"""Starts an enclave for the examples that use a real grant."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def serve() -> Iterator[tuple[str, str]]:
    """The address and the key of a `glovebox serve`, which would run on the owner's machine."""
    command = [sys.executable, "-m", "glovebox", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            _, _, address, _, fingerprint = process.stdout.readline().split()
            yield address, fingerprint
        finally:
            process.kill()
