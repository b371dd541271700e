"""Matrix products, and distances between rows."""

import math
from collections.abc import Sequence

import numpy as np

from glovebox.core.secret import Secret, constant
from glovebox.core.types import broadcast_shapes, require
from glovebox.ops.product import einsum
from glovebox.ops.shape import expand_dims
from glovebox.primitives.index import gather, scatter_add
from glovebox.primitives.product import Matmul
from glovebox.primitives.select import mask
from glovebox.torch.rules.elementwise import add, power, scaled, sign
from glovebox.torch.rules.operands import full
from glovebox.torch.rules.reductions import vector_norm
from glovebox.torch.rules.registry import aten, overload, rule

_matmul = Matmul()


def _check(a: Secret, b: Secret, *ranks: int) -> None:
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]:
        require(False, f"shapes {a.shape} and {b.shape} cannot be multiplied; use torch.matmul")
    if a.dtype != b.dtype:
        require(False, f"the dtypes {a.dtype} and {b.dtype} differ; convert one, as with .float()")


@rule(aten.mm.default)
def _mm(a: Secret, b: Secret) -> Secret:
    _check(a, b, 2, 2)
    return _matmul(a, b)


@rule(aten.bmm.default)
def _bmm(a: Secret, b: Secret) -> Secret:
    _check(a, b, 3, 3)
    return _matmul(a, b)


@rule(aten.mv.default)
def _mv(a: Secret, b: Secret) -> Secret:
    _check(a, b, 2, 1)
    return _matmul(a, b[:, None])[:, 0]


@rule(aten.dot.default, aten.vdot.default)
def _dot(a: Secret, b: Secret) -> Secret:
    _check(a, b, 1, 1)
    return _matmul(a[None], b[:, None]).reshape(())


def _biased(product: Secret, bias: Secret, beta: float, alpha: float) -> Secret:
    """beta * bias + alpha * product. With a beta of 0, NaN in the bias does not count."""
    fits = broadcast_shapes(product.shape, bias.shape) == product.shape
    require(fits and bias.dtype == product.dtype, "the added tensor does not fit the product")
    if product.dtype.kind != "f":
        beta, alpha = int(beta), int(alpha)
    return scaled(product, alpha) if beta == 0 else add(scaled(product, alpha), bias, beta)


@rule(aten.addmm.default)
def _addmm(bias: Secret, a: Secret, b: Secret, *, beta: float = 1, alpha: float = 1) -> Secret:
    return _biased(_mm(a, b), bias, beta, alpha)


@rule(aten.addmv.default)
def _addmv(bias: Secret, a: Secret, b: Secret, *, beta: float = 1, alpha: float = 1) -> Secret:
    return _biased(_mv(a, b), bias, beta, alpha)


@rule(aten.baddbmm.default)
def _baddbmm(bias: Secret, a: Secret, b: Secret, *, beta: float = 1, alpha: float = 1) -> Secret:
    return _biased(_bmm(a, b), bias, beta, alpha)


@rule(aten.addbmm.default)
def _addbmm(bias: Secret, a: Secret, b: Secret, *, beta: float = 1, alpha: float = 1) -> Secret:
    _check(a, b, 3, 3)
    return _biased(einsum("bij,bjk->ik", a, b), bias, beta, alpha)


@rule(overload("_trilinear"))
def _trilinear(
    a: Secret,
    b: Secret,
    c: Secret,
    lacking_a: Sequence[int],
    lacking_b: Sequence[int],
    lacking_c: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int = 1,
) -> Secret:
    """What `nn.Bilinear` calls: a sum of products of three tensors, each lacking some axes."""
    labels = "abcdefgh"[: a.ndim + len(lacking_a)]
    *terms, result = (
        "".join(label for axis, label in enumerate(labels) if axis not in lacking)
        for lacking in (lacking_a, lacking_b, lacking_c, summed)
    )
    return einsum(f"{','.join(terms)}->{result}", a, b, c)


def _norm_gradient(g: Secret, difference: Secret, p: float, norm: Secret) -> Secret:
    """The gradient of the p-norm along the last axis. It is 0 where there is no difference."""
    g, norm, size = g[..., None], norm[..., None], abs(difference)
    if p == 0:
        return full(difference.shape, 0, g.dtype)
    if p == math.inf:
        return mask(g * sign(difference), size == norm)
    return mask(g * sign(difference) * power(size / norm, p - 1), size != 0)


def _all_differences(a: Secret, b: Secret) -> Secret:
    return expand_dims(a, -2) - expand_dims(b, -3)


@rule(overload("_cdist_forward"))
def _cdist(a: Secret, b: Secret, p: float, compute_mode: int | None) -> Secret:
    return vector_norm(_all_differences(a, b), p, -1)


@rule(overload("_cdist_backward"))
def _cdist_backward(g: Secret, a: Secret, b: Secret, p: float, distances: Secret) -> Secret:
    return _norm_gradient(g, _all_differences(a, b), p, distances).sum(-2)


def _pairs(x: Secret) -> list[Secret]:
    return list(map(constant, np.triu_indices(len(x), 1)))


@rule(overload("_pdist_forward"))
def _pdist(x: Secret, p: float = 2) -> Secret:
    first, second = _pairs(x)
    return vector_norm(gather(x, first) - gather(x, second), p, -1)


@rule(overload("_pdist_backward"))
def _pdist_backward(g: Secret, x: Secret, p: float, distances: Secret) -> Secret:
    first, second = _pairs(x)
    parts = _norm_gradient(g, gather(x, first) - gather(x, second), p, distances)
    return scatter_add(scatter_add(full(x.shape, 0, x.dtype), first, parts), second, -parts)
