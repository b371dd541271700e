"""What stands in for native/oblivious/ without the C++ core. None of it is constant-time.

What these kernels allocate still depends on shapes alone. They use one thread.
"""

import numpy as np

from glovebox.core.types import FLOAT32, FLOAT64, INT64, Array, DType, TensorType
from glovebox.primitives.numpy_kernels.binding import tile_bytes
from glovebox.primitives.numpy_kernels.bits import bits
from glovebox.primitives.numpy_kernels.product import multiply, product_scratch  # noqa: F401
from glovebox.primitives.numpy_kernels.sorting import argsort_scratch, stable_argsort
from glovebox.primitives.numpy_kernels.trees import (  # noqa: F401
    tree_histogram,
    tree_histogram_bytes,
    tree_leaves,
    tree_leaves_bytes,
)
from glovebox.primitives.tiles import tiles

# NumPy copies what it searches, so it gets this many elements at a time.
_SEARCHED = 1 << 17
# NumPy adds along an outer axis one term after another, so a long float32 sum would drift.
_LONG_SUM = 1024


def _accumulator(dtype: DType, terms: int) -> DType:
    return FLOAT64 if dtype == FLOAT32 and terms > _LONG_SUM else dtype


def workspace(name: str, axis: int, threads: int, out: TensorType, *inputs: TensorType) -> int:
    """The scratch of the op with this name, beyond what `Op.scratch` allows every op."""
    x, last = inputs[0], inputs[-1]
    match name:
        case "argsort":
            return argsort_scratch(x, axis) + _wide_buffers(x)
        case "sort":
            indices = 8 * (last.size + sum(last.shape))
            return argsort_scratch(last, axis) + indices + out.nbytes + 2 * _wide_buffers(out)
        case "matmul":
            return product_scratch(out, *inputs)
        case "lexsort":
            keys = TensorType((*x.shape[:-2], x.shape[-1]), x.dtype)
            return (
                argsort_scratch(keys, axis - 1) + 8 * keys.size + out.nbytes + 3 * _wide_buffers(x)
            )
        case "segment_scan":
            return 2 * out.nbytes + 2 * out.size
        case "argmax" | "argmin":
            copied = min(x.size, _SEARCHED) * x.dtype.itemsize + 8 * min(out.size, _SEARCHED)
            return copied + 16 * (x.shape[axis] // _SEARCHED)
        case "sum" if _accumulator(x.dtype, x.size // (out.size or 1)) != x.dtype:
            return 8 * out.size + _wide_buffers(x)
        case "cumsum" if _accumulator(x.dtype, x.shape[axis]) != x.dtype:
            return tile_bytes(out.size, 24)
        case "gather":
            return tile_bytes(out.size, out.dtype.itemsize) + tile_bytes(last.size, 24)
        case "scatter_add":
            each = 16 + out.dtype.itemsize
            return (
                tile_bytes(last.size, each) + tile_bytes(inputs[1].size, 32) + _wide_buffers(last)
            )
    return 0


def _wide_buffers(x: TensorType) -> int:
    """What NumPy's three buffers of 8,192 elements take more, if they hold 8 bytes for each."""
    return 3 * min(x.size, 8192) * (8 - x.dtype.itemsize)


def sort(
    values: Array | None, keys: Array, axis: int, out: Array, secret: bool, threads: int
) -> None:
    """Without `values`, the indices that sort."""
    if values is None:
        stable_argsort(keys, axis, out)
    elif out.size:
        index: list[Array] = list(np.indices(keys.shape, sparse=True))
        index[axis] = np.empty(keys.shape, INT64)
        stable_argsort(keys, axis, index[axis])
        out[...] = values[*index]


def lexsort(x: Array, keys: int, run: int, out: Array, threads: int) -> None:
    out[...] = x
    order = np.empty(x.shape[:-2] + x.shape[-1:], INT64)
    for key in reversed(range(keys) if x.size else ()):
        stable_argsort(out[..., key, :], order.ndim - 1, order)
        out[...] = np.take_along_axis(out, order[..., None, :], -1)


def segment_scan(name: str, x: Array, starts: Array, axis: int, out: Array, threads: int) -> None:
    """Each step doubles the distance that a value has been carried."""
    out[...] = x
    values, begun = out.swapaxes(axis, 0), starts.swapaxes(axis, 0).copy()
    for gap in (1 << level for level in range(max(len(values) - 1, 0).bit_length())):
        before, own = values[:-gap], values[gap:]
        combine = np.add if name == "sum" else np.maximum
        own[...] = np.where(begun[gap:], own, before if name == "first" else combine(before, own))
        begun[gap:] = begun[gap:] | begun[:-gap]


def reduce(name: str, x: Array, axes: tuple[int, ...], out: Array, threads: int) -> None:
    if name.startswith("arg"):
        _search(name, x, axes[0], out)
    elif name != "sum":
        (np.maximum if name == "max" else np.minimum).reduce(x, axes, out=out, keepdims=True)
    elif (dtype := _accumulator(x.dtype, x.size // (out.size or 1))) == out.dtype:
        np.add.reduce(x, axes, dtype, out, keepdims=True)
    else:
        out[...] = np.add.reduce(x, axes, dtype, keepdims=True)


def _search(name: str, x: Array, axis: int, out: Array) -> None:
    search = getattr(np.ndarray, name)
    if x.size <= _SEARCHED:
        out[...] = search(x, axis, keepdims=True)
        return
    x, out = x.swapaxes(axis, -1), out.swapaxes(axis, -1)
    length = x.shape[-1]
    for lanes in tiles(x.shape, max(length, _SEARCHED)):
        if length <= _SEARCHED:
            out[lanes] = search(x[lanes], -1, keepdims=True)
            continue
        lane, bests = x[lanes].reshape(-1), np.arange(0, length, _SEARCHED)
        for part, start in enumerate(range(0, length, _SEARCHED)):
            bests[part] += search(lane[start : start + _SEARCHED])
        out[lanes] = bests[search(lane[bests])]


def cumsum(x: Array, axis: int, out: Array, threads: int) -> None:
    dtype = _accumulator(x.dtype, x.shape[axis])
    if dtype == out.dtype:
        np.cumsum(x, axis, dtype, out)
        return
    x, out = x.swapaxes(axis, -1), out.swapaxes(axis, -1)
    sums = np.empty(0)
    for tile in tiles(x.shape):
        terms = x[tile].astype(dtype, order="C")
        if tile[-2].start:  # This tile goes on along the axis from where the last one ended.
            terms[..., 0] += sums[..., -1]
        out[tile] = sums = np.cumsum(terms, -1)


def add_to(total: Array, update: Array) -> None:
    total += update


def _in_range(ids: Array, table: Array) -> Array:
    valid = (ids >= 0) & (ids < len(table))
    return np.reshape(valid, ids.shape + (1,) * (table.ndim - 1))


def gather(table: Array, ids: Array, out: Array) -> None:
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


def scatter_add(out: Array, ids: Array, updates: Array) -> None:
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
