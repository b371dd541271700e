"""Chooses, compiles and launches the kernels of invert.cu."""

import functools
from collections.abc import Collection
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.types import FLOAT32, DType

WARP = 32
MAX_IN_WARP = 32
MAX_IN_PANELS = 2048
TILE, TILE_THREADS = 64, 256

# By the bytes of an entry: up to which n, the warps of a block, and the blocks that a
# multiprocessor should hold, which caps a thread's registers. Chosen by timing on an H100.
_BLOCK_SHAPES = {
    4: (
        (40, 2, 10),
        (48, 3, 9),
        (64, 4, 7),
        (96, 4, 4),
        (100, 5, 3),
        (128, 8, 2),
        (160, 10, 1),
        (192, 12, 1),
        (224, 16, 1),
    ),
    8: ((48, 2, 6), (64, 4, 4), (96, 8, 2), (100, 10, 1), (128, 8, 1)),
}
MAX_IN_BLOCK = {size: shapes[-1][0] for size, shapes in _BLOCK_SHAPES.items()}

_NULL = np.uintp(0)


class Inversion(NamedTuple):
    """One entry for each matrix. A field that was not asked for may be None."""

    sign: Any
    logdet: Any
    det: Any
    inverse: Any


class LaunchConfig(NamedTuple):
    """A kernel for one size and dtype, and how to launch it."""

    name: str
    options: tuple[str, ...]
    threads: int
    shared_bytes: int
    matrices_per_block: int = 1
    panel_width: int = 0


def source() -> str:
    return resources.files(__package__).joinpath("invert.cu").read_text(encoding="utf-8")


@functools.cache
def launch_config(n: int, dtype: DType, invert: bool) -> LaunchConfig | None:
    """None if the matrix is too large. Shared memory stays within the 48 KiB of every device."""
    if n <= MAX_IN_WARP:
        return _in_warp(n, dtype, invert)
    if n <= MAX_IN_BLOCK[dtype.itemsize]:
        return _in_block(n, dtype, invert)
    return _in_panels(n, dtype, invert) if n <= MAX_IN_PANELS else None


def _in_warp(n: int, dtype: DType, invert: bool) -> LaunchConfig:
    threads, lanes = 128, 1 << (n - 1).bit_length()
    per_block = threads // lanes
    shared_bytes = per_block * n * ((n | 1) * dtype.itemsize + 4)
    options = _options(dtype, invert, THREADS=threads, N=n, LANES=lanes)
    return LaunchConfig("invert_in_warp", options, threads, shared_bytes, per_block)


def _in_block(n: int, dtype: DType, invert: bool) -> LaunchConfig:
    rows = -(-n // WARP)
    _, warps, blocks = next(shape for shape in _BLOCK_SHAPES[dtype.itemsize] if n <= shape[0])
    shared_bytes = (WARP * (n | 1) + 2 * rows * WARP + n) * dtype.itemsize + 8 * n
    options = _options(dtype, invert, THREADS=warps * WARP, N=n, BLOCKS=blocks)
    return LaunchConfig("invert_in_block", options, warps * WARP, shared_bytes)


def _in_panels(n: int, dtype: DType, invert: bool) -> LaunchConfig:
    rows = 1 if n <= 512 else 2 if n <= 1024 else 4
    width = min(32, 256 // (rows * dtype.itemsize))
    threads = -(-n // (rows * WARP)) * WARP
    shared_bytes = 12 * WARP + (width + 1) * width * dtype.itemsize + 4 * width
    options = _options(dtype, invert, THREADS=threads, ROWS=rows, WIDTH=width)
    return LaunchConfig("factor_panel", options, threads, shared_bytes, panel_width=width)


def _options(dtype: DType, invert: bool, **sizes: int) -> tuple[str, ...]:
    macros = {"REAL": "float" if dtype == FLOAT32 else "double", "INVERT": int(invert), **sizes}
    return ("--std=c++17", *(f"-D{macro}={value}" for macro, value in macros.items()))


@functools.cache
def _compile(cupy: Any, name: str, options: tuple[str, ...]) -> Any:
    return cupy.RawKernel(source(), name, options=options)


def eliminate(cupy: Any, a: Any, fields: Collection[str]) -> Inversion | None:
    """Enqueue the named fields for `a`, [..., n, n] and not empty. None if n is too large."""
    shape, dtype = a.shape, a.dtype
    n, batch = shape[-1], shape[:-2]
    chosen = launch_config(n, dtype, "inverse" in fields)
    if chosen is None:
        return None
    a, count = cupy.ascontiguousarray(a), a.size // (n * n)
    found = Inversion(
        cupy.empty(batch, dtype) if "sign" in fields else None,
        cupy.empty(batch, dtype) if "logdet" in fields else None,
        cupy.empty(batch, dtype) if "det" in fields else None,
        cupy.empty(shape, dtype) if "inverse" in fields else None,
    )
    *scalars, inverse = (_NULL if x is None else x for x in found)
    if chosen.panel_width:
        _eliminate_in_panels(cupy, chosen, a, count, scalars, found.inverse)
        return found
    # A grid's first axis takes 2**31 - 1 blocks, and that many would read over a terabyte.
    _compile(cupy, chosen.name, chosen.options)(
        (-(-count // chosen.matrices_per_block),),
        (chosen.threads,),
        (a, inverse, *scalars, np.int64(count)),
        shared_mem=chosen.shared_bytes,
    )
    return found


def _eliminate_in_panels(
    cupy: Any, chosen: LaunchConfig, a: Any, count: int, scalars: list[Any], inverse: Any
) -> None:
    n, width = a.shape[-1], chosen.panel_width
    factor, apply, put_in_order = (
        _compile(cupy, name, chosen.options)
        for name in (chosen.name, "apply_panel", "put_in_order")
    )
    work = cupy.empty(a.shape, a.dtype)
    scratch = (
        cupy.empty((count, 3 * width + 1, n), a.dtype),
        cupy.empty((count, 3 * n + 1), np.int32),
    )
    per_matrix = (count,), (chosen.threads,)
    per_tile = (count * (-(-n // TILE)) ** 2,), (TILE_THREADS,)
    size, tile_bytes = np.int32(n), 2 * width * TILE * a.dtype.itemsize
    for first in range(0, n, width):
        latest, place = work if first else a, (size, np.int32(first))
        factor(*per_matrix, (latest, *scratch, *scalars, *place), shared_mem=chosen.shared_bytes)
        if inverse is not None or first + width < n:
            apply(*per_tile, (latest, work, *scratch, *place), shared_mem=tile_bytes)
    if inverse is not None:
        put_in_order(*per_tile, (work, inverse, *scratch, size), shared_mem=0)
