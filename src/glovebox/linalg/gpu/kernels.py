"""Chooses, compiles and launches the kernels of invert.cu."""

import functools
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from glovebox.core.types import FLOAT32, DType

MAX_IN_REGISTERS = 32
MAX_IN_SHARED = 128


class Inversion(NamedTuple):
    """One entry for each matrix of a stack. `inverse` is None unless it was asked for."""

    sign: Any
    logdet: Any
    det: Any
    inverse: Any


class Plan(NamedTuple):
    """A kernel for one size and dtype, and how to launch it."""

    name: str
    options: tuple[str, ...]
    threads: int
    matrices_per_block: int
    shared_bytes: int


def source() -> str:
    return resources.files(__package__).joinpath("invert.cu").read_text(encoding="utf-8")


@functools.cache
def plan(n: int, dtype: DType, invert: bool, shared_limit: int) -> Plan | None:
    """None if the matrix is too large for a block with `shared_limit` bytes of shared memory."""
    matrix_bytes = n * (n | 1) * dtype.itemsize
    if n <= MAX_IN_REGISTERS:
        lanes = 1 << (n - 1).bit_length()
        name, threads, sizes = "invert_in_registers", 128, {"N": n, "LANES": lanes}
        per_block = threads // lanes
        shared_bytes = per_block * (matrix_bytes + 4 * n)
    else:
        name, threads, sizes = "invert_in_shared", 256, {"MAX_N": MAX_IN_SHARED}
        per_block = 1
        shared_bytes = matrix_bytes + n * (dtype.itemsize + 8)
    if n > MAX_IN_SHARED or shared_bytes > shared_limit:
        return None
    real = "float" if dtype == FLOAT32 else "double"
    macros = {"REAL": real, "INVERT": int(invert), "THREADS": threads, **sizes}
    options = ("--std=c++17", *(f"-D{macro}={value}" for macro, value in macros.items()))
    return Plan(name, options, threads, per_block, shared_bytes)


@functools.cache
def _shared_limit(cupy: Any, device: int) -> int:
    return int(cupy.cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"])


@functools.cache
def _compile(cupy: Any, device: int, name: str, options: tuple[str, ...]) -> Any:
    kernel = cupy.RawKernel(source(), name, options=options)
    # A block gets more than 48 KiB only on request, and the request holds for one device.
    kernel.max_dynamic_shared_size_bytes = _shared_limit(cupy, device)
    return kernel


def eliminate(cupy: Any, a: Any, invert: bool) -> Inversion | None:
    """Enqueue a kernel for `a`, [count, n, n] and not empty. None if n is too large for them."""
    count, n, _ = a.shape
    device = a.device.id
    chosen = plan(n, a.dtype, invert, _shared_limit(cupy, device))
    if chosen is None:
        return None
    a = cupy.ascontiguousarray(a)
    sign, logdet, det = (cupy.empty(count, a.dtype) for _ in range(3))
    inverse = cupy.empty(a.shape, a.dtype) if invert else None
    # A grid's first axis takes 2**31 - 1 blocks, and that many would read over a terabyte.
    blocks = -(-count // chosen.matrices_per_block)
    _compile(cupy, device, chosen.name, chosen.options)(
        (blocks,),
        (chosen.threads,),
        (a, inverse if invert else np.uintp(0), sign, logdet, det, np.int64(count), np.int32(n)),
        shared_mem=chosen.shared_bytes,
    )
    return Inversion(sign, logdet, det, inverse)
