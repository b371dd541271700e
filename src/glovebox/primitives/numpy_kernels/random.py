"""Philox-4x32-10, and the random ops' values from it, as in native/steps/uniform.h."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from glovebox.core.types import Array, TensorType
from glovebox.primitives.numpy_kernels.binding import kernel_of
from glovebox.primitives.random import Normal, Uniform

_BLOCK = 8192  # Counters at a time: the rounds then stay in the cache.
_WORD = 0xFFFFFFFF
MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
KEY_STEPS = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint64)
SEED_KEY = np.array([0x3EC8F720, 0x02461E29], np.uint64)


def _philox(counters: Array, key: Array) -> Array:
    """[4, n] counters to [4, n] random words. Words are 32 bits wide, held in uint64."""
    even, odd = counters[0::2].copy(), counters[1::2]
    key = key.reshape(2, 1)
    for _ in range(10):
        product = (even * MULTIPLIERS)[::-1]
        np.right_shift(product, 32, out=even)
        even ^= odd
        even ^= key
        odd = product & _WORD
        key = (key + KEY_STEPS) & _WORD
    return np.stack([even[0], odd[0], even[1], odd[1]])


def _uniform(seed: Array, count: int, dtype: np.dtype[Any]) -> Iterator[Array]:
    """At least `count` values in [0, 1), in blocks that each hold an even number of them."""
    wide = seed.astype(np.int64).astype(np.uint64)
    mixed = _philox(np.stack([wide & _WORD, wide >> 32], 1).reshape(4, 1), SEED_KEY)
    total = -(-count * dtype.itemsize // 16)
    for start in range(0, total, _BLOCK):
        numbers = np.arange(start, min(start + _BLOCK, total), dtype=np.uint64)
        counters = np.empty((4, len(numbers)), np.uint64)
        counters[0], counters[1], counters[2:] = numbers & _WORD, numbers >> 32, mixed[2:]
        words = _philox(counters, mixed[:2]).T.astype(np.uint32, order="C").reshape(-1)
        if dtype.itemsize == 4:
            yield (words & 0x7FFFFF).astype(dtype) * 2.0**-23
        else:
            yield ((words[0::2] & 0xFFFFF) * 2.0**32 + words[1::2]) * 2.0**-52


def _box_muller(uniform: Array) -> Array:
    pairs = uniform.reshape(-1, 2)
    radius = np.sqrt(-2 * np.log(np.maximum(pairs[:, 0], 1e-7)))
    angle = 2 * math.pi * pairs[:, 1]
    pairs[:, 0], pairs[:, 1] = radius * np.sin(angle), radius * np.cos(angle)
    return pairs.reshape(-1)


def _fill(out: Array, blocks: Iterable[Array]) -> None:
    rest = out.reshape(-1)
    for block in blocks:
        rest[: len(block)] = block[: len(rest)]
        rest = rest[len(block) :]


def _scratch(out: TensorType) -> int:
    return 160 * min(out.nbytes // 16 + 1, _BLOCK)


@kernel_of(Uniform, scratch=_scratch)
def uniform(op: Uniform, seed: Array, out: Array) -> None:
    _fill(out, _uniform(seed, out.size, out.dtype))


@kernel_of(Normal, scratch=_scratch)
def normal(op: Normal, seed: Array, out: Array) -> None:
    _fill(out, map(_box_muller, _uniform(seed, out.size, out.dtype)))
