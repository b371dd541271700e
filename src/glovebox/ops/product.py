"""Matrix products and contractions."""

import math
import string
from collections.abc import Iterator
from typing import Any

import numpy as np

from glovebox.core.function import function
from glovebox.core.op import InputGrads, Op
from glovebox.core.secret import Secret
from glovebox.core.threads import thread_count
from glovebox.core.types import BOOL, INT64, Array, TensorType, broadcast_shapes, require
from glovebox.ops.operands import promote
from glovebox.ops.reduce import Sum, reduce_with
from glovebox.ops.select import astype
from glovebox.ops.shape import broadcast_to, moveaxis, reshape, squeeze, transpose, unbroadcast
from glovebox.ops.tiles import tiles

# BLAS does about this many multiply-adds in the time of one elementwise operation.
_BLAS_SPEEDUP = 32
# NumPy copies a matrix whose strides BLAS cannot take. A large one goes in blocks of this side.
_BLOCK = 256


def blas_scratch(flops: int) -> int:
    """The table of jobs that OpenBLAS allocates for a call large enough to share among threads.

    This is its size in NumPy's wheels, which are built for at most 64 threads.
    """
    return 520 << 10 if flops >= 1 << 18 and thread_count() > 1 else 0


def _needs_blocks(x: Array) -> bool:
    if x.size <= _BLOCK**2:
        return False
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    by_rows = across == x.itemsize and down >= columns * x.itemsize
    by_columns = down == x.itemsize and across >= rows * x.itemsize
    return rows * columns > _BLOCK**2 and not (by_rows or by_columns)


def _blocks(size: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))


def _multiply_in_blocks(a: Array, b: Array, out: Array) -> None:
    stack = out.shape[:-2]
    a, b = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
    out.fill(0)
    for matrix in tiles(stack, 1):
        left, right, total = a[matrix], b[matrix], out[matrix]
        for rows in _blocks(a.shape[-2]):
            for terms in _blocks(a.shape[-1]):
                for columns in _blocks(b.shape[-1]):
                    total[..., rows, columns] += left[..., rows, terms] @ right[..., terms, columns]


