"""Counts the enclave's memory, so that a request is refused from its shapes before it allocates."""

import ctypes
import os
import threading

from glovebox.wire.codec import NoRoomError


def default_limit() -> int:
    """Half of the machine's memory, which leaves room for the temporary arrays of kernels."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def keep_freed_memory() -> None:
    """Have glibc keep what a run frees for the next, as a fresh page costs more than its use."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(arena_max, 1)
        tune(mmap_threshold, 32 << 20)
        tune(trim_threshold, 128 << 20)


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
