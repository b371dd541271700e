"""Reading by index, and what a secret index that is out of range gives.

An error would tell the host something about the index. So the result is marked in its place:
with NaN, or for integers with the smallest value of their dtype.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.graph import Constant
from glovebox.core.secret import Secret, constant, node_of
from glovebox.core.types import BOOL, INT64, Shape, broadcast_shapes, require
from glovebox.errors import UnsupportedError
from glovebox.ops.shape import moveaxis
from glovebox.primitives.index import gather
from glovebox.primitives.select import mask
from glovebox.primitives.shape import broadcast_to
from glovebox.torch.rules.operands import cast, choose, limit, positions, resized, with_axis
from glovebox.torch.rules.registry import aten, overload, rule

SECRET_SIZE = "the size of its result would depend on secret values"


def marked(x: Secret, valid: Secret) -> Secret:
    """`x` where `valid` holds, and elsewhere the mark of an index that is out of range."""
    return choose(valid, x, math.nan if x.dtype.kind == "f" else limit(x.dtype, upper=False))


def checked(index: Secret, size: int, *, wraps: bool = False) -> tuple[Secret, Secret]:
    """An index as int64, and whether it is in range. A plain one that is not raises at once.

    With `wraps`, a negative index counts from the end.
    """
    if index.dtype.kind != "i":
        raise IndexError(f"an index must hold integers, not {index.dtype}; call .long() on it")
    source = node_of(index).op
    if isinstance(source, Constant):
        outside = source.value[(source.value < -size * wraps) | (source.value >= size)]
        if outside.size:
            raise IndexError(f"index {outside[0]} is out of range for a dimension of size {size}")
    index = cast(index, INT64)
    if wraps:
        index = choose(index < 0, index + size, index)
    return index, (index >= 0) & (index < size)


def padded(x: Secret, rank: int) -> Secret:
    """`x` with axes of size 1 after its own, up to `rank`."""
    return x.reshape(x.shape + (1,) * (rank - x.ndim))


def _rows(table: Secret, ids: Secret, valid: Secret) -> Secret:
    found = gather(table, ids)
    return marked(found, padded(valid, found.ndim))


def flat_index(shape: Shape, axis: int, index: Secret) -> Secret:
    """Where each entry of the index of a gather or scatter points, in the flattened tensor."""
    strides = [math.prod(shape[place + 1 :]) for place in range(len(shape))]
    grid = np.indices(resized(index.shape, axis, 1), sparse=True)
    starts = sum(stride * places for stride, places in zip(strides, grid, strict=True))
    return index * strides[axis] + constant(starts)


def check_fit(index: Secret, shape: Shape, axis: int | None = None) -> None:
    """An index of a gather or scatter may be larger than the tensor only along `axis`."""
    fits = index.ndim == len(shape) and all(
        index.shape[place] <= size for place, size in enumerate(shape) if place != axis
    )
    require(fits, f"an index of shape {index.shape} does not fit a tensor of shape {shape}")


def is_one_for_each_lane(index: Secret, shape: Shape, axis: int) -> bool:
    """As labels are. A comparison then finds the places, and costs less than a hidden lookup."""
    return index.shape == resized(shape, axis, 1)


@rule(aten.gather.default)
def gather_along(x: Secret, dim: int, index: Secret, *, sparse_grad: bool = False) -> Secret:
    if not index.size:
        return broadcast_to(cast(0, x.dtype), index.shape)
    x, axis = with_axis(x, dim)
    ids, valid = checked(index, x.shape[axis])
    ids, valid = padded(ids, 1), padded(valid, 1)
    check_fit(ids, x.shape, axis)
    if is_one_for_each_lane(ids, x.shape, axis):
        found = cast(mask(x, ids == positions(x.shape, axis)).sum(axis, keepdims=True), x.dtype)
    else:
        found = gather(x.reshape(x.size), flat_index(x.shape, axis, ids))
    return marked(found, valid).reshape(index.shape)


@rule(aten.index_select.default)
def _index_select(x: Secret, dim: int, index: Secret) -> Secret:
    require(index.ndim <= 1, "the index must be a vector")
    table, axis = with_axis(x, dim)
    ids, valid = checked(index, table.shape[axis])
    found = moveaxis(_rows(moveaxis(table, axis, 0), padded(ids, 1), valid), 0, axis)
    return found if x.shape else found.reshape(())


@rule(aten.take.default)
def _take(x: Secret, index: Secret) -> Secret:
    return _rows(x.reshape(x.size), *checked(index, x.size, wraps=True))


class Lookup(NamedTuple):
    """x[i, :, j] as a lookup of rows: the indexed axes are moved to the front, and merged."""

    axes: list[int]
    table: Secret
    ids: Secret
    valid: Secret

    @property
    def result_axes(self) -> range:
        """Where the axes of `ids` stand in the result: in front, unless `axes` are neighbours."""
        together = self.axes[-1] - self.axes[0] == len(self.axes) - 1
        first = self.axes[0] if together else 0
        return range(first, first + self.ids.ndim)


def lookup(x: Secret, indices: Sequence[Secret | None]) -> Lookup:
    if len(indices) > x.ndim:
        raise IndexError(f"too many indices for a tensor with {x.ndim} dimensions")
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    shape = broadcast_shapes(*[index.shape for index in given.values()])
    ids, valid = constant(0), constant(True)
    for axis, index in given.items():
        own, inside = checked(index, x.shape[axis], wraps=True)
        ids, valid = ids * x.shape[axis] + own, valid & inside
    front = moveaxis(x, list(given), range(len(given)))
    table = front.reshape((math.prod(front.shape[: len(given)]), *front.shape[len(given) :]))
    return Lookup(list(given), table, broadcast_to(ids, shape), valid)


def has_mask(indices: Sequence[Secret | None]) -> bool:
    return any(index is not None and index.dtype == BOOL for index in indices)


def without_masks(x: Secret, indices: Sequence[Secret | None]) -> list[Secret | None]:
    """The indices, with the places of each mask that the host knows. A secret one is refused."""
    found: list[Secret | None] = []
    for index in indices:
        if index is None or index.dtype != BOOL:
            found.append(index)
            continue
        check_mask(index, x.shape, len(found))
        source = node_of(index).op
        if not isinstance(source, Constant):
            raise UnsupportedError(
                f"x[mask] cannot run, as {SECRET_SIZE}. Keep the shape: use torch.where(mask, x, "
                "0) or x.masked_fill(~mask, 0), and for a mean, (x * mask).sum() / mask.sum(). "
                "x[mask] = number works, and so does a mask that is on the CPU"
            )
        found += map(constant, np.nonzero(source.value))
    return found


def check_mask(index: Secret, shape: Shape, axis: int) -> None:
    if index.shape != shape[axis : axis + index.ndim]:
        raise IndexError(f"a mask of shape {index.shape} does not fit a tensor of shape {shape}")


@rule(aten.index.Tensor, overload("_unsafe_index.Tensor"))
def _index(x: Secret, indices: Sequence[Secret | None]) -> Secret:
    found = lookup(x, without_masks(x, indices))
    rows = _rows(found.table, found.ids, found.valid)
    return moveaxis(rows, range(found.ids.ndim), found.result_axes)
