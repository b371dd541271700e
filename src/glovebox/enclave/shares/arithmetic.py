"""Quantises a float32 product, splits it into additive shares, and checks it by Freivalds' test.

Every row of the left operand and every column of the right is scaled to the same norm, so by
Cauchy-Schwarz each element of the product fits an int32, and shares can wrap modulo 2^32. A zero
row gets the unit 0, and one that is not finite a unit that makes its results NaN. Both are rounded
to zeros, by the same instructions as any other. Callers silence NumPy's floating-point warnings.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from glovebox.core.types import Array, Shape
from glovebox.enclave.planner.sharing import TILE
from glovebox.enclave.randomness import Generator
from glovebox.enclave.shares import outliers, passes

SEED_SIZE = 32
# Rounding adds at most 1/2 to each of TILE elements.
_NORM = math.isqrt(2**31 - 1) - math.sqrt(TILE) / 2 - 1
# Freivalds' random vectors. A wrong element is off by less than 2^32. Times the 2^32 values that
# its entry of a vector can take, that gives 2^32 integers that differ modulo 2^64. At most one
# makes its row's checksums agree, so each vector misses with a probability of at most 2^-32.
_VECTORS = 2
# The elements of a share that are sent at once. With fewer, waking its worker would cost more.
_BATCH = 1 << 20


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
        self._vectors, self._transposed = vectors, is_transposed(x)
        self._x, self._scales = (x.T, (columns, rows)) if self._transposed else (x, (rows, columns))
        self._seeds = [
            Generator().integers(SEED_SIZE, np.uint8).tobytes() for _ in range(parts - 1)
        ]

    def last_share(self) -> Iterator[Array]:
        """A batch of rows at a time."""
        masks, (rows, columns) = list(map(Generator, self._seeds)), self._scales
        self.checksums[...] = 0
        for batch in passes.blocks(self._x, _BATCH):
            share = np.empty(self._x[batch].shape, np.int32)
            for block in passes.blocks(share):
                part, start = share[block], batch.start + block.start
                span = slice(start, start + len(part))
                passes.to_integers(self._x[span], rows[span], columns, part)
                _add_checksums(part, span, self._transposed, self._vectors, self.checksums)
                for mask in masks:
                    part -= mask.integers(part.size, np.int32).reshape(part.shape)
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
    units: Array  # The quantisation step of each column.
    vectors: Array
    checksums: Array  # Those of its Split, valid once that has made its last share.
    local: Array | None  # The rows that were left out, to be multiplied in the enclave.


def split_right(b: Array, parts: int, a: Array | None = None) -> tuple[Split, Scales]:
    """Rows are first equilibrated, or large inputs with small weights would swamp the other terms.

    Their norms are taken over normalised columns, so that no single column decides them. If `b` is
    multiplied only by `a`, the rows that are computed locally are left out of it too.
    """
    balance = _norms(b, 1 / _norms(b.T, np.ones(len(b))), skip_nan=True)
    factors, local = np.where(balance > 0, 1 / balance, 0), None
    if a is not None:
        factors[local := _local_terms(a, balance)] = 0
    units = _norms(b.T, factors) / _NORM
    vectors = Generator().integers(_VECTORS * len(units), np.int32).reshape(_VECTORS, -1)
    split = Split(b, factors, 1 / units, vectors, parts)
    return split, Scales(balance, units, vectors, split.checksums, local)


def split_left(a: Array, right: Scales, parts: int) -> tuple[Split, Array, Array]:
    """Also gives the units of its rows, and the columns that are left out: see `outliers`.

    The product's checksums must equal those of the Split.
    """
    weights = right.balance.copy()
    local = _local_terms(a, weights) if right.local is None else right.local
    weights[local] = 0
    units = _norms(a, weights) / _NORM
    return Split(a, 1 / units, weights, right.checksums, parts), units, local


def combine(answers: Sequence[Array], units: Array, right: Scales, add: bool, out: Array) -> Array:
    """Write the sum of the answers to `out` as floats, and return its checksums."""
    found = np.zeros((_VECTORS, len(units)), np.int64)
    rows, columns = units, right.units
    if transposed := is_transposed(out):
        answers, out, rows, columns = [x.T for x in answers], out.T, columns, rows
    for block in passes.blocks(out):
        total = functools.reduce(np.add, [answer[block] for answer in answers])
        _add_checksums(total, block, transposed, right.vectors, found)
        passes.to_floats(total, rows[block], columns, add, out[block])
    return found


def expected_row(left: Shares, right: Shares, row: int) -> Array:
    """One row of what a worker that holds these shares should answer."""
    total = np.zeros(right.shape[0 if right.transposed else 1], np.int32)
    for i, j in [(0, 0), (0, 1), (1, 0)][: 2 * len(left.parts) - 1]:
        total += np.einsum("k,kn->n", left.expand(i)[row].copy(), right.expand(j))
    return total


def is_transposed(x: Array) -> bool:
    return x.strides[1] != x.itemsize


def in_order(x: Array) -> Array:
    """The same matrix, with its rows or else its columns contiguous. This module needs that."""
    return x if x.itemsize in x.strides else x.copy()


def _local_terms(a: Array, balance: Array) -> Array:
    return outliers.largest(_norms(a.T, 1 / _norms(a, balance), skip_nan=True) * balance)


def _norms(x: Array, weights: Array, skip_nan: bool = False) -> Array:
    sums, transposed = np.zeros(len(x)), is_transposed(x)
    passes.add_squares(x.T if transposed else x, transposed, skip_nan, weights, sums)
    return np.sqrt(sums)


def _add_checksums(part: Array, block: slice, transposed: bool, vectors: Array, out: Array) -> None:
    for vector, checksum in zip(vectors, out, strict=True):
        if transposed:
            passes.add_products(part, True, vector[block], checksum)
        else:
            passes.add_products(part, False, vector, checksum[block])
