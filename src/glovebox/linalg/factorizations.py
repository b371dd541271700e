"""Our matrix ops: shape rule, cost, computation and gradient of each."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from glovebox.core import native
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import Array, Shape, require
from glovebox.errors import UnsupportedError
from glovebox.linalg import lapack
from glovebox.linalg.matrix_op import MatrixOp
from glovebox.ops.select import mask
from glovebox.ops.shape import moveaxis

# From here LAPACK has nearly caught up, and it can put many threads to work on one matrix.
_LAPACK_SIZE = 768
# Moving and pivoting an element takes about as long as this many operations.
_ELEMENT_COST = 30
_VECTOR_BYTES = 64
# Up to this size the core may put one matrix in each lane of a vector.
_LANE_SIZE = 32
# Beside a larger matrix it holds a panel of columns, the pivots' rows and some lists of numbers.
_PANEL_ROWS = 40

Secrets = Sequence[Secret]


@functools.cache
def _native() -> Any:
    """The kernels for this processor's best instruction set, if the C++ core was built."""
    if native.kernels() is None:
        if not lapack.is_available():
            raise UnsupportedError("gb.linalg needs Glovebox's C++ core or LAPACK")
        logging.getLogger("glovebox").warning(
            "Glovebox was built without its C++ core, so gb.linalg is slow on small matrices. "
            "Install a C++17 compiler, and then Glovebox again."
        )
    return native.kernels()


def _uses_lapack(n: int) -> bool:
    return (n >= _LAPACK_SIZE or _native() is None) and lapack.is_available()


def _kernels(a: Array) -> Any:
    return lapack if _uses_lapack(a.shape[-1]) else _native()


def _transposed(x: Secret) -> Secret:
    return moveaxis(x, -1, -2)


def _triangle(x: Secret, lower: bool) -> Secret:
    ones = np.tri(x.shape[-1], dtype=bool)
    return mask(x, as_secret(ones if lower else ones.T))


class _Square(MatrixOp):
    """An op on a square matrix, which takes `flops` times n^3 operations."""

    takes_batches = True
    flops = 2.0

    def _side(self, a: Shape) -> int:
        require(a[0] == a[1], f"the matrices must be square, not {a[0]} x {a[1]}")
        return a[0]

    def output_shapes(self, a: Shape) -> Sequence[Shape]:
        return [(self._side(a),) * 2]

    def cost(self, a: Shape, b: Shape = (0, 0)) -> int:
        n, m = a[0], b[1]
        if _uses_lapack(n):  # LAPACK has threads of its own.
            return 0
        return int(self.flops * n**3) + 2 * n * n * m + _ELEMENT_COST * (n * (n + m) + 4)

    def _workspace(self, itemsize: int, a: Shape, b: Shape = (0, 0)) -> int:
        n, m = a[0], b[1]
        if _uses_lapack(n):
            return lapack.workspace(itemsize, n, m)
        # As in native/lanes.h and native/matrix.h, for the widest vectors.
        lanes = _VECTOR_BYTES // itemsize
        in_lanes = n * (n + m) * lanes if max(n, m) <= _LANE_SIZE else 0
        rows = n + -n % lanes
        in_blocks = (rows + _PANEL_ROWS) * (n + 2 * lanes) + rows * (m + 2 * lanes)
        return max(in_lanes, in_blocks) * itemsize


def _invert(a: Array, inverse: Array, log: Array | None = None) -> None:
    if a.size:
        _kernels(a).invert(a, inverse, np.empty(0, a.dtype) if log is None else log)
    elif log is not None:
        log.fill(0)


def _eliminate(a: Array, b: Array | None = None, x: Array | None = None, **forms: Array) -> None:
    """LU, for the solution `x`, or for the determinant's `sign`, `log` or `value`."""
    if not a.size:
        for form, out in forms.items():
            out.fill(form != "log")
        return
    if b is None:
        b = x = np.empty((*a.shape[:2], 0), a.dtype)
    unwanted = np.empty(0, a.dtype)
    _kernels(a).solve(a, b, x, *[forms.get(form, unwanted) for form in ("sign", "log", "value")])


class Inverse(_Square):
    """The inverse; all NaN for a matrix that is singular or not finite."""

    def compute(self, a: Array, out: Sequence[Array]) -> None:
        _invert(a, out[0])

    def gradient(self, cotangents: Any, outputs: Secrets, inputs: Secrets) -> Any:
        turned = _transposed(outputs[-1])
        return [-(turned @ cotangents[-1] @ turned)]


