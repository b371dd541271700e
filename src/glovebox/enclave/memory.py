"""Counts the enclave's memory, so that a request is refused from its shapes before it allocates."""

import ctypes
import os
import threading

import numpy as np

from glovebox.wire.codec import NoRoomError

_SMALLEST_PROBE = 1 << 20


def default_limit() -> int:
    """Half of the machine's memory, which leaves room for the interpreter and other programs."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for the next run: a page fault costs more than a page's use."""
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(arena_max, 1)
        tune(mmap_threshold, 32 << 20)
        tune(trim_threshold, 128 << 20)


def probe(size: int) -> None:
    """Raise MemoryError now if allocating would. Later, it would waste budget or void a grant."""
    if size >= _SMALLEST_PROBE:
        np.empty(size, np.uint8)


def out_of_memory() -> NoRoomError:
    return NoRoomError(
        "the enclave's machine has less memory than its limit promises. Use smaller batches or "
        "fewer columns, and ask its operator to lower `serve --memory`"
    )


class Memory:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        # Re-entrant: the garbage collector may end a lease while the lock is held.
        self.lock = threading.RLock()

    @property
    def free(self) -> int:
        return self.limit - self.used

    def require(self, size: int) -> None:
        if size > (free := self.free):
            raise NoRoomError(
                f"this request needs {size:,} bytes, and the enclave has {free:,} of "
                f"{self.limit:,} free. Use smaller batches or fewer columns, or drop Secrets that "
                "are no longer needed",
                shortfall=size - free,
            )

    def charge(self, size: int) -> None:
        """Count so many bytes more, or fewer. The caller holds the lock."""
        self.used += size


class MemoryPool(Memory):
    """The part of `parent` that one connection or one private run has.

    The parent is charged the pool's `claim`: what it uses, or what is reserved for it if that is
    more. So its leases come out of its reservations first, and go back to them.
    """

    def __init__(self, parent: Memory) -> None:
        super().__init__(parent.limit)
        self.parent, self.lock = parent, parent.lock
        self.claim = 0
        # For each live reservation, the level of `used` up to which leases are sure to succeed.
        self.reservations: list[int] = []

    @property
    def free(self) -> int:
        return self.claim - self.used + self.parent.free

    def charge(self, size: int) -> None:
        reserved = max(self.reservations, default=0)
        # No calls until the counts agree again: the garbage collector could end a lease in one.
        self.used += size
        claim = self.used if self.used > reserved else reserved
        change, self.claim = claim - self.claim, claim
        self.parent.charge(change)


class Lease:
    """Bytes that count against the limit for as long as this object lives."""

    def __init__(self, memory: Memory, size: int) -> None:
        self._memory, self._size = memory, 0
        with memory.lock:
            memory.require(size)
            memory.charge(size)
            self._size = size

    def __del__(self) -> None:
        with self._memory.lock:
            self._memory.charge(-self._size)


class Reservation:
    """While this object lives, the pool can have `size` bytes more than it uses now."""

    def __init__(self, pool: MemoryPool, size: int) -> None:
        self._pool, self._level = pool, -1
        with pool.lock:
            pool.require(size)
            self._level = pool.used + size
            pool.reservations.append(self._level)
            pool.charge(0)

    def __del__(self) -> None:
        if self._level >= 0:
            with self._pool.lock:
                self._pool.reservations.remove(self._level)
                self._pool.charge(0)
