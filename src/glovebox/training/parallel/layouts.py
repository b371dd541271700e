"""Where a batch's rows are in each value of a step. The ops' row rules say most of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from glovebox.core.op import Op
from glovebox.core.types import Shape
from glovebox.primitives.index import Slice, SliceAdd
from glovebox.primitives.shape import Concatenate, Reshape


class RowLayout(NamedTuple):
    """The batch lies along `axis`, `repeats` times over, as with one time step after another.

    Within a repeat each row may have several entries, which are neighbours.
    """

    axis: int
    repeats: int = 1

    def stretch(self, shape: Shape) -> int:
        """How many entries of the axis one repeat takes."""
        return shape[self.axis] // self.repeats


def operand_layouts(
    op: Op, layout: RowLayout, rows: int, out: Shape, operands: Sequence[Shape]
) -> list[RowLayout | None] | None:
    """Where the rows of a result are in its operands, with None for one that is needed whole.

    The answer is None if the op mixes rows.
    """
    axis, stretch = layout.axis, layout.stretch(out)
    if isinstance(op, Reshape):
        found = _reshaped(layout, rows, out, operands[0])
        return None if found is None else [found]
    if isinstance(op, Slice | SliceAdd) and (op.steps[axis] != 1 or op.starts[axis] % stretch):
        return None
    if isinstance(op, Slice | SliceAdd) or (isinstance(op, Concatenate) and op.axis == axis):
        # These may take or join whole repeats.
        if any(shape[axis] % stretch or not shape[axis] for shape in operands):
            return None
        return [RowLayout(axis, shape[axis] // stretch) for shape in operands]
    if (axes := op.row_axes(axis, rows, out, *operands)) is None:
        return None
    return [None if at is None else RowLayout(at, layout.repeats) for at in axes]


def possible_layouts(
    op: Op, layout: RowLayout, rows: int, operand: Shape, out: Shape
) -> list[RowLayout]:
    """Where an operand's rows might be in the result. `operand_layouts` has the last word."""
    if isinstance(op, Reshape):
        found = _reshaped(layout, rows, operand, out)
        return [] if found is None else [found]
    stretch = layout.stretch(operand)
    fitting = [axis for axis, size in enumerate(out) if size and size % stretch == 0]
    return [RowLayout(axis, out[axis] // stretch) for axis in fitting]


def _reshaped(layout: RowLayout, rows: int, old: Shape, new: Shape) -> RowLayout | None:
    before = math.prod(old[: layout.axis]) * layout.repeats
    for axis, size in enumerate(new if all(new) else ()):
        repeats, rest = divmod(before, math.prod(new[:axis]))
        if not rest and size % (repeats * rows) == 0:
            return RowLayout(axis, repeats)
    return None
