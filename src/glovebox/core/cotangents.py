"""Adds up the gradients that reach a value from its uses.

A recurrent layer uses its weights, and slices of its input, once for each time step. Their
gradients are joined into a few large ops, in place of one small op and one addition for each use.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.expr import OPS, Expr
from glovebox.core.graph import Node
from glovebox.core.op import InputGrad
from glovebox.core.secret import Secret, constant, type_of
from glovebox.core.types import TensorType

# Stacking costs a copy, so it pays only for many uses with few rows each.
_FEWEST_USES, _FEW_ROWS = 4, 128
# The rows wait in memory until they are stacked.
_MOST_STACKED_ROWS = 4096


def full(type: TensorType, value: float) -> Secret:
    return constant(np.broadcast_to(np.array(value, type.dtype), type.shape))


class Use(NamedTuple):
    """`node`, whose cotangent is `g`, has the value among its `inputs`, and sends it `part`."""

    node: Node
    g: Secret
    inputs: Sequence[Secret]
    part: InputGrad


class Cotangent:
    """The gradient of one value, while it is being added up."""

    __slots__ = ("_products", "_sliced", "_slices", "_sum", "_type")

    def __init__(self, type: TensorType) -> None:
        self._type = type
        self._sum: Secret | None = None
        # Uses as the weights of a matrix product or as a bias, by the shape of their result.
        self._products: dict[object, list[Use]] = {}
        self._slices: list[Use] = []
        self._sliced = 0

    def add(self, part: InputGrad) -> None:
        if self._slices:  # They would take in this part, which a private run may want to find.
            self._add_slices()
        total: Expr
        if isinstance(part, Secret):
            total = part if self._sum is None else self._sum + part
        else:
            assert callable(part)
            total = part(full(self._type, 0) if self._sum is None else self._sum)
        assert isinstance(total, Secret)
        assert type_of(total) == self._type, f"gradient {total} for a {self._type}"
        self._sum = total

    def add_use(self, use: Use, position: int) -> None:
        """The value is the input at `position`. Its part may wait for others like it."""
        name, shape = use.node.op.name, use.g.shape
        if use.node.streamed:  # Joining would hide from `rows/` that the rows stay apart.
            self.add(use.part)
        elif name == "slice":
            self._slices.append(use)
            self._sliced += use.g.size
            if self._sliced > self._type.size:
                self._add_slices()
        elif position == 1 and _sums_over_few_rows(use):
            uses = self._products.setdefault((name, shape), [])
            uses.append(use)
            if len(uses) * shape[0] >= _MOST_STACKED_ROWS:
                self._add_stacked(self._products.pop((name, shape)))
        else:
            self.add(use.part)

    def total(self) -> Secret:
        if self._slices:
            self._add_slices()
        while self._products:
            self._add_stacked(self._products.popitem()[1])
        assert self._sum is not None
        return self._sum

    def _add_stacked(self, uses: list[Use]) -> None:
        if len(uses) < _FEWEST_USES:
            for use in uses:
                self.add(use.part)
            return
        uses.reverse()  # In the order of the forward pass, as slices are, so that equal ops merge.
        op, g = uses[0].node.op, _rows([use.g for use in uses])
        left = _rows([use.inputs[0] for use in uses]) if op.name == "matmul" else g
        self.add(op.gradient(g, g, left, uses[0].inputs[1])[1])

    def _add_slices(self) -> None:
        arrived, self._slices, self._sliced = self._slices, [], 0
        uses = sorted(arrived, key=lambda use: use.node.op.starts)
        if (axis := _tiled_axis(uses, self._type)) is not None:
            self.add(OPS["concatenate"](axis)(*[use.g for use in uses]))
        else:
            for use in arrived:
                self.add(use.part)


def _sums_over_few_rows(use: Use) -> bool:
    """Whether the second input is the weights or the bias of a layer, on a small batch."""
    if use.node.op.name not in ("matmul", "add") or use.g.ndim != 2:
        return False
    is_shared = use.node.op.name == "matmul" or use.inputs[1].shape == use.g.shape[1:]
    return is_shared and len(use.g) <= _FEW_ROWS


def _rows(matrices: list[Secret]) -> Secret:
    rows, columns = matrices[0].shape
    lift = OPS["reshape"]((1, rows, columns))
    stack = OPS["concatenate"](0)(*map(lift, matrices))
    joined: Secret = OPS["reshape"]((len(matrices) * rows, columns))(stack)
    return joined


def _tiled_axis(uses: list[Use], whole: TensorType) -> int | None:
    """The axis along which these slices, in order, make up the whole. None if there is none."""
    cut = [axis for axis, size in enumerate(whole.shape) if uses[0].g.shape[axis] != size]
    if len(uses) < 2 or len(cut) != 1:
        return None
    (axis,), end = cut, 0
    before, after = whole.shape[:axis], whole.shape[axis + 1 :]
    for use in uses:
        op, length = use.node.op, use.g.shape[axis]
        if op.starts[axis] != end or set(op.steps) != {1} or op.shape != (*before, length, *after):
            return None
        end += length
    return axis if end == whole.shape[axis] else None
