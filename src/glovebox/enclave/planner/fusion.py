"""Fuses elementwise ops into chains, each of which is one pass over memory."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from glovebox.core import native
from glovebox.core.types import DType
from glovebox.enclave.planner.layout import Layout
from glovebox.enclave.planner.tasks import Kind, Stage, Task

# The first opcode of native/steps/opcodes.h, which also says what each op becomes.
COPY = 0
# The most ops and operands of one chain. The kernel has 64 registers, and these stay in the cache.
_MAX_CHAIN = 48


@functools.cache
def translate(name: str, first: DType, result: DType, guarded: bool) -> int | None:
    """The opcode that does an op. None if none does, or if its own kernel is allowed and faster."""
    opcode: int | None = native.module().opcode(name, first.name, result.name, guarded)
    return opcode


def width_of(layouts: Sequence[Layout]) -> int:
    """The bytes of a register's element. Booleans can join a chain of either width."""
    return max(4, *[layout.dtype.itemsize for layout in layouts])


def single(name: str, reads: list[Layout], out: Layout) -> Task:
    """A map of one op, or a "copy", between any layouts of the same size."""
    dtypes = reads[0].dtype.name, out.dtype.name
    opcode = COPY if name == "copy" else native.module().opcode(name, *dtypes, True)
    reads = [layout.matrices(0, 0) for layout in reads]
    return Task(Kind.MAP, reads, [out.matrices(0, 0)], [(opcode, -1, tuple(reads))])


@dataclass(eq=False)
class _Chain:
    width: int
    task: Task = field(default_factory=lambda: Task(Kind.MAP, [], []))


class Chains:
    """Chains that are still open. One ends when anything else needs one of its values.

    An open chain reads only what has been emitted, so ending them in any order makes no cycle.
    """

    def __init__(self, stages: list[Stage], sizes: list[int]) -> None:
        self._stages, self._sizes = stages, sizes
        self._open: dict[int, _Chain] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._open

    def extend(self, opcode: int, operands: list[Layout], out: Layout) -> None:
        """Add an op whose operands have been broadcast to the shape of `out`."""
        operands, out = [x.matrices(0, 0) for x in operands], out.matrices(0, 0)
        width = width_of([*operands, out])
        for x in operands:
            chain = self._open.get(x.block)
            if chain and not (chain.width == width and x.fills(self._sizes[x.block])):
                self.end(x.block)
        while True:
            parents = list(dict.fromkeys(filter(None, map(self._of, operands))))
            lengths = [len(chain.task.fused) + len(chain.task.reads) for chain in parents]
            if sum(lengths) <= _MAX_CHAIN:
                break
            self.end(parents[lengths.index(max(lengths))].task.writes[0].block)
        chain, *others = parents or [_Chain(width)]
        task = chain.task
        for other in others:
            task.fused += other.task.fused
            task.writes += other.task.writes
            task.reads += [x for x in other.task.reads if x not in task.reads]
            self._open.update({y.block: chain for y in other.task.writes})
        for x in operands:
            if x.block not in self._open and x not in task.reads:
                task.reads.append(x)
        task.fused.append((opcode, out.block, tuple(operands)))
        task.writes.append(out)
        self._open[out.block] = chain

    def _of(self, layout: Layout) -> _Chain | None:
        return self._open.get(layout.block)

    def end(self, block: int) -> None:
        if chain := self._open.get(block):
            for layout in chain.task.writes:
                del self._open[layout.block]
            self._stages.append([chain.task])

    def end_all(self) -> None:
        for block in list(self._open):
            self.end(block)


def drop_unread(stages: Sequence[Stage], outputs: Collection[int]) -> None:
    """Values that only their own chain reads stay in its registers, and get no memory."""
    read = {x.block for stage in stages for task in stage for x in task.reads}
    read.update(outputs)
    for task in (task for stage in stages for task in stage if len(task.writes) > 1):
        task.writes = [y for y in task.writes if y.block in read]


def assemble(task: Task) -> tuple[bytes, bytes]:
    """A map's code, and the register of each of its results."""
    made = {block for _, block, _ in task.fused}
    kept = [y.block for y in task.writes] if len(task.fused) > 1 else list(made)
    last_use = {x.block: place for place, entry in enumerate(task.fused) for x in entry[2]}
    registers: dict[int, int] = {}
    code, free, count = bytearray(), list[int](), len(task.reads)
    for place, (opcode, block, operands) in enumerate(task.fused):
        sources = [registers[x.block] if x.block in made else task.reads.index(x) for x in operands]
        for used in {x.block for x in operands if x.block in made}:
            if last_use[used] == place and used not in kept:
                free.append(registers[used])
        if not free:
            free, count = [count], count + 1
        registers[block] = free.pop()
        code += bytes([opcode, registers[block], *(sources * 3)[:3]])
    return bytes(code), bytes(registers[block] for block in kept)
