"""Slices and lookups. A secret index that is out of range reads zeros and writes nothing."""

import math
from typing import Any

import numpy as np

from glovebox.core.function import function
from glovebox.core.graph import Constant
from glovebox.core.op import InputGrads, Op, View
from glovebox.core.secret import Secret, as_secret, constant, node_of
from glovebox.core.types import (
    BOOL,
    INT64,
    Array,
    Shape,
    TensorType,
    as_axis,
    as_int,
    broadcast_shapes,
    require,
)
from glovebox.errors import ShapeError
from glovebox.ops.select import astype, bits, where
from glovebox.ops.shape import broadcast_to, expand_dims, moveaxis, reshape
from glovebox.ops.tiles import tile_bytes, tiles


def _check_window(whole: Shape, starts: Shape, steps: Shape, shape: Shape) -> None:
    require(len(whole) == len(starts) == len(steps) == len(shape), "each axis needs one range")
    for size, start, step, count in zip(whole, starts, steps, shape, strict=True):
        inside = 0 <= start < size and 0 <= start + step * (count - 1) < size
        require(0 < abs(step) <= size + 1 and (inside or not count), "a range leaves its axis")


def _window(x: Array, starts: Shape, steps: Shape, shape: Shape) -> Array:
    slices = []
    for start, step, count in zip(starts, steps, shape, strict=True):
        stop = start + step * count
        slices.append(slice(start, stop if stop >= 0 else None, step) if count else slice(0))
    return x[(*slices, ...)]


class Slice(View, name="slice"):
    """Evenly spaced elements along each axis."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    shape: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        _check_window(x.shape, self.starts, self.steps, self.shape)
        return TensorType(self.shape, x.dtype)

    def view(self, x: Array) -> Array:
        return _window(x, self.starts, self.steps, self.shape)

    def gradient(self, g: Secret, y: Secret, x: Secret) -> InputGrads:
        return [lambda total: SliceAdd(self.starts, self.steps)(total, g)]


class SliceAdd(Op, name="slice_add"):
    """The first input, with the second added to a slice of it."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    in_place = (0,)

    def infer(self, base: TensorType, update: TensorType) -> TensorType:
        require(base.dtype == update.dtype, "the inputs must have one dtype")
        _check_window(base.shape, self.starts, self.steps, update.shape)
        return base

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return inputs[1].size

    def kernel(self, base: Array, update: Array, out: Array) -> None:
        out[...] = base  # Free when they are the same memory.
        window = _window(out, self.starts, self.steps, update.shape)
        window += update

    def gradient(self, g: Secret, y: Secret, base: Secret, update: Secret) -> InputGrads:
        return [g, Slice(self.starts, self.steps, update.shape)(g)]


def _rows(table: TensorType, ids: TensorType) -> TensorType:
    require(table.shape, "a scalar has no rows")
    require(ids.dtype.kind == "i", f"indices must be integers, not {ids.dtype}; use astype")
    return TensorType(ids.shape + table.shape[1:], table.dtype)


def _in_range(ids: Array, table: Array) -> Array:
    valid = (ids >= 0) & (ids < len(table))
    return np.reshape(valid, ids.shape + (1,) * (table.ndim - 1))


class Gather(Op, name="gather"):
    """Rows of a table. An index outside [0, rows) gives zeros."""

    def infer(self, table: TensorType, ids: TensorType) -> TensorType:
        return _rows(table, ids)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 2 * out.size

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        temporaries = tile_bytes(out.size, out.dtype.itemsize) + tile_bytes(inputs[1].size, 24)
        return super().scratch(out, inputs[1]) + temporaries

    def kernel(self, table: Array, ids: Array, out: Array) -> None:
        if not len(table) or not out.size:
            out.fill(0)
            return
        dense = table.flags.c_contiguous  # Any other table, `take` would first copy whole.
        for tile in tiles(ids.shape if dense else out.shape):
            own, rows = ids[*tile[: ids.ndim], ...], out[tile]
            if dense:
                table.take(own, 0, rows, "clip")
            else:
                rows[...] = table[np.clip(own, 0, len(table) - 1), *tile[ids.ndim :]]
            np.multiply(bits(rows), _in_range(own, table), out=bits(rows))

    def gradient(self, g: Secret, y: Secret, table: Secret, ids: Secret) -> InputGrads:
        return [lambda total: scatter_add(total, ids, g), None]


