"""Starts an enclave as a child process."""

import os
import secrets
import select
import subprocess
import sys
from collections.abc import Callable

from glovebox.errors import EnclaveError

_COMMAND = (sys.executable, "-P", "-m", "glovebox.enclave")


class Child:
    """The same server that runs remotely, on a loopback port and behind a random token.

    It is a new program, never a fork: TensorFlow's threads would not survive one. A pool's
    member also sets where it listens, its limits, and what the new process does `before` it starts.
    """

    def __init__(
        self,
        timeout: float,
        listen: str = "127.0.0.1:0",
        memory: int | None = None,
        threads: int | None = None,
        before: Callable[[], object] | None = None,
    ) -> None:
        if not hasattr(select, "poll"):
            raise EnclaveError(
                "an enclave does not run on Windows. Use Linux or WSL for it. The owner's "
                "commands do work here"
            )
        self.token = secrets.token_hex(32)
        self._parent = os.getpid()
        self._settings = f"{self._parent} {self.token} {listen} {memory or 0}\n"
        variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        if threads is not None:
            variables |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
        try:
            self.process = subprocess.Popen(
                _COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env={**os.environ, **variables},
                preexec_fn=before,
                start_new_session=True,  # Ctrl-C in the terminal is for the host alone.
            )
        except OSError as error:
            raise EnclaveError(f"cannot start the embedded enclave: {error}") from None
        try:
            self.address, self.fingerprint = self._greeting(timeout)
        except BaseException:
            self.stop()
            raise

    def _greeting(self, timeout: float) -> tuple[str, str]:
        assert self.process.stdin
        assert self.process.stdout
        poll = select.poll()
        poll.register(self.process.stdout, select.POLLIN)
        try:
            self.process.stdin.write(self._settings.encode())
            while poll.poll(1000 * timeout) and (line := self.process.stdout.readline()):
                match line.decode(errors="replace").split():
                    case ["listening", "on", address, "key", fingerprint]:
                        return address, fingerprint
        except BrokenPipeError:
            pass
        raise EnclaveError(
            f"the embedded enclave exited, or did not start within {timeout:g} s. Its own "
            "messages are on standard error; `glovebox serve` runs the same program by hand"
        )

    def stop(self) -> None:
        if os.getpid() == self._parent:
            with self.process:
                self.process.kill()
