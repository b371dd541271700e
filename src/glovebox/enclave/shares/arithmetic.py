"""Quantises a float32 product, splits it into additive shares, and checks it by Freivalds' test.

Every row of the left operand and every column of the right is scaled to the same norm, so by
Cauchy-Schwarz each element of the product fits an int32, and shares can wrap modulo 2^32. A zero
row gets the unit 0, and one that is not finite a unit that makes its results NaN. Both are rounded
to zeros, by the same instructions as any other. Callers silence NumPy's floating-point warnings.
"""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.types import Array, Shape
from glovebox.enclave.randomness import Generator
from glovebox.enclave.shares import outliers, passes
from glovebox.enclave.shares.passes import is_transposed

SEED_SIZE = 32
# Freivalds' random vectors. A wrong element is off by less than 2^32. Times the 2^32 values that
# its entry of a vector can take, that gives 2^32 integers that differ modulo 2^64. At most one
# makes its row's checksums agree, so each vector misses with a probability of at most 2^-32.
_VECTORS = 2
# So many elements stay in the cache from one pass to the next, and fill one record of a link.
_BLOCK = 1 << 18


class Shares(NamedTuple):
    """An int32 matrix, or its transpose, as a sum of `parts`. A random one is given by its seed."""

    parts: Sequence[bytes | Array]
    shape: Shape
    transposed: bool

    def expand(self, index: int) -> Array:
        part = self.parts[index]
        if isinstance(part, bytes):
            part = Generator(part).integers(math.prod(self.shape), np.int32).reshape(self.shape)
        return part.T if self.transposed else part

    def held_by(self, worker: int, workers: int) -> "Shares":
        """A worker's view: a plain matrix, one share of two, or two of three. Never a secret."""
        count = len(self.parts)
        assert count in (1, workers)
        return self._replace(
            parts=[self.parts[(worker + i) % count] for i in range(max(1, count - 1))]
        )


class Split:
    """`x` quantised and split into shares: fresh seeds, and a last one that is made as it is sent.

    Making the last share also fills `checksums`: the quantised matrix times each of the `vectors`.
    """

    def __init__(self, x: Array, rows: Array, columns: Array, vectors: Array, parts: int) -> None:
        self.checksums = np.zeros((len(vectors), len(x)), np.int64)
        self._vectors, (self._x, self._transposed) = vectors, passes.as_stored(x)
        self._scales = (columns, rows) if self._transposed else (rows, columns)
        self._seeds = [os.urandom(SEED_SIZE) for _ in range(parts - 1)]

    def last_share(self) -> Iterator[Array]:
        """A block of rows at a time."""
        masks, (rows, columns) = list(map(Generator, self._seeds)), self._scales
        self.checksums[...] = 0
        for block in _blocks(self._x):
            share = np.empty(self._x[block].shape, np.int32)
            passes.kernels.to_integers(self._x[block], rows[block], columns, share)
            passes.kernels.add_checksums(
                share, block.start, self._transposed, self._vectors, self.checksums
            )
            for mask in masks:
                share -= mask.integers(share.size, np.int32).reshape(share.shape)
            yield share

    def outline(self) -> Shares:
        """The shares, with zeros that take no memory in place of the last one."""
        shape = self._x.shape
        return Shares([*self._seeds, np.broadcast_to(np.int32(0), shape)], shape, self._transposed)

    def whole(self) -> Shares:
        last = np.concatenate(list(self.last_share()))
        return Shares([*self._seeds, last], self._x.shape, self._transposed)


class Scales(NamedTuple):
    """What the enclave keeps of a right operand. None of it ever leaves."""

    balance: Array  # Its rows were divided by these, so the left's columns are multiplied by them.
    bounds: Array  # For each column: see `passes.measure`.
    peak: float  # No rounded entry is larger.
    vectors: Array
    checksums: Array  # Those of its Split, valid once that has made its last share.
    local: Array | None  # Marks the rows that were left out, to be multiplied in the enclave.

    @property
    def is_noisy(self) -> bool:
        return bool(self.bounds[passes.NOISE].any())


def split_right(b: Array, parts: int, a: Array | None = None) -> tuple[Split, Scales]:
    """Rows are first equilibrated, or large inputs with small weights would swamp the other terms.

    Their norms are taken over normalised columns, so that no single column decides them. If `b` is
    multiplied only by `a`, the rows that are computed locally are left out of it too.
    """
    balance, factors = np.empty(len(b)), np.empty(len(b))
    passes.kernels.equilibrate(*passes.as_stored(b.T), balance, factors)
    local = None if a is None else outliers.choose(a, balance)
    left_out = np.zeros(len(b), np.uint8) if local is None else local
    scales, bounds, peak = passes.measure(b.T, factors, left_out)
    vectors = Generator().integers(_VECTORS * len(scales), np.int32).reshape(_VECTORS, -1)
    split = Split(b, factors, scales, vectors, parts)
    return split, Scales(balance, bounds, peak, vectors, split.checksums, local)


def split_left(a: Array, right: Scales, parts: int) -> tuple[Split, Array, Array]:
    """Also gives the bounds of its rows, and marks of the columns left out: see `outliers`.

    The product's checksums must equal those of the Split.
    """
    weights = right.balance.copy()
    local = outliers.choose(a, weights) if right.local is None else right.local
    missing = outliers.count(len(local)) if right.local is None else 0
    scales, bounds, _ = passes.measure(a, weights, local, missing, right.peak)
    return Split(a, scales, weights, right.checksums, parts), bounds, local


def combine(
    answers: Sequence[Array], rows: Array, right: Scales, local: Array, add: bool, out: Array
) -> Array:
    """Write the sum of the answers and `local` to `out`, and return the answers' checksums."""
    found, columns = np.zeros((_VECTORS, len(out)), np.int64), right.bounds
    if transposed := is_transposed(out):
        answers, local, out, rows, columns = [x.T for x in answers], local.T, out.T, columns, rows
    for block in _blocks(out):
        total = functools.reduce(np.add, [answer[block] for answer in answers])
        passes.kernels.add_checksums(total, block.start, transposed, right.vectors, found)
        passes.kernels.to_floats(total, rows[:, block], columns, local[block], add, out[block])
    return found


def expected_row(left: Shares, right: Shares, row: int) -> Array:
    """One row of what a worker that holds these shares should answer."""
    total = np.zeros(right.shape[0 if right.transposed else 1], np.int32)
    for i, j in [(0, 0), (0, 1), (1, 0)][: 2 * len(left.parts) - 1]:
        total += np.einsum("k,kn->n", left.expand(i)[row].copy(), right.expand(j))
    return total


def in_order(x: Array) -> Array:
    """The same matrix, with its rows or else its columns contiguous. This module needs that."""
    return x if x.itemsize in x.strides else x.copy()


def _blocks(x: Array) -> Iterator[slice]:
    rows = max(1, _BLOCK // x.shape[1])
    return (slice(start, start + rows) for start in range(0, len(x), rows))
