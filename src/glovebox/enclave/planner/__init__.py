"""Decides, once for each program and from shapes alone, what runs and where every value lives."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from glovebox.core import native
from glovebox.core.op import Op
from glovebox.core.program import Program, total_cost
from glovebox.core.threads import thread_count
from glovebox.core.types import DType, Shape, TensorType
from glovebox.enclave.planner.buffers import Buffers, group
from glovebox.enclave.planner.fusion import assemble, drop_unread, width_of
from glovebox.enclave.planner.layout import Layout
from glovebox.enclave.planner.lowering import Lowering
from glovebox.enclave.planner.sharing import Product, trace_back
from glovebox.enclave.planner.simplify import simplify
from glovebox.enclave.planner.tasks import Kind, Stage, Task

# Up to this cost a program runs on one thread. More would gain little, and spin on the host's core.
_SHORT_PROGRAM, _OBLIVIOUS = 500_000, (Kind.OBLIVIOUS_GATHER, Kind.OBLIVIOUS_SCATTER_ADD)


class Place(NamedTuple):
    """A strided view of one of a run's buffers. The offset and the strides are in bytes."""

    shape: Shape
    dtype: DType
    buffer: int
    offset: int
    strides: Shape


class Call(NamedTuple):
    """A call of an op's own kernel. If workers may do it instead, `product` is its number."""

    op: Op
    operands: list[Place]
    out: Place
    product: int | None


@dataclass(frozen=True)
class Plan:
    """`program` and `types` are as the host sent them, and labels are worked out from those.

    Buffer i is input i. The first `owned` inputs are copied into theirs, and may be overwritten
    there. `sizes` gives the bytes to allocate for each buffer, and each output starts one. `setup`
    runs once, then `body` for each step. A range in those stands for stages of `routine`.

    `scratch` is the most bytes that any one call needs beside `sizes`. A stage of `routine` needs
    none: it works in memory that each thread keeps permanently.
    """

    program: Program
    types: list[TensorType]
    owned: int
    sizes: list[int]
    scratch: int
    outputs: list[int]
    setup: list[Call | range]
    body: list[Call | range]
    routine: Any
    products: list[Product]
    guarded: Collection[int]


def plan(
    program: Program,
    types: list[TensorType],
    owned: int,
    sharing: bool = False,
    guarded: Collection[int] = (),
) -> Plan:
    """With `sharing`, large products are kept apart, so that a run can offload them to workers.

    All that depends on the `guarded` inputs gets constant-time kernels, if the C++ core is there.
    """
    kernels = native.kernels()
    simple, simple_types, constant, numbers = simplify(program, types, owned)
    lowering = Lowering(simple, simple_types, kernels is not None, sharing, guarded)
    lowering.advance(constant)
    cut = len(lowering.stages)
    lowering.advance(len(simple.instructions))
    outputs = [layout.block for layout in lowering.outputs()]
    stages, blocks = lowering.stages, lowering.sizes
    drop_unread(stages, outputs)
    setup, body = group(stages[:cut], blocks), group(stages[cut:], blocks)
    buffers = Buffers(setup + body, blocks, outputs, len(program.inputs), owned, len(setup))
    costlier = any(task.kernel in _OBLIVIOUS for stage in stages for task in stage)
    threads = thread_count() if costlier or total_cost(program, types) > _SHORT_PROGRAM else 1
    routine = kernels.routine(threads) if kernels and stages else None
    once, repeated = (_schedule(part, buffers, routine) for part in (setup, body))
    results = [buffers.buffer_of[block] for block in outputs]
    products = trace_back(program, types, numbers, lowering.products)
    scratch = max((_scratch(task) for stage in stages for task in stage), default=0)
    work = once, repeated, routine, products
    return Plan(program, types, owned, buffers.sizes, scratch, results, *work, guarded)


def _scratch(task: Task) -> int:
    if isinstance(task.kernel, Kind):
        return 0
    return task.kernel.scratch(task.writes[0].type, *[x.type for x in task.reads])


def _schedule(stages: list[Stage], buffers: Buffers, routine: Any) -> list[Call | range]:
    def place(x: Layout) -> Place:
        width = x.dtype.itemsize
        strides = tuple(walk[0][1] * width if walk else width for walk in x.axes)
        return Place(x.shape, x.dtype, buffers.buffer_of[x.block], x.offset * width, strides)

    work: list[Call | range] = []
    for stage in stages:
        if isinstance(op := stage[0].kernel, Op):
            (task,) = stage
            work.append(Call(op, list(map(place, task.reads)), place(*task.writes), task.product))
        elif tasks := [task for task in stage if not buffers.is_noop(task)]:
            for task in tasks:
                _add_step(routine, task, buffers)
            start = routine.stages
            routine.end_stage()
            if work and isinstance(work[-1], range):
                start = work[-1].start
                work.pop()
            work.append(range(start, routine.stages))
    return work


def _add_step(routine: Any, task: Task, buffers: Buffers) -> None:
    reads, writes = (
        [(buffers.buffer_of[x.block], x.dtype.itemsize, x.offset, *x.axes) for x in layouts]
        for layouts in (task.reads, task.writes)
    )
    if task.kernel == Kind.MAP:
        width = width_of([*task.writes, *(x for entry in task.fused for x in entry[2])])
        routine.add(task.kernel, width, reads, writes, *assemble(task))
    else:
        routine.add(task.kernel, task.writes[0].dtype.itemsize, reads, writes, b"", b"")
