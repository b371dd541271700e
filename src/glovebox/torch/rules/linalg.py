"""Determinants, inverses, linear systems and Cholesky factors. A bad matrix gives NaN.

PyTorch's gradients of `det`, `slogdet` and `solve` need an LU factorization, which the enclave
does not hand out. So those three get gradients of their own.
"""

from typing import Any

import numpy as np
import torch

from glovebox import linalg
from glovebox.core.secret import Secret, constant
from glovebox.core.types import INT32, require
from glovebox.ops import reduce
from glovebox.primitives.factorizations import Adjugate
from glovebox.torch.rules.operands import cast, choose, full
from glovebox.torch.rules.registry import aten, composite, overload, rule

_DET, _SLOGDET, _SOLVE = map(overload, ("_linalg_det", "_linalg_slogdet", "_linalg_solve_ex"))


def _check(a: Secret, *others: Secret) -> None:
    require(a.dtype.kind == "f", f"it takes floats, not {a.dtype}; call .float() first")
    require(all(x.dtype == a.dtype for x in others), "the matrices must have one dtype")
    is_square = a.ndim >= 2 and a.shape[-1] == a.shape[-2]
    require(is_square, f"it takes square matrices, not shape {a.shape}")


def _nothing(a: Secret) -> Secret:
    return full((0,), 0, a.dtype)


def _info(result: Secret) -> Secret:
    """LAPACK's status, but 1 for every kind of failure."""
    return cast(reduce.any(result != result, (-2, -1)), INT32)


def _identity(a: Secret) -> Secret:
    return constant(np.eye(a.shape[-1], dtype=a.dtype))


@rule(overload("_linalg_check_errors"))
def _check_errors(info: Secret, name: str, *, is_matrix: bool) -> None:
    """An error would be a leak. The result holds NaN in its place."""


@rule(_DET)
def _det(a: Secret) -> tuple[Secret, Secret, Secret]:
    """The cofactors stand where PyTorch has the LU factors."""
    _check(a)
    return linalg.det(a), Adjugate()(a).mT, _nothing(a)


@rule(_SLOGDET)
def _slogdet(a: Secret) -> tuple[Secret, ...]:
    _check(a)
    return *linalg.slogdet(a), _nothing(a), _nothing(a)


@rule(_SOLVE)
def _solve(a: Secret, b: Secret, *, left: bool, check_errors: bool) -> tuple[Secret, ...]:
    _check(a, b)
    x = linalg.solve(a, b) if left else linalg.solve(a.mT, b.mT).mT
    return x, _nothing(a), _nothing(a), cast(~(abs(linalg.slogdet(a).sign) == 1), INT32)


@rule(aten.linalg_inv_ex.default)
def _inverse(a: Secret, *, check_errors: bool) -> tuple[Secret, Secret]:
    _check(a)
    inverse = linalg.inv(a)
    return inverse, _info(inverse)


@rule(aten.cholesky.default)
def _cholesky(a: Secret, upper: bool) -> Secret:
    _check(a)
    factor: Secret = linalg.cholesky(a.mT).mT if upper else linalg.cholesky(a)
    return factor


@rule(aten.linalg_cholesky_ex.default)
def _cholesky_ex(a: Secret, *, upper: bool, check_errors: bool) -> tuple[Secret, Secret]:
    factor = _cholesky(a, upper)
    return factor, _info(factor)


@rule(aten.linalg_solve_triangular.default)
def _solve_triangular(
    a: Secret, b: Secret, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Secret:
    _check(a, b)
    require(b.ndim >= 2, "the right-hand side must be a matrix")
    if not left:
        return _solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if unitriangular:
        a = choose(_identity(a) == 1, 1, a)
    x: Secret = linalg.solve_triangular(a, b, lower=not upper)
    return x


@rule(aten.cholesky_solve.default)
def _cholesky_solve(b: Secret, factor: Secret, upper: bool) -> Secret:
    lower = factor.mT if upper else factor
    return _solve_triangular(lower.mT, _solve_triangular(lower, b, upper=False), upper=True)


@rule(aten.cholesky_inverse.default)
def _cholesky_inverse(factor: Secret, upper: bool) -> Secret:
    _check(factor)
    return _cholesky_solve(_identity(factor), factor, upper)


class _DetFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, a: torch.Tensor) -> torch.Tensor:
        det, cofactors, _ = _DET(a)
        context.save_for_backward(a, det, cofactors)
        return det

    @staticmethod
    def backward(context: Any, g: torch.Tensor) -> torch.Tensor:
        a, det, cofactors = context.saved_tensors
        if (
            torch.is_grad_enabled()
        ):  # This form can be differentiated again, unless `a` is singular.
            cofactors = det[..., None, None] * torch.linalg.inv(a).mT
        return g[..., None, None] * cofactors


class _SlogdetFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        context.save_for_backward(a)
        sign, logarithm, *_ = _SLOGDET(a)
        return sign, logarithm

    @staticmethod
    def backward(context: Any, _: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        return g[..., None, None] * torch.linalg.inv(*context.saved_tensors).mT


class _SolveFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x, _, _, info = _SOLVE(a, b)
        context.save_for_backward(a, x)
        return x, info

    @staticmethod
    def backward(context: Any, g: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        a, x = context.saved_tensors
        of_b, _ = _SolveFunction.apply(a.mT, g)
        return -of_b @ x.mT, of_b


composite(aten.linalg_det.default)(_DetFunction.apply)
composite(aten.linalg_slogdet.default)(_SlogdetFunction.apply)


@composite(aten.linalg_solve_ex.default)
def _differentiable_solve(
    a: torch.Tensor, b: torch.Tensor, *, left: bool = True, check_errors: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        require(left, "with left=False, the right-hand side must be a matrix")
        x, info = _SolveFunction.apply(a, b[..., None])
        return x[..., 0], info
    x, info = _SolveFunction.apply(a, b) if left else _SolveFunction.apply(a.mT, b.mT)
    return x if left else x.mT, info