class ScatterAdd(Op, name="scatter_add"):
    """A table with updates added to some rows. Repeats add up; indices out of range are skipped."""

    in_place = (0,)

    def infer(self, table: TensorType, ids: TensorType, updates: TensorType) -> TensorType:
        expected = _rows(table, ids)
        require(updates == expected, f"the updates must be {expected}, not {updates}")
        return table

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 5 * inputs[2].size

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        _, ids, updates = inputs
        temporaries = tile_bytes(updates.size, 16 + out.dtype.itemsize) + tile_bytes(ids.size, 32)
        return super().scratch(updates._replace(dtype=INT64)) + temporaries

    def kernel(self, table: Array, ids: Array, updates: Array, out: Array) -> None:
        out[...] = table  # Free when they are the same memory.
        if not out.size or not updates.size:
            return
        # add.at is many times faster on a flat array than on rows.
        flat, width, done = out.reshape(-1), out.size // len(out), 0
        # Leaving out the skipped updates would allocate by their number, and no addend keeps all
        # bits: 0.0 changes -0.0, and -0.0 flushes a denormal. So they all go to the first element,
        # whose true value is summed in `first[0]` and put back.
        first = flat[:1].repeat(2)
        for tile in tiles(updates.shape):
            own = ids[*tile[: ids.ndim], ...].reshape(-1, 1)
            values, column = updates[tile].reshape(len(own), -1), done % width
            valid = ((own >= 0) & (own < len(out))).astype(np.intp)
            places = valid * np.arange(column, column + values.shape[1])
            places += valid * own * width
            np.add.at(flat, places.reshape(-1), values.reshape(-1))
            if not column:
                np.add.at(first, (own[:, 0] != 0).astype(np.intp), values[:, 0])
            done += values.size
            del places, values
        flat[:1] = first[:1]

    def gradient(
        self, g: Secret, y: Secret, table: Secret, ids: Secret, updates: Secret
    ) -> InputGrads:
        return [g, None, gather(g, ids)]


gather = Gather()
scatter_add = ScatterAdd()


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
        x, axis = reshape(x, x.size), 0
    axis = as_axis(axis, x.ndim)
    return gather_along(x, _indices(indices, x.shape[axis]), axis)


@function
def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Secret:
    """For each place on the other axes, the entries that `indices` names along `axis`."""
    x = as_secret(x)
    axis = as_axis(axis, x.ndim)
    ids = _indices(indices, x.shape[axis])
    require(ids.ndim == x.ndim, "the indices need as many axes as the tensor")
    grid = np.indices([1 if a == axis else size for a, size in enumerate(x.shape)], sparse=True)
    return gather_nd(x, [ids if a == axis else constant(grid[a]) for a in range(x.ndim)])


@function
def one_hot(indices: Any, depth: int, axis: int = -1, dtype: Any = "float32") -> Secret:
    """A new axis of `depth` zeros with a 1 at each index. An index out of range gives all zeros."""
    ids, depth = as_secret(indices), as_int(depth, "depth")
    require(ids.dtype.kind == "i", f"indices must be integers, not {ids.dtype}; use astype")
    require(depth >= 0, "depth cannot be negative")
    hits = expand_dims(ids, -1) == np.arange(depth, dtype=ids.dtype)
    return astype(moveaxis(hits, -1, axis), dtype)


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
                "a secret mask would make the result's size secret; keep the shape with gb.where",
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
