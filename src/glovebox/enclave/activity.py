"""Which connections are at work, so that one that lacks memory can tell whether to wait."""

import math
import time
from dataclasses import dataclass

from glovebox.enclave.memory import Memory, MemoryPool

# A connection that has asked for nothing for this long may never give its reservation back.
_IDLE_SECONDS = 20.0


@dataclass(eq=False)
class Client:
    pool: MemoryPool
    in_request: bool = False
    # When its last request ended, not counting those refused for memory. So clients that all wait
    # for each other's memory come to count as idle, and one of them gives up: no deadlock.
    served_at: float = -math.inf

    @property
    def is_working(self) -> bool:
        between_requests = time.monotonic() - self.served_at < _IDLE_SECONDS
        return self.in_request or (between_requests and bool(self.pool.reservations))


class Clients:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._clients: set[Client] = set()

    def add(self) -> Client:
        with self._memory.lock:
            self._clients.add(client := Client(MemoryPool(self._memory)))
        return client

    def remove(self, client: Client) -> None:
        with self._memory.lock:
            self._clients.remove(client)

    def held_by_others_at_work(self, asking: Client) -> int:
        """The bytes that other clients may give back when their present work ends."""
        with self._memory.lock:
            return sum(c.pool.claim for c in self._clients if c is not asking and c.is_working)
