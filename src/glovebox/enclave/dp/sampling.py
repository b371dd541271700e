"""Poisson sampling: each batch takes each row independently, with one probability."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from glovebox.core.types import Array
from glovebox.enclave.randomness import Generator

_DEVIATIONS = 5
_SLOTS_AT_ONCE = 1 << 14


def capacity(rows: int, rate: float) -> int:
    """A batch size that is rarely exceeded. Batches are padded to it, so steps take equal work."""
    deviation = math.sqrt(rate * rows * (1 - rate))
    return min(rows, math.ceil(rate * rows + _DEVIATIONS * deviation) + _DEVIATIONS)


def batches(rows: int, rate: float, slots: int) -> Iterator[Array]:
    """Batches of row indices without end, each padded with -1 to a multiple of `slots`.

    A row's slot is random, and so tells nothing of the other rows: a kernel may round differently
    from one slot to the next, and a program could magnify that.
    """
    generator, steps = Generator(), max(1, _SLOTS_AT_ONCE // slots)
    while True:
        chosen = _sample(generator, steps * rows, rate, steps * slots)
        ends = chosen.searchsorted(rows * np.arange(steps + 1)).tolist()
        chosen %= rows
        orders = _permutations(generator, steps, slots)
        for (start, end), order in zip(pairwise(ends), orders, strict=True):
            if end - start > slots:
                (order,) = _permutations(generator, 1, -((start - end) // slots) * slots)
            batch = np.full(len(order), -1)
            batch[order[: end - start]] = chosen[start:end]
            yield batch


def _permutations(generator: Generator, count: int, length: int) -> Array:
    return generator.integers(count * length, np.int64).reshape(count, -1).argsort()


def _sample(generator: Generator, rows: int, rate: float, count: int) -> Array:
    """The gaps between chosen rows are geometric, so the work does not grow with `rows`."""
    if rate == 1:
        return np.arange(rows)
    found = np.array([-1.0])
    while found[-1] < rows:
        fractions = ((generator.integers(count, np.int64) & (2**63 - 1)) + 0.5) * 2.0**-63
        gaps = np.floor(np.log(fractions) / math.log1p(-rate)) + 1
        found = np.concatenate([found, found[-1] + gaps.cumsum()])
    return found[1 : found.searchsorted(rows)].astype(np.int64)
