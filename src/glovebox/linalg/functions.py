"""The public functions: NumPy's conventions, and the choice between the CPU and a GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from glovebox.core.registry import FUNCTIONS, front_end_of, opaque
from glovebox.core.secret import Secret, as_secret, is_lazy
from glovebox.core.types import FLOAT64, TensorType, require
from glovebox.linalg import dispatch, gpu
from glovebox.primitives import factorizations as ops
from glovebox.primitives.matrix import MatrixPrimitive

F = TypeVar("F", bound=Callable[..., Any])


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


def _public(function: F) -> F:
    FUNCTIONS[f"linalg.{function.__name__}"] = function
    return opaque(function)


def _is_on_gpu(x: object) -> bool:
    return not isinstance(x, np.ndarray | Secret) and not front_end_of(x) and gpu.owns(x)


def _apply(op: MatrixPrimitive, on_gpu: Callable[..., Any], *inputs: Any) -> Any:
    placed = list(map(_is_on_gpu, inputs))
    if not any(placed):
        return dispatch.call(op, *inputs)
    require(all(placed), "one operand is on a GPU and another is not; move them to one device")
    op.output_types([TensorType(tuple(x.shape), FLOAT64) for x in inputs])
    return on_gpu(*inputs)


def _apply_to_right_side(op: MatrixPrimitive, on_gpu: Callable[..., Any], a: Any, b: Any) -> Any:
    if len(b.shape if hasattr(b, "shape") else as_secret(b).shape) != 1:
        return _apply(op, on_gpu, a, b)
    if isinstance(b, list | tuple):
        column: Any = [[entry] for entry in b]
    else:
        column = b[:, None] if _is_on_gpu(b) or is_lazy(b) else np.asarray(b)[:, None]
    return _apply(op, on_gpu, a, column)[..., 0]


@_public
def logdet_inverse(a: Any) -> tuple[Any, Any]:
    """(log|det a|, the inverse of a), from one pivoted factorization.

    A singular matrix gives -inf and NaN. One that is not finite gives NaN for both.
    """
    logdet, inverse = _apply(ops.logdet_inverse, gpu.logdet_inverse, a)
    return logdet, inverse


@_public
def slogdet(a: Any) -> SlogdetResult:
    """(sign, logabsdet). A singular matrix gives 0 and -inf, and one that is not finite NaN."""
    return SlogdetResult(*_apply(ops.slogdet, gpu.slogdet, a))


@_public
def det(a: Any) -> Any:
    """The determinant. Its gradient is the matrix of cofactors, at a singular matrix too."""
    return _apply(ops.determinant, gpu.det, a)


@_public
def inv(a: Any) -> Any:
    """The inverse. A matrix that is singular or not finite gives NaN."""
    return _apply(ops.inverse, gpu.inv, a)


@_public
def solve(a: Any, b: Any) -> Any:
    """x with a @ x = b. `b` is [..., n, k], or one vector [n]. A singular matrix gives NaN."""
    return _apply_to_right_side(ops.solve, gpu.solve, a, b)


@_public
def solve_triangular(a: Any, b: Any, *, lower: bool) -> Any:
    """As `solve`, for the lower or the upper triangle of `a`. The other one is not read."""
    require(isinstance(lower, bool | np.bool_), "solve_triangular: lower must be True or False")
    op = ops.solve_lower if lower else ops.solve_upper
    return _apply_to_right_side(op, lambda a, b: gpu.solve_triangular(a, b, bool(lower)), a, b)


@_public
def cholesky(a: Any) -> Any:
    """The lower L with L @ L.T = a, from the lower triangle of `a`. Its gradient is symmetric.

    A matrix that is not positive definite gives NaN.
    """
    return _apply(ops.cholesky, gpu.cholesky, a)
