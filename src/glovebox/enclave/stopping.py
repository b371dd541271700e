"""Ends a request that its host no longer waits for."""

from glovebox.errors import EnclaveError


class Stopped(EnclaveError):
    """Only the host decides whether this is raised, so it voids no grant. It refunds nothing."""


class Stop:
    """Set by one thread, and polled between kernels by another and by the C++ core."""

    def __init__(self) -> None:
        self.flag = bytearray(1)

    def set(self) -> None:
        self.flag[0] = 1

    def clear(self) -> None:
        self.flag[0] = 0

    def check(self) -> None:
        if self.flag[0]:
            raise Stopped("the request was stopped, as the host sent more before its reply")
