"""The units of work that a program is turned into."""

from dataclasses import dataclass, field
from enum import IntEnum

from glovebox.core.op import Op
from glovebox.enclave.planner.layout import Layout


class Kind(IntEnum):
    """The kernels of the C++ core, as in native/steps/step.h."""

    MAP = 0
    PRODUCT = 1
    PRODUCT_ADD = 2
    SUM = 3
    GATHER = 4
    SCATTER_ADD = 5
    UNIFORM = 6
    NORMAL = 7
    SQUARES = 8
    OBLIVIOUS_GATHER = 9
    OBLIVIOUS_SCATTER_ADD = 10


@dataclass(eq=False, slots=True)
class Task:
    """A call of an op's own kernel, or of a native one, whose operands have three axes each.

    The first task that writes a block writes all of it. Later ones change it, before any reader.
    """

    kernel: Op | Kind
    reads: list[Layout]
    writes: list[Layout]
    # A map's fused ops: (opcode, the block that it makes, its operands). See `fusion`.
    fused: list[tuple[int, int, tuple[Layout, ...]]] = field(default_factory=list)
    # For a product that can be offloaded, its index in `Plan.products`.
    product: int | None = None


# Tasks that may run at once.
Stage = list[Task]
