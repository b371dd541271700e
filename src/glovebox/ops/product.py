"""Matrix products and contractions."""

import math
import string
from typing import Any

from glovebox.core.function import function
from glovebox.core.secret import Secret
from glovebox.core.types import BOOL, INT64, require
from glovebox.ops.meaning import check_mixing
from glovebox.ops.operands import promote
from glovebox.ops.reduce import reduce_with
from glovebox.ops.select import astype
from glovebox.ops.shape import broadcast_to, moveaxis, reshape, squeeze, transpose
from glovebox.primitives.product import Matmul, multiply_stacks
from glovebox.primitives.reduce import Sum


@function
def matmul(a: Any, b: Any) -> Secret:
    """The matrix product. Leading axes broadcast, and a vector counts as a row or a column."""
    check_mixing([a, b])
    a, b = promote(a, b)
    require(a.ndim and b.ndim, "a scalar has no matrix product; use *")
    if a.dtype == BOOL:
        return matmul(astype(a, INT64), b) > 0
    if b.ndim == 1:
        return squeeze(matmul(a, b[:, None]), -1)
    if a.ndim == 1:
        return squeeze(matmul(a[None], b), -2)
    product: Secret = multiply_stacks(a, b)
    return product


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