class Matmul(Op, name="matmul"):
    """The product of two stacks of matrices, whose leading axes broadcast."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.dtype == b.dtype != BOOL, "the inputs must be numbers of one dtype")
        require(min(len(a.shape), len(b.shape)) >= 2, "the inputs need at least 2 axes")
        require(
            a.shape[-1] == b.shape[-2],
            f"the left side's {a.shape[-1]} columns must equal the right side's {b.shape[-2]} "
            "rows; transpose or reshape one of them",
        )
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return TensorType((*batch, a.shape[-2], b.shape[-1]), a.dtype)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return super().cost(out, *inputs) + out.size * inputs[0].shape[-1] // _BLAS_SPEEDUP

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        if out.dtype.kind != "f" or inputs[0].shape[-1] == 1:
            return super().scratch(out, *inputs)
        blocks = sum(min(math.prod(x.shape[-2:]), _BLOCK**2) for x in (out, *inputs))
        flops = 2 * math.prod(out.shape[-2:]) * inputs[0].shape[-1]
        return super().scratch(out, *inputs) + blocks * out.dtype.itemsize + blas_scratch(flops)

    def kernel(self, a: Array, b: Array, out: Array) -> None:
        if a.shape[-1] == 1:  # NumPy does not hand outer products to BLAS.
            np.multiply(a, b, out=out)
        elif out.dtype.kind == "f" and (_needs_blocks(a) or _needs_blocks(b)):
            _multiply_in_blocks(a, b, out)
        else:
            np.matmul(a, b, out=out)

    def gradient(self, g: Secret, y: Secret, a: Secret, b: Secret) -> InputGrads:
        return [
            unbroadcast(self(g, moveaxis(b, -1, -2)), a.shape),
            unbroadcast(self(moveaxis(a, -1, -2), g), b.shape),
        ]


@function
def matmul(a: Any, b: Any) -> Secret:
    """The matrix product. Leading axes broadcast, and a vector counts as a row or a column."""
    a, b = promote(a, b)
    require(a.ndim and b.ndim, "a scalar has no matrix product; use *")
    if a.dtype == BOOL:
        return matmul(astype(a, INT64), b) > 0
    if b.ndim == 1:
        return squeeze(matmul(a, b[:, None]), -1)
    if a.ndim == 1:
        return squeeze(matmul(a[None], b), -2)
    if a.ndim > 2 and b.ndim == 2:  # One large product, whose gradient needs no sum.
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(Matmul()(rows, b), (*a.shape[:-1], b.shape[-1]))
    return Matmul()(a, b)


@function
def dot(a: Any, b: Any) -> Secret:
    """The sum of products over the last axis of `a` and the second to last of `b`."""
    a, b = promote(a, b)
    if not a.ndim or not b.ndim:
        return promote(a * b)[0]
    if b.ndim <= 2:
        return matmul(a, b)
    b = moveaxis(b, -2, 0)
    flat = matmul(a, reshape(b, (len(b), math.prod(b.shape[1:]))))
    return reshape(flat, a.shape[:-1] + b.shape[1:])


def _parse(subscripts: str, operands: list[Secret]) -> tuple[list[str], str]:
    """Each operand's labels and the result's, with ... spelled out in characters of its own."""
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(operands), f"{subscripts!r} names {len(terms)} operands")
    for term in (*terms, result):
        letters = set(term.replace("...", "", 1))
        require(letters <= set(string.ascii_letters), f"{subscripts!r} is not a valid equation")
    spares = [x.ndim - len(t.replace("...", "")) for t, x in zip(terms, operands, strict=True)]
    for term, spare in zip(terms, spares, strict=True):
        require(spare >= 0 if "..." in term else not spare, f"{term!r} does not fit its operand")
    dots = "".join(chr(0x100 + place) for place in range(max(spares)))
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    require("..." in result or not dots, "the result needs ... too")
    result = result.replace("...", dots)
    terms = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, spares, strict=True)]
    require(
        len(set(result)) == len(result) and set(result) <= set("".join(terms)),
        "each label of the result must appear once, and in an operand",
    )
    return terms, result


def _diagonals(x: Secret, labels: str) -> tuple[Secret, str]:
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            size = x.shape[first]
            require(x.shape[last] == size, f"the axes labelled {label} differ in size")
            x = moveaxis(x, (first, last), (-2, -1))
            x = reshape(x, (*x.shape[:-2], size * size))[..., :: size + 1]
            labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    return x, labels


def _keep(x: Secret, labels: str, wanted: str) -> tuple[Secret, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in wanted]
    return reduce_with(Sum, x, axes, False), "".join(c for c in labels if c in wanted)


def _contract(
    left: tuple[Secret, str], right: tuple[Secret, str], wanted: str, sizes: dict[str, int]
) -> tuple[Secret, str]:
    """Two operands as one batched matrix product."""
    (a, of_a), (b, of_b) = _keep(*left, wanted + right[1]), _keep(*right, wanted + left[1])
    batch = [c for c in of_a if c in of_b and c in wanted]
    inner = [c for c in of_a if c in of_b and c not in wanted]
    rows, columns = [c for c in of_a if c not in of_b], [c for c in of_b if c not in of_a]

    def matrices(x: Secret, labels: str, *groups: list[str]) -> Secret:
        x = transpose(x, [labels.index(c) for group in (batch, *groups) for c in group])
        merged = [math.prod(sizes[c] for c in group) for group in groups]
        return reshape(x, [*(sizes[c] for c in batch), *merged])

    product = Matmul()(matrices(a, of_a, rows, inner), matrices(b, of_b, inner, columns))
    labels = "".join(batch + rows + columns)
    return reshape(product, [sizes[c] for c in labels]), labels


@function
def einsum(subscripts: str, *operands: Any) -> Secret:
    """Einstein summation. Operands are contracted from left to right, as matrix products."""
    require(isinstance(subscripts, str) and operands, "it takes an equation and its operands")
    values = promote(*operands)
    if values[0].dtype == BOOL:
        return einsum(subscripts, *[astype(value, INT64) for value in values]) > 0
    terms, result = _parse(subscripts, values)
    parts = list(map(_diagonals, values, terms))
    sizes: dict[str, int] = {}
    for x, labels in parts:
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            require(1 in (size, known) or size == known, f"sizes {known} and {size} do not match")
            sizes[label] = known if size == 1 else size
    parts = [(broadcast_to(x, [sizes[c] for c in labels]), labels) for x, labels in parts]
    total = parts.pop(0)
    while parts:
        part = parts.pop(0)
        total = _contract(total, part, result + "".join(labels for _, labels in parts), sizes)
    x, labels = _keep(*total, result)
    return transpose(x, [labels.index(label) for label in result])
