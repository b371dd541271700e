"""Rules for `tf.linalg`: bands, diagonals, determinants, inverses and solvers.

TensorFlow raises on a singular matrix. That would tell the host of one, so these give NaN.
"""

import math
from typing import Any

import numpy as np

from glovebox import linalg
from glovebox.core.secret import Secret, as_secret
from glovebox.errors import UnsupportedError
from glovebox.ops import shape as s
from glovebox.ops.select import where
from glovebox.primitives.select import mask
from glovebox.tensorflow.rules.registry import RuleContext, rule, simple_rules, static

simple_rules(
    {
        "Cholesky": linalg.cholesky,
        "LogMatrixDeterminant": lambda a: list(linalg.slogdet(a)),
        "MatrixDeterminant": linalg.det,
    }
)


def _oriented(context: RuleContext, a: Any) -> Any:
    """The adjoint of a real matrix is its transpose."""
    return a.mT if context.attr("adjoint") else a


@rule("MatrixInverse")
def _inverse(context: RuleContext, a: Secret) -> Any:
    return linalg.inv(_oriented(context, a))


@rule("MatrixSolve")
def _solve(context: RuleContext, a: Any, b: Any) -> Any:
    return linalg.solve(_oriented(context, a), b)


@rule("MatrixTriangularSolve")
def _solve_triangular(context: RuleContext, a: Any, b: Any) -> Any:
    lower = context.attr("lower") != context.attr("adjoint")
    return linalg.solve_triangular(_oriented(context, a), b, lower=lower)


@rule("MatrixBandPart")
def _band(context: RuleContext, x: Secret, below: Any, above: Any) -> Secret:
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    low, high = (math.inf if static(count) < 0 else static(count) for count in (below, above))
    return mask(x, as_secret((-low <= offsets) & (offsets <= high)))


def _require_main_diagonal(offset: Any) -> None:
    if np.any(static(offset)):
        raise UnsupportedError("a diagonal other than the main one")


@rule("MatrixDiagPartV3")
def _diagonal(context: RuleContext, x: Secret, offset: Any, fill: Any) -> Secret:
    _require_main_diagonal(offset)
    positions = np.arange(min(x.shape[-2:]))
    return x[..., positions, positions]


@rule("MatrixDiagV3")
def _diagonal_matrix(
    context: RuleContext, x: Any, offset: Any, rows: Any, cols: Any, fill: Any
) -> Any:
    _require_main_diagonal(offset)
    if not {static(rows), static(cols)} <= {-1, x.shape[-1]}:
        raise UnsupportedError("a matrix that is not square")
    return where(np.eye(x.shape[-1], dtype=bool), s.expand_dims(x, -1), fill)


@rule("MatrixSetDiagV3")
def _set_diagonal(context: RuleContext, x: Any, diagonal: Any, offset: Any) -> Secret:
    _require_main_diagonal(offset)
    rows, columns = x.shape[-2:]
    spread = s.expand_dims(diagonal, -1 if rows <= columns else -2)
    return where(np.eye(rows, columns, dtype=bool), spread, x)
