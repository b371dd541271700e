"""Whether a step gains from being split. Times are estimates in nanoseconds, from shapes alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from glovebox.core.program import Program, check, total_cost
from glovebox.training.parallel.exchanges import BYTE_TIME, ROUND_TIME, exchange_time
from glovebox.training.parallel.partition import BatchSplit, Partition
from glovebox.training.parallel.stages import levels, needed_nodes

# What a unit of `Op.cost` takes on one thread.
_UNIT_TIME = 0.5
# A split must promise to be this many times as fast, since the estimates are rough.
_LEAST_GAIN = 1.1
# A round trip lasts at least this long, and so many times as long as handing back its state.
_TRIP_TIME, _TRIP_RATIO = 1.5e9, 25
_forced = ContextVar("forced", default=False)


@contextmanager
def always_split() -> Iterator[None]:
    """For tests and benchmarks: split every step of two or more rows, whatever that costs."""
    token = _forced.set(True)
    try:
        yield
    finally:
        _forced.reset(token)


class SplitCosts:
    """`threads` are each member's."""

    def __init__(self, program: Program, carried: int, split: BatchSplit, threads: int) -> None:
        self._program, self._split, self._unit = program, split, _UNIT_TIME / threads
        self._whole = total_cost(program, check(program)) * self._unit
        self._state_bytes = sum(type.nbytes for type in program.inputs[:carried])
        self._step: float | None = None

    def pays(self, steps: int) -> bool:
        """Whether a round trip of so many steps is faster on the pool."""
        if self._split.shards < 2:
            return False
        if _forced.get():
            return True
        if self._whole < ROUND_TIME:  # Which saves partitioning a small step.
            return False
        return _LEAST_GAIN * (steps * self._step_time() + self._trip_time()) < steps * self._whole

    def steps_per_round_trip(self) -> int:
        return max(1, int(max(_TRIP_TIME, _TRIP_RATIO * self._trip_time()) // self._step_time()))

    def _trip_time(self) -> float:
        return 2 * ROUND_TIME + 2 * self._state_bytes * BYTE_TIME

    def _step_time(self) -> float:
        """On the last shard, which is the largest. A member copies its state in every step."""
        if self._step is None:
            shards = self._split.shards
            partition = Partition(self._program, self._split, shards - 1)
            nodes = [node for node in needed_nodes(partition) if node.inputs]
            work = sum(node.op.cost(node.type, *[x.type for x in node.inputs]) for node in nodes)
            self._step = ROUND_TIME + (work + self._state_bytes // 4) * self._unit
            self._step += sum(exchange_time(level, shards) for level in levels(partition))
        return self._step
