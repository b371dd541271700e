"""The sum of a batch's per-example gradients, each clipped to a maximum L2 norm.

A dense layer's gradient is a product of two thin factors, and an embedding's a few rows. Their
norms and their sum come from those, and no per-example gradient is built (ghost clipping).

The program is the host's, and may be written to defeat rounding. So factors are float32 and their
norms float64, where nothing can overflow or underflow, and no float32 sum has more than `_GROUP`
rows. `Clipped.error` bounds the rounding that is left.
"""

import math
from collections.abc import Sequence

import numpy as np

from glovebox.core.expr import Expr, constant, node_of
from glovebox.core.node import ExprNode
from glovebox.core.types import FLOAT32, FLOAT64, INT64, TensorType
from glovebox.enclave.dp.batching import Batch
from glovebox.primitives.elementwise import isfinite, maximum, minimum, sqrt
from glovebox.primitives.index import ScatterAdd, offset_ids, scatter_add
from glovebox.primitives.order import Argmax
from glovebox.primitives.product import Matmul
from glovebox.primitives.select import mask
from glovebox.primitives.shape import Broadcast, Reshape, Transpose, concatenate, zeros
from glovebox.primitives.squares import Squares

# The terms of a row's product may cancel. Its norm counts as at least their size divided by this.
_CANCELLATION = 2**10
_MAX_TERMS, _MAX_WIDTH = 2**8, 2**16
_MAX_SUMMANDS = 10_000
_GROUP = 128  # The most rows in one float32 sum.


