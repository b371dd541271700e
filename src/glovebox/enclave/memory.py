"""Counts the enclave's memory, so that a request is refused from its shapes before it allocates."""

import os
import threading

from glovebox.wire.codec import NoRoomError


def default_limit() -> int:
    """Half of the machine's memory, which leaves room for the temporary arrays of kernels."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


class Memory:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        # Re-entrant: the garbage collector may end a lease while the lock is held.
        self.lock = threading.RLock()


class Lease:
    """Bytes that count against the limit for as long as this object lives."""

    def __init__(self, memory: Memory, size: int) -> None:
        self._memory, self._size = memory, 0
        with memory.lock:
            if size > memory.limit - memory.used:
                raise NoRoomError(
                    f"this request needs {size:,} bytes, and the enclave has "
                    f"{memory.limit - memory.used:,} of {memory.limit:,} free. Use smaller "
                    "batches or fewer columns, or drop Secrets that are no longer needed"
                )
            memory.used += size
            self._size = size

    def __del__(self) -> None:
        with self._memory.lock:
            self._memory.used -= self._size
