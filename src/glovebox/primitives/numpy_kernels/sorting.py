"""A stable argsort whose allocations depend only on shapes.

NumPy's stable sorts allocate a buffer only for some orders. Its default sort works in place, but
is not stable. So each value's index is packed under its key, which leaves no ties to break.
"""

import math

import numpy as np

from glovebox.core.types import BOOL, Array, TensorType
from glovebox.primitives.numpy_kernels.binding import tile_bytes
from glovebox.primitives.tiles import TILE, tiles

# NumPy's stable sort takes an axis this short by insertion alone, with no buffer.
_SHORT = 32


def stable_argsort(x: Array, axis: int, out: Array) -> None:
    x, out = x.swapaxes(axis, -1), out.swapaxes(axis, -1)
    length = x.shape[-1]
    for lanes in tiles(x.shape, max(length, TILE)) if x.size else ():
        if x.dtype == BOOL:
            _partition(x[lanes], out[lanes])
        elif length <= _SHORT:
            out[lanes] = x[lanes].argsort(kind="stable")
        else:
            _radix_sort(x[lanes], out[lanes])


def argsort_scratch(x: TensorType, axis: int) -> int:
    length = x.shape[axis]
    at_once = min(x.size, max(length, TILE))
    if x.dtype == BOOL:
        return 10 * at_once
    passes = len(_shifts(max(length, TILE), x.dtype.itemsize))
    in_out = math.prod(x.shape[axis + 1 :]) == 1
    return 8 * min(passes - in_out, 2) * at_once + tile_bytes(x.size, 48)


def _partition(x: Array, out: Array) -> None:
    """Each value is true in just one of the two halves, so the number of indices is fixed."""
    halves = np.empty((*x.shape[:-1], 2, x.shape[-1]), BOOL)
    np.logical_not(x, out=halves[..., 0, :])
    halves[..., 1, :] = x
    indices = np.flatnonzero(halves).reshape(x.shape)
    np.floor_divide(indices, x.shape[-1], out=out)  # Many times faster than a remainder.
    out *= -x.shape[-1]
    out += indices


def _shifts(size: int, itemsize: int) -> range:
    """Where each digit of a key starts. A digit and an index below `size` fill 64 bits."""
    return range(0, 8 * itemsize, 64 - size.bit_length())


def _keys(x: Array) -> Array:
    """Unsigned integers in the order of `x`, equal where its values are, and largest for NaN."""
    signed, unsigned = f"i{x.itemsize}", f"u{x.itemsize}"
    top = 8 * x.itemsize - 1
    if x.dtype.kind == "i":
        return np.asarray(x.view(unsigned) ^ (1 << top))
    # Adding zero turns -0.0 into 0.0, and denormals too wherever they compare as zero.
    keys: Array = (x + 0).view(signed)
    keys ^= (keys >> top) | (-1 << top)
    keys |= -np.isnan(x).view(np.int8)
    return keys.view(unsigned)


def _radix_sort(x: Array, out: Array) -> None:
    """Along the last axis, by the least significant digit first. Indices count through all of x."""
    values, length = x.reshape(-1), x.shape[-1]
    shifts, order = _shifts(x.size, x.itemsize), None
    index_bits = 64 - shifts.step
    for shift in shifts:
        in_out = shift == shifts[-1] and out.flags.c_contiguous
        indices = out.reshape(-1) if in_out else np.empty(x.size, np.int64)
        words = indices.view(np.uint64)
        for start in range(0, x.size, TILE):
            part = slice(start, start + TILE)
            keys = _keys(values[part] if order is None else values[order[part]])
            packed = words[part]
            np.right_shift(keys, shift, out=packed)
            packed <<= index_bits
            packed |= np.arange(start, start + len(packed), dtype=np.uint64)
        words.reshape(-1, length).sort()
        indices &= (1 << index_bits) - 1
        if order is not None:
            for part_of in tiles(indices.shape):
                indices[part_of] = order.take(indices[part_of], mode="clip")
        order = indices
    firsts = np.arange(0, x.size, length).reshape(*x.shape[:-1], 1)
    np.subtract(out if in_out else indices.reshape(x.shape), firsts, out=out)
