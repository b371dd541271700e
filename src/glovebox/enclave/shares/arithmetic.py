"""A float32 product as one of integers, those as random shares, and Freivalds' test of the result.

Every row of the left side and every column of the right is scaled to the same norm, so by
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
# A wrong element is off by less than 2^32. Times the 2^32 values that its entry of a vector can
# take, that gives as many different integers, which also differ modulo 2^64. At most one of them
# makes its row's sums agree, so each vector misses with a chance of at most 2^-32.
_VECTORS = 2
# The elements of a share that are sent at once. With fewer, waking its worker would cost more.
_BATCH = 1 << 20


class Shares(NamedTuple):
    """An int32 matrix, or its transpose, as a sum of `parts`. A seed stands for a random part."""

    parts: Sequence[bytes | Array]
    shape: Shape
    transposed: bool

    @property
    def size(self) -> Shape:
        """The rows and columns of the matrix. `shape` is that of the parts."""
        return self.shape[::-1] if self.transposed else self.shape

    def expand(self, index: int) -> Array:
        part = self.parts[index]
        if isinstance(part, bytes):
            part = Generator(part).integers(math.prod(self.shape), np.int32).reshape(self.shape)
        return part.T if self.transposed else part

    def held_by(self, worker: int, workers: int) -> "Shares":
        """A plain matrix whole, one part of two, or two of three: never all the parts of many."""
        count = len(self.parts)
        assert count in (1, workers)
        return self._replace(
            parts=[self.parts[(worker + i) % count] for i in range(max(1, count - 1))]
        )


class Split:
    """`x` scaled, rounded and split: fresh seeds, and a rest that is made as it is sent.

    A pass through `rest` also fills `images`, with the rounded matrix times each of the `vectors`.
    """

    def __init__(self, x: Array, rows: Array, columns: Array, vectors: Array, parts: int) -> None:
        self.images = np.zeros((len(vectors), len(x)), np.int64)
        self._vectors, self._down = vectors, is_transposed(x)
        self._x, self._scales = (x.T, (columns, rows)) if self._down else (x, (rows, columns))
        self._seeds = [
            Generator().integers(SEED_SIZE, np.uint8).tobytes() for _ in range(parts - 1)
        ]

    def rest(self) -> Iterator[Array]:
        """The last part, a batch of rows at a time."""
        masks, (rows, columns) = list(map(Generator, self._seeds)), self._scales
        self.images[...] = 0
        for batch in passes.blocks(self._x, _BATCH):
            rest = np.empty(self._x[batch].shape, np.int32)
            for block in passes.blocks(rest):
                part, start = rest[block], batch.start + block.start
                place = slice(start, start + len(part))
                passes.to_integers(self._x[place], rows[place], columns, part)
                _add_images(part, place, self._down, self._vectors, self.images)
                for mask in masks:
                    part -= mask.integers(part.size, np.int32).reshape(part.shape)
            yield rest

    def outline(self) -> Shares:
        """The shares, with zeros that take no memory in place of the rest."""
        shape = self._x.shape
        return Shares([*self._seeds, np.broadcast_to(np.int32(0), shape)], shape, self._down)

    def whole(self) -> Shares:
        return self.outline()._replace(parts=[*self._seeds, np.concatenate(list(self.rest()))])


class Scales(NamedTuple):
    """What the enclave keeps of a right side. None of it ever leaves."""

    balance: Array  # Its rows were divided by these, so the left side's columns are multiplied.
    units: Array  # What an integer 1 is worth in each column.
    vectors: Array
    images: Array  # Those of its Split, which must have been gone through.
    kept: Array | None  # The rows that were left out.


def split_right(b: Array, parts: int, a: Array | None = None) -> tuple[Split, Scales]:
    """Rows are first brought to one size, or large inputs with small weights would drown the rest.

    That size is taken with all columns made alike, so that no single column decides it. If `b` is
    to meet only `a`, the rows that stay at home are left out of it too.
    """
    balance = _norms(b, 1 / _norms(b.T, np.ones(len(b))), skip_nan=True)
    evening, kept = np.where(balance > 0, 1 / balance, 0), None
    if a is not None:
        evening[kept := _staying(a, balance)] = 0
    units = _norms(b.T, evening) / _NORM
    vectors = Generator().integers(_VECTORS * len(units), np.int32).reshape(_VECTORS, -1)
    split = Split(b, evening, 1 / units, vectors, parts)
    return split, Scales(balance, units, vectors, split.images, kept)


def split_left(a: Array, right: Scales, parts: int) -> tuple[Split, Array, Array]:
    """Also gives the units of its rows, and the columns that are left out: see `outliers`.

    Its images are what the product's must be.
    """
    weights = right.balance.copy()
    kept = _staying(a, weights) if right.kept is None else right.kept
    weights[kept] = 0
    units = _norms(a, weights) / _NORM
    return Split(a, 1 / units, weights, right.images, parts), units, kept


def combine(answers: Sequence[Array], units: Array, right: Scales, add: bool, out: Array) -> Array:
    """Write the sum of the answers to `out` as floats, and return it times the vectors."""
    found = np.zeros((_VECTORS, len(units)), np.int64)
    rows, columns = units, right.units
    if down := is_transposed(out):
        answers, out, rows, columns = [x.T for x in answers], out.T, columns, rows
    for block in passes.blocks(out):
        total = functools.reduce(np.add, [answer[block] for answer in answers])
        _add_images(total, block, down, right.vectors, found)
        passes.to_floats(total, rows[block], columns, add, out[block])
    return found


def due_row(left: Shares, right: Shares, row: int) -> Array:
    """One row of what a worker that holds these shares should answer."""
    total = np.zeros(right.size[1], np.int32)
    for i, j in [(0, 0), (0, 1), (1, 0)][: 2 * len(left.parts) - 1]:
        total += np.einsum("k,kn->n", left.expand(i)[row].copy(), right.expand(j))
    return total


def is_transposed(x: Array) -> bool:
    return x.strides[1] != x.itemsize


def in_order(x: Array) -> Array:
    """The same matrix, with its rows or else its columns contiguous. All above need that."""
    return x if x.itemsize in x.strides else x.copy()


def _staying(a: Array, balance: Array) -> Array:
    return outliers.largest(_norms(a.T, 1 / _norms(a, balance), skip_nan=True) * balance)


def _norms(x: Array, weights: Array, skip_nan: bool = False) -> Array:
    sums, down = np.zeros(len(x)), is_transposed(x)
    passes.add_squares(x.T if down else x, down, skip_nan, weights, sums)
    return np.sqrt(sums)


def _add_images(part: Array, block: slice, down: bool, vectors: Array, images: Array) -> None:
    for vector, image in zip(vectors, images, strict=True):
        if down:
            passes.add_products(part, True, vector[block], image)
        else:
            passes.add_products(part, False, vector, image[block])
