"""Decides, once for each program and from shapes alone, where every value lives."""

import bisect
from dataclasses import dataclass

from glovebox.core.op import View
from glovebox.core.program import Program
from glovebox.core.types import TensorType


@dataclass(frozen=True)
class Plan:
    """`homes` gives each value's buffer: an index into `sizes`, or None for a read-only input.

    The first `owned` inputs are copied into the first buffers, and may be overwritten there.
    A value in `views` is never computed: it looks into the memory of its one input.
    """

    program: Program
    types: list[TensorType]
    owned: int
    homes: list[int | None]
    views: frozenset[int]
    sizes: list[int]


def plan(program: Program, types: list[TensorType], owned: int) -> Plan:
    """Give each value a buffer, reusing those whose values are no longer needed."""
    first = len(program.inputs)
    roots, dense = _find_views(program)
    # The last instruction that reads each root, itself or through a view.
    last_use = list(range(len(types)))
    for value, (_, args) in enumerate(program.instructions, first):
        for arg in args:
            last_use[roots[arg]] = value
    for output in program.outputs:
        last_use[roots[output]] = len(types)

    homes: list[int | None] = [*range(owned), *[None] * (first - owned)]
    pool = _Pool([type.nbytes for type in types[:owned]])
    for value, (op, args) in enumerate(program.instructions, first):
        dying = {roots[arg] for arg in args if last_use[roots[arg]] == value}
        if roots[value] != value:
            homes.append(homes[args[0]])
        else:
            donors = [
                (home, roots[arg])
                for arg in (args[place] for place in op.in_place if place < len(args))
                if roots[arg] in dying
                and (home := homes[arg]) is not None
                and dense[arg]
                and types[arg] == types[value]
                # No other operand may look at that memory, unless it is safe to overwrite too.
                and all(
                    roots[other] != roots[arg] or (other == arg and place in op.in_place)
                    for place, other in enumerate(args)
                )
            ]
            # Owned inputs have the lowest numbers, so new state lands where the old one was.
            taken, donor = min(donors) if donors else (pool.take(types[value].nbytes), None)
            homes.append(taken)
            dying -= {donor}
            if last_use[value] == value:
                dying.add(value)
        for root in sorted(dying):
            if (freed := homes[root]) is not None and freed >= owned:
                pool.give_back(freed)
    views = frozenset(value for value, root in enumerate(roots) if root != value)
    return Plan(program, types, owned, homes, views, pool.sizes)


def _find_views(program: Program) -> tuple[list[int], list[bool]]:
    """For each value: the value whose memory it uses, and whether it is all of that, in order."""
    roots = list(range(len(program.inputs)))
    dense = [True] * len(roots)
    for op, args in program.instructions:
        if isinstance(op, View) and (dense[args[0]] or not op.contiguous):
            roots.append(roots[args[0]])
            dense.append(op.contiguous)
        else:
            roots.append(len(roots))
            dense.append(True)
    return roots, dense


class _Pool:
    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self._free: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        """The free buffer nearest in size, grown if need be; a new one if none is near."""
        place = bisect.bisect_left(self._free, (size, 0))
        for candidate in (place, place - 1):
            if (
                0 <= candidate < len(self._free)
                and size / 4 <= self._free[candidate][0] <= size * 4
            ):
                _, buffer = self._free.pop(candidate)
                self.sizes[buffer] = max(self.sizes[buffer], size)
                return buffer
        self.sizes.append(size)
        return len(self.sizes) - 1

    def give_back(self, buffer: int) -> None:
        bisect.insort(self._free, (self.sizes[buffer], buffer))