class LogdetInverse(Inverse):
    """log|det| and the inverse, from one pivoted elimination."""

    def output_shapes(self, a: Shape) -> Sequence[Shape]:
        return [(), *super().output_shapes(a)]

    def compute(self, a: Array, out: Sequence[Array]) -> None:
        _invert(a, out[1], out[0])

    def gradient(self, cotangents: Any, outputs: Secrets, inputs: Secrets) -> Any:
        shares = [] if cotangents[1] is None else super().gradient(cotangents, outputs, inputs)
        if cotangents[0] is not None:
            shares.append(cotangents[0][..., None, None] * _transposed(outputs[1]))
        return [sum(shares[1:], shares[0])]


class Slogdet(_Square):
    """The determinant's sign and log|det|: 0 and -inf if singular, NaN if not finite."""

    flops = 2 / 3

    def output_shapes(self, a: Shape) -> Sequence[Shape]:
        self._side(a)
        return [(), ()]

    def compute(self, a: Array, out: Sequence[Array]) -> None:
        _eliminate(a, sign=out[0], log=out[1])

    def gradient(self, cotangents: Any, outputs: Secrets, inputs: Secrets) -> Any:
        g = cotangents[1]
        return [None if g is None else g[..., None, None] * _transposed(inverse(inputs[0]))]


class Determinant(Slogdet):
    """The determinant. Its gradient is NaN at a singular matrix."""

    def output_shapes(self, a: Shape) -> Sequence[Shape]:
        return super().output_shapes(a)[:1]

    def compute(self, a: Array, out: Sequence[Array]) -> None:
        _eliminate(a, value=out[0])

    def gradient(self, cotangents: Any, outputs: Secrets, inputs: Secrets) -> Any:
        return super().gradient([None, cotangents[0] * outputs[0]], outputs, inputs)


class Solve(_Square):
    """x with a @ x = b, by pivoted LU; all NaN if `a` is singular or not finite."""

    flops = 2 / 3

    def output_shapes(self, a: Shape, b: Shape) -> Sequence[Shape]:  # type: ignore[override]
        require(
            self._side(a) == b[0],
            f"the right side needs {a[0]} rows, not {b[0]}. For a stack of vectors, pass "
            "b[..., None]",
        )
        return [b]

    def compute(self, a: Array, b: Array, out: Sequence[Array]) -> None:
        _eliminate(a, b, out[0])

    def gradient(self, cotangents: Any, outputs: Secrets, inputs: Secrets) -> Any:
        for_b = solve(_transposed(inputs[0]), cotangents[0])
        return [-(for_b @ _transposed(outputs[0])), for_b]


class SolveTriangular(Solve):
    """x with t @ x = b for one triangle t of `a`; all NaN if t is singular or not finite."""

    flops = 0

    def __init__(self, lower: bool) -> None:
        self.lower = lower

    def compute(self, a: Array, b: Array, out: Sequence[Array]) -> None:
        _kernels(a).solve_triangular(a, b, out[0], self.lower)

    def gradient(self, cotangents: Any, outputs: Secrets, inputs: Secrets) -> Any:
        other = solve_upper if self.lower else solve_lower
        for_b = other(_transposed(inputs[0]), cotangents[0])
        return [_triangle(-(for_b @ _transposed(outputs[0])), self.lower), for_b]


class Cholesky(_Square):
    """The lower factor, from the lower triangle; all NaN unless positive definite."""

    flops = 1 / 3

    def compute(self, a: Array, out: Sequence[Array]) -> None:
        _kernels(a).cholesky(a, out[0])

    def gradient(self, cotangents: Any, outputs: Secrets, inputs: Secrets) -> Any:
        """L^-T S L^-1, where S is half of the lower triangle of L^T G, mirrored."""
        upper = _transposed(outputs[0])
        lower = _triangle(upper @ _triangle(cotangents[0], True), True)
        diagonal = _triangle(lower, False)
        half = solve_upper(upper, (lower + _transposed(lower) - diagonal) / 2)
        return [solve_upper(upper, _transposed(half))]


inverse = Inverse()._register("inv")
logdet_inverse = LogdetInverse()._register("logdet_inverse")
slogdet = Slogdet()._register("slogdet")
determinant = Determinant()._register("det")
solve = Solve()._register("solve")
solve_lower = SolveTriangular(True)._register("solve_lower")
solve_upper = SolveTriangular(False)._register("solve_upper")
cholesky = Cholesky()._register("cholesky")
