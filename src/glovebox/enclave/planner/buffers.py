"""Groups tasks into stages, and gives each block a buffer, reusing those no longer needed."""

import bisect
from collections import Counter
from collections.abc import Sequence

from glovebox.enclave.planner.fusion import COPY
from glovebox.enclave.planner.tasks import Kind, Stage, Task

# A task that writes more bytes than this keeps all threads busy by itself.
_SMALL_BYTES = 1 << 18
_MAX_STAGE_TASKS = 64


def group(stages: Sequence[Stage], sizes: Sequence[int]) -> list[Stage]:
    """Small neighbours that do not depend on each other, such as many updates, run together."""
    grouped: list[Stage] = []
    written: set[int] | None = None
    for stage in stages:
        writes = {y.block for task in stage for y in task.writes}
        reads = {x.block for task in stage for x in task.reads}
        small = isinstance(stage[0].kernel, Kind) and max(sizes[b] for b in writes) <= _SMALL_BYTES
        room = written is not None and len(grouped[-1]) < _MAX_STAGE_TASKS
        if small and room and written and written.isdisjoint(reads | writes):
            grouped[-1] += stage
            written |= writes
        else:
            grouped.append(list(stage))
            written = writes if small else None
    return grouped


class Buffers:
    """`buffer_of` gives each block's buffer, and `sizes` the bytes to allocate for each buffer.

    Inputs come first. The first `owned` are copied into theirs, and the others are read-only. In a
    loop, the stages from `repeated` on run again and again.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        blocks: Sequence[int],
        outputs: Sequence[int],
        inputs: int,
        owned: int,
        repeated: int,
    ) -> None:
        self.buffer_of = {block: block for block in range(inputs)}
        self.sizes = [size if block < owned else 0 for block, size in enumerate(blocks[:inputs])]
        self._blocks, self._owned = blocks, owned
        self._free: list[tuple[int, int]] = []
        # A loop's new state should take the buffer of its old state, which saves a copy.
        self._preferred = {
            b: slot for slot, b in enumerate(outputs[:owned]) if blocks[b] == blocks[slot]
        }
        self._vacant: set[int] = set()
        if empty := [block for block in range(inputs, len(blocks)) if not blocks[block]]:
            self.buffer_of.update(dict.fromkeys(empty, inputs))  # No task writes these.
            self.sizes.append(0)

        first_use, last_use = dict[int, int](), dict[int, int]()
        for time, stage in enumerate(stages):
            for block in _touched(stage):
                early = block >= inputs and first_use.setdefault(block, time) < repeated <= time
                last_use[block] = len(stages) if early else time
        last_use.update(dict.fromkeys(outputs, len(stages)))
        for time, stage in enumerate(stages):
            users = Counter(_touched(stage))
            dying = {b for b in users if last_use[b] == time and not owned <= b < inputs}
            dying = {block for block in dying if blocks[block]}
            for task in stage:
                reusable = {b for b in _may_overwrite(task, blocks) if b in dying and users[b] == 1}
                dying -= self._assign(task, reusable)
            for block in sorted(dying):
                self._release(self.buffer_of[block])

    def _assign(self, task: Task, reusable: set[int]) -> set[int]:
        """Give buffers to the blocks that `task` makes. Returns the `reusable` blocks it took."""
        taken: set[int] = set()
        new = [y.block for y in task.writes if y.block not in self.buffer_of]
        for block in sorted(new, key=lambda block: block not in self._preferred):
            size, preferred = self._blocks[block], self._preferred.get(block)
            donors = {self.buffer_of[b]: b for b in reusable - taken if self._blocks[b] == size}
            if preferred in self._vacant:
                self._vacant.remove(preferred)
                self.buffer_of[block] = preferred
            elif donors:
                self.buffer_of[block] = buffer = preferred if preferred in donors else min(donors)
                taken.add(donors[buffer])
            else:
                self.buffer_of[block] = self._take(size)
        return taken

    def _take(self, size: int) -> int:
        """The free buffer nearest in size, grown if need be; a new one if none is near."""
        place = bisect.bisect_left(self._free, (size, 0))
        for found in (place, place - 1):
            if 0 <= found < len(self._free) and size / 4 <= self._free[found][0] <= size * 4:
                _, buffer = self._free.pop(found)
                self.sizes[buffer] = max(self.sizes[buffer], size)
                return buffer
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _release(self, buffer: int) -> None:
        if buffer < self._owned:
            self._vacant.add(buffer)
        else:
            bisect.insort(self._free, (self.sizes[buffer], buffer))

    def is_noop(self, task: Task) -> bool:
        """Whether this copies a block onto itself."""
        if len(task.fused) != 1 or task.fused[0][0] != COPY:
            return False
        (x,), (y,) = task.reads, task.writes
        return self.buffer_of[x.block] == self.buffer_of[y.block] and x[1:] == y[1:]


def _touched(stage: Stage) -> list[int]:
    """Each block, once for each task that touches it."""
    return [b for task in stage for b in {x.block for x in task.reads + task.writes}]


def _may_overwrite(task: Task, sizes: Sequence[int]) -> set[int]:
    """Blocks of which the task reads each element just before it writes that of its results."""
    if isinstance(task.kernel, Kind):
        if task.kernel != Kind.MAP or not all(y.fills(sizes[y.block]) for y in task.writes):
            return set()
        safe = [x.fills(sizes[x.block]) for x in task.reads]
    else:
        type, allowed = task.writes[0].type, task.kernel.in_place
        safe = [
            place in allowed and x.fills(sizes[x.block]) and x.type == type
            for place, x in enumerate(task.reads)
        ]
    unsafe = {x.block for x, is_safe in zip(task.reads, safe, strict=True) if not is_safe}
    return {x.block for x in task.reads} - unsafe