def rounded(rows: int) -> int:
    """`rows`, rounded up so that it splits into equal groups."""
    groups = -(-rows // _GROUP)
    return -(-rows // groups) * groups


def _flat(x: Expr) -> Expr:
    """As float32 [rows, size]. Values that differ only in shape become one, computed once."""
    shape, node = (len(x), math.prod(x.shape[1:])), node_of(x)
    while isinstance(node.op, Reshape) or (isinstance(node.op, Transpose) and _keeps_order(node)):
        (node,) = node.inputs
    return type(x)(node).reshape(shape).astype(FLOAT32)


def _keeps_order(transpose: ExprNode) -> bool:
    moved = [a for a, size in zip(transpose.op.axes, transpose.type.shape, strict=True) if size > 1]
    return moved == sorted(moved)


def _masked(x: Expr, keep: Expr) -> Expr:
    """Zeros for the rows that are not kept, even in place of NaN."""
    return mask(x, keep.reshape(len(x), *[1] * (x.ndim - 1)))


def _flushed(x: Expr) -> Expr:
    """Denormals as zero. One may be rounded up by half, where the processor does not flush it."""
    return mask(x, abs(x) >= float(np.finfo(FLOAT32).tiny))


def _scaled(x: Expr, scales: Expr, keep: Expr) -> Expr:
    return _flushed(_masked(x, keep) * _flushed(scales.astype(FLOAT32))[:, None])


def _grouped(x: Expr) -> Expr:
    groups = -(-len(x) // _GROUP)
    return x.reshape(groups, len(x) // groups, x.shape[1])


class _WholeGradient:
    """Any gradient, materialised for each row."""

    # The factor by which a row's terms may exceed its norm, times their number. See `error`.
    growth = 1

    def __init__(self, gradients: Expr) -> None:
        self._rows = _flat(gradients)
        self.squared_norms = Squares()(self._rows)

    def scaled_sum(self, scales: Expr, keep: Expr) -> Expr:
        return _grouped(_scaled(self._rows, scales, keep)).sum(1).astype(FLOAT64).sum(0)


class _OuterProduct:
    """The outer product of left[row] and right[row]."""

    growth = 1

    def __init__(self, left: Expr, right: Expr) -> None:
        self._left, self._right = _flat(left), _flat(right)
        self.squared_norms = Squares()(self._left) * Squares()(self._right)

    def scaled_sum(self, scales: Expr, keep: Expr) -> Expr:
        left, right = _masked(self._left, keep), _scaled(self._right, scales, keep)
        return (_grouped(left).mT @ _grouped(right)).astype(FLOAT64).sum(0)


class _ProductSum:
    """The sum over t of the outer products of left[row, t] and right[row, t]."""

    def __init__(self, left: Expr, right: Expr) -> None:
        self._left, self._right = a, b = [x.astype(FLOAT32).astype(FLOAT64) for x in (left, right)]
        terms = left.shape[1]
        self.growth = terms * _CANCELLATION
        pairs = ((a @ a.mT) * (b @ b.mT)).reshape(len(a), terms * terms)
        sizes = pairs[:, :: terms + 1].sum(1) * terms
        self.squared_norms = maximum(pairs.sum(1), sizes / _CANCELLATION**2)

    def scaled_sum(self, scales: Expr, keep: Expr) -> Expr:
        left, right = _masked(self._left, keep), _masked(self._right, keep) * scales[:, None, None]
        count = math.prod(left.shape[:2])
        return left.reshape(count, left.shape[2]).T @ right.reshape(count, right.shape[2])


class _LookupRows:
    """Zeros, but for updates[row, t] added at ids[row, t]."""

    def __init__(self, ids: Expr, updates: Expr, size: int) -> None:
        rows, terms, width = updates.shape
        self._ids, self._size, self.growth = ids, size, terms
        if terms > 1:  # Each id's updates are summed at its first occurrence.
            firsts = Argmax(2)(ids[:, :, None] == ids[:, None, :]).reshape(ids.shape)
            firsts = offset_ids(firsts, terms)
            empty = zeros(TensorType((rows * terms, width), updates.dtype), updates)
            updates = scatter_add(empty, firsts, updates).reshape(updates.shape)
        self._updates = x = mask(updates, ((ids >= 0) & (ids < size))[:, :, None])
        # With no second factor, a float64 square that underflows is far too small to matter.
        self.squared_norms = (x * x).sum((1, 2)) if x.dtype == FLOAT64 else Squares()(_flat(x))

    def scaled_sum(self, scales: Expr, keep: Expr) -> Expr:
        empty = zeros(TensorType((self._size, self._updates.shape[2]), FLOAT64), scales)
        updates = _masked(self._updates.astype(FLOAT64), keep) * scales[:, None, None]
        return updates.sum((0, 1)) if self._size == 1 else scatter_add(empty, self._ids, updates)


def _summands(batch: Batch, value: int) -> tuple[list[int], list[int]] | None:
    """The products and scatter-adds whose sum is `value`. None if it has any other term."""
    products: list[int] = []
    lookups: list[int] = []
    stack = [value]
    for _ in range(_MAX_SUMMANDS):
        if not stack:
            return products, lookups
        op, args = batch.made_by(value := stack.pop())
        alike = all(batch.types[arg] == batch.types[value] for arg in args)
        if isinstance(op, Reshape) or (op and op.name == "add" and alike):
            stack += args
        elif isinstance(op, Matmul) and len(batch.types[value].shape) == 2:
            products.append(value)
        elif isinstance(op, ScatterAdd):
            lookups.append(value)
            # The zeros that autodiff starts from. A constant reveals nothing, so it is left out.
            start, of = batch.made_by(args[0])
            is_constant = isinstance(start, Broadcast) and not batch.values[args[0]].by_row
            stack += [] if is_constant and batch.types[of[0]].size == 1 else args[:1]
        else:
            return None
    return None


def _form(batch: Batch, value: int) -> _WholeGradient | _OuterProduct | _ProductSum | _LookupRows:
    """The cheapest way to find the norms and the sum of one gradient."""
    products, lookups = _summands(batch, value) or ([], [])
    shapes = {batch.types[part].shape for part in products + lookups}
    if len(shapes) != 1 or (products and lookups) or not batch.types[value].size:
        return _WholeGradient(batch.each(value))
    height, *rest = shapes.pop()
    width = math.prod(rest)
    if lookups:
        pairs = [list(map(batch.each, batch.made_by(part)[1][1:])) for part in lookups]
        ids = concatenate([i.reshape(len(i), i.size // len(i)).astype(INT64) for i, _ in pairs], 1)
        if not 0 < ids.shape[1] ** 2 <= 64 * height * width:  # Comparing the ids would cost more.
            return _WholeGradient(batch.each(value))
        rows = [r.reshape(len(r), i.size // len(i), width) for i, r in pairs]
        return _LookupRows(ids, concatenate(rows, 1), height)
    pairs = [list(map(batch.each, batch.made_by(part)[1])) for part in products]
    left, right = concatenate([a.mT for a, _ in pairs], 1), concatenate([b for _, b in pairs], 1)
    terms = left.shape[1]
    cheaper = (
        0 < terms <= _MAX_TERMS and 2 * terms**2 <= height * width and height + width <= _MAX_WIDTH
    )
    if terms == 1:
        return _OuterProduct(left, right)
    return _ProductSum(left, right) if cheaper else _WholeGradient(left.mT @ right)


class Clipped:
    """`total` is flat and float64. A row that is not `present` or not finite adds nothing to it."""

    def __init__(self, batch: Batch, gradients: Sequence[int], present: Expr, norm: float) -> None:
        sources, views = [], []
        for value in gradients:
            # Reshapes and transposes do not change a norm, so they are applied to the sum.
            own = []
            while isinstance((made := batch.made_by(value))[0], Reshape | Transpose):
                own.append(made[0])
                (value,) = made[1]
            sources.append(value)
            views.append(own)
        forms = [_form(batch, value) for value in sources]
        squares = sum((form.squared_norms for form in forms[1:]), forms[0].squared_norms)
        keep = present & isfinite(squares)
        scales = mask(minimum(norm / sqrt(squares), constant(1, squares)), keep)
        parts = []
        for form, value, own in zip(forms, sources, views, strict=True):
            part = form.scaled_sum(scales, keep).reshape(batch.types[value].shape)
            for op in reversed(own):
                assert op is not None
                part = op(part)
            parts.append(part.reshape(part.size))
        self.total = concatenate(parts)
        self._rows, self._growth = batch.rows, max(form.growth for form in forms)
        self._grouped = any(isinstance(form, _WholeGradient | _OuterProduct) for form in forms)

    def error(self, batches: int) -> float:
        """By what fraction of the norm rounding could add to one row's effect on so many `total`s.

        The first term is for the norms. Each addition may round by a part in 2^24, or in 2^53, of
        the sum so far, with and without the row: in its group, in its batch, and over the batches.
        """
        wide = self._rows**2 * self._growth + (batches + 2) * batches * self._rows
        return 2.0**-15 + 2.0**-23 * (_GROUP + 2) * _GROUP * self._grouped + 2.0**-52 * wide
