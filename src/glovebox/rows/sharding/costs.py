"""Whether a pass gains from being sharded, and where to cut it.

Times are estimates in nanoseconds. They follow from shapes and from the pool's size, and never from
which members are alive, so a pass adds up the same terms in the same order whoever is lost.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

# What a unit of `Op.cost` takes on one thread.
UNIT_TIME = 0.5
# For a byte of a block that an enclave reads, and for one that it seals or opens in a parcel.
READ_TIME, PARCEL_TIME = 0.7, 1.5
# What the driver spends on a whole pass, and on each shard.
_PASS_TIME, _JOB_TIME = 20e6, 2e6
# A shard should take about this long: it is what a lost member wastes, and how Ctrl-C may lag.
_SHARD_TIME = 400e6
# With several shards each, a fast member can take some of a slow one's.
_LEAST_SHARDS = 2
# Sharding must promise to be this many times as fast, since the estimates are rough.
_LEAST_GAIN = 1.2
_forced = ContextVar("forced", default=False)


@contextmanager
def always_shard() -> Iterator[None]:
    """For tests and benchmarks: shard every pass that can be sharded, whatever that costs."""
    token = _forced.set(True)
    try:
        yield
    finally:
        _forced.reset(token)


def is_forced() -> bool:
    return _forced.get()


class PassTimes(NamedTuple):
    """On one enclave; and if it is sharded, on all members together and on the lead alone."""

    alone: float
    members: float
    lead: float

    def pay(self, members: int, shards: int) -> bool:
        shared = self.members / min(members, shards)
        return is_forced() or (
            _LEAST_GAIN * (_PASS_TIME + shards * _JOB_TIME + shared + self.lead) < self.alone
        )


def shard_bounds(units: int, most: int, time: float, members: int) -> list[int]:
    """Where even shards of at most so many units start and end. Each member can have as many."""
    each = max(_LEAST_SHARDS, time / members / _SHARD_TIME, units / most / members)
    shards = min(units, members * math.ceil(each))
    return [units * shard // shards for shard in range(shards + 1)]


def cut(units: range, most: int) -> list[range]:
    """Into as few parts as can be. They have at most two sizes, and each size needs a program."""
    parts = -(-len(units) // most)
    ends = (units.start + len(units) * part // parts for part in range(parts + 1))
    return list(itertools.starmap(range, itertools.pairwise(ends)))
