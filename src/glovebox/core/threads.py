"""How many threads to use. There is one setting for that: the one of NumPy's BLAS."""

import functools
import os
from typing import Any

# In floating-point operations: the least work that is worth waking a thread for.
_SHARD_COST = 1_000_000


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def thread_count() -> int:
    """Set by OMP_NUM_THREADS at start-up, or by threadpoolctl at any time."""
    if counts := [library.num_threads for library in _blas()]:
        return max(1, int(min(counts)))
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(setting)) if setting.isdecimal() else os.cpu_count() or 1


def threads_for(count: int, cost: int) -> int:
    """How many threads `count` items are worth, where one item costs `cost`."""
    shards = min(count, count * cost // _SHARD_COST)
    return min(shards, thread_count()) if shards > 1 else 1
