"""Spreads Python functions over threads. The enclave uses only the pool of the C++ core."""

import contextvars
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from glovebox.core.threads import thread_count, threads_for

# More shards than threads, so that a core that is held up takes fewer of them.
_SHARDS_PER_THREAD = 4
# But each shard waits for the GIL, so those extra ones must be long.
_EXTRA_SHARD_COST = 4_000_000


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(os.cpu_count() or 1, thread_count()), "glovebox")


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def shard(work: Callable[[slice], None], count: int, cost: int) -> None:
    """Call `work` on slices that cover range(count), where one item costs `cost`.

    The calling thread takes part, and does a small job alone. An error is raised once all is quiet.
    """
    if (threads := threads_for(count, cost)) == 1:
        return work(slice(0, count))
    each = min(max(count * cost // (threads * _EXTRA_SHARD_COST), 1), _SHARDS_PER_THREAD)
    size = -(-count // (threads * each))
    # Whole groups of the widest vector, where that leaves the shards about even.
    size += -size % 16 if size > 64 else 0
    starts = iter(range(0, count, size))

    def drain() -> None:
        try:
            for start in starts:
                work(slice(start, start + size))
        finally:
            for _ in starts:  # After an error, the others take no more.
                pass

    helpers = [_pool().submit(contextvars.copy_context().run, drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
