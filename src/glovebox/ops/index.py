"""Indexing and lookups, by NumPy's rules. A secret index that is out of range reads zeros."""

import math
from typing import Any

import numpy as np

from glovebox.core.function import function
from glovebox.core.graph import Constant
from glovebox.core.secret import Secret, as_secret, constant, node_of
from glovebox.core.types import BOOL, INT64, Shape, broadcast_shapes, require
from glovebox.errors import ShapeError
from glovebox.ops.axes import as_axis, as_int
from glovebox.ops.mask_rules import row_mask, without_mask
from glovebox.ops.meaning import as_features, has_kind, meaning_of, with_meaning
from glovebox.ops.select import astype, where
from glovebox.ops.shape import broadcast_to, expand_dims, moveaxis, reshape
from glovebox.primitives.index import Slice, gather


def _indices(value: Any, size: int) -> Secret:
    """Indices with negative ones counted from the end. Plain ones are checked at once."""
    ids = as_secret(np.zeros(0, INT64) if isinstance(value, list | tuple) and not value else value)
    require(ids.dtype.kind == "i", f"indices must be integers, not {ids.dtype}; use astype")
    if isinstance(node_of(ids).op, Constant) and node_of(ids).runtime is None:
        plain = node_of(ids).op.value.astype(INT64)
        require(((-size <= plain) & (plain < size)).all(), f"an index is outside an axis of {size}")
        return constant(plain + size * (plain < 0))
    ids = astype(ids, INT64)
    return where(ids < 0, ids + size, ids)


def gather_nd(x: Secret, indices: list[Secret]) -> Secret:
    """x[i, j, ...] for index tensors that broadcast, and that do not count from the end."""
    if len(indices) == 1:
        return gather(x, indices[0])
    flat, valid = constant(0), constant(True)
    for ids, size in zip(indices, x.shape, strict=False):
        flat, valid = flat * size + ids, valid & (ids >= 0) & (ids < size)
    rows = reshape(x, (math.prod(x.shape[: len(indices)]), *x.shape[len(indices) :]))
    return gather(rows, where(valid, flat, -1))


def gather_along(x: Secret, ids: Secret, axis: int) -> Secret:
    found = gather(moveaxis(x, axis, 0), ids)
    return moveaxis(found, range(ids.ndim), range(axis, axis + ids.ndim))


@function
def take(x: Any, indices: Any, axis: int | None = None) -> Secret:
    """Entries along an axis, or of the flattened tensor. A secret index out of range gives 0."""
    x = as_secret(x)
    if axis is None:
        x, axis = reshape(x, (-1, x.shape[-1]) if has_kind(x, "id") else x.size), 0
    axis = as_axis(axis, x.ndim)
    return gather_along(x, _indices(indices, x.shape[axis]), axis)


@function
def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Secret:
    """For each position on the other axes, the entries that `indices` names along `axis`."""
    x = as_secret(x)
    axis = as_axis(axis, x.ndim)
    ids = _indices(indices, x.shape[axis])
    require(ids.ndim == x.ndim, "the indices need as many axes as the tensor")
    sizes = [1 if a == axis else size for a, size in enumerate(x.shape)]
    grid = list(map(constant, np.indices(sizes, sparse=True)))
    if (mask := row_mask(x)) and mask.axis != axis:  # Each row is looked up in itself.
        x, grid[mask.axis] = without_mask(x), mask.put_on(grid[mask.axis])
    return gather_nd(x, [ids if a == axis else grid[a] for a in range(x.ndim)])


@function
def one_hot(indices: Any, depth: int, axis: int = -1, dtype: Any = "float32") -> Secret:
    """A new axis of `depth` zeros with a 1 at each index. An index out of range gives all zeros."""
    ids, depth = as_secret(indices), as_int(depth, "depth")
    require(ids.dtype.kind == "i", f"indices must be integers, not {ids.dtype}; use astype")
    require(depth >= 0, "depth cannot be negative")
    hits = expand_dims(ids, -1) == np.arange(depth, dtype=ids.dtype)
    return with_meaning(astype(moveaxis(hits, -1, axis), dtype), as_features(meaning_of(ids)))


def _expand(index: Any, shape: Shape) -> list[Any]:
    """One item for each axis: a slice, an int or a Secret. None and ... stay, as separators."""
    items: list[Any] = []
    masks: list[tuple[int, Shape]] = []
    for item in index if isinstance(index, tuple) else (index,):
        if item is None or item is ... or isinstance(item, slice):
            items.append(item)
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            items.append(int(item))
        elif isinstance(item, Secret):
            require(
                item.dtype != BOOL,
                "a secret mask would make the result's size secret; keep the shape with gb.where, "
                'or filter the table, as in table[condition]["age"]',
            )
            items.append(item)
        elif (array := np.asarray(item)).dtype == BOOL and array.ndim:
            masks.append((len(items), array.shape))
            items.extend(map(constant, np.nonzero(array)))
        else:
            items.append(constant(array, None if array.size else INT64))
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    require(spare >= 0, f"too many indices for {len(shape)} axes")
    dots = [place for place, item in enumerate(items) if item is ...]
    require(len(dots) <= 1, "an index holds at most one ...")
    for place, mask in masks:
        axis = sum(spare if item is ... else item is not None for item in items[:place])
        require(shape[axis : axis + len(mask)] == mask, f"a mask of shape {mask} does not fit")
    place = dots[0] if dots else len(items)
    return items[:place] + [slice(None)] * spare + items[place:]


def _range(item: Any, size: int) -> range:
    if isinstance(item, int):
        require(-size <= item < size, f"index {item} is outside an axis of {size}")
        return range(item % size, item % size + 1)
    try:
        found = range(size)[item] if isinstance(item, slice) else range(size)
    except (TypeError, ValueError):
        raise ShapeError("a slice takes plain integers, and a step other than 0") from None
    return found if len(found) > 1 else range(found.start, found.start + len(found))


@function
def getitem(x: Any, index: Any) -> Secret:
    """x[index], by NumPy's rules. Index arrays may be secret; masks and slice bounds may not."""
    x = as_secret(x)
    expanded = _expand(index, x.shape)
    items = [item for item in expanded if item is not ...]
    ranges = list(map(_range, [item for item in items if item is not None], x.shape))
    if ranges != [range(size) for size in x.shape]:
        parts = zip(*[(max(r.start, 0), r.step, len(r)) for r in ranges], strict=True)
        x = Slice(*parts)(x)
    sizes = iter(x.shape)
    shape = [1 if item is None else next(sizes) for item in items]
    kept = [place for place, item in enumerate(items) if not isinstance(item, int)]
    x = reshape(x, [shape[place] for place in kept])
    arrays = {a: items[place] for a, place in enumerate(kept) if isinstance(items[place], Secret)}
    if not arrays:
        return as_secret(x)

    indices = [_indices(ids, x.shape[axis]) for axis, ids in arrays.items()]
    common = broadcast_shapes(*[ids.shape for ids in indices])
    front = moveaxis(x, list(arrays), range(len(arrays)))
    found = gather_nd(front, [broadcast_to(ids, common) for ids in indices])
    # NumPy leaves the new axes in front unless the arrays and ints stand next to each other.
    places = [place for place, item in enumerate(expanded) if isinstance(item, int | Secret)]
    first = min(arrays) if places[-1] - places[0] == len(places) - 1 else 0
    return moveaxis(found, range(len(common)), range(first, first + len(common)))
