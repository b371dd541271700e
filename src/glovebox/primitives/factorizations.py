"""Inverses, determinants, solvers and the Cholesky factor, on stacks of matrices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from glovebox.core import native
from glovebox.core.expr import Expr, constant
from glovebox.core.op import Op
from glovebox.core.types import BOOL, Array, Shape, require
from glovebox.primitives.matrix import MatrixPrimitive
from glovebox.primitives.select import mask

# Moving and pivoting an element takes about as long as this many operations.
_ELEMENT_COST = 30
_VECTOR_BYTES = 64
# Up to this size the core may put one matrix in each lane of a vector.
_LANE_SIZE = 32
# Up to this size it may work on four matrices at once.
_TEAM_SIZE = 48
# Beside a larger matrix it holds a panel of columns, the pivots' rows and some lists of numbers.
_PANEL_ROWS = 40
# From this size on, threads share the strips of a matrix in the kernels of native/guarded/, which
# then serve unguarded values too.
_SHARED_SIZE, _STRIP_COLUMNS = 768, 192
# Two sorting networks for the pivots of a strip.
_SORTING_BYTES = 80 << 10

Exprs = Sequence[Expr]
# The core's kernels. Without the core, `numpy_kernels.linalg` replaces this.
core_kernels: Callable[[], Any] = functools.cache(native.kernels)


def lapack_for(n: int) -> Any:
    """The kernels to use in place of the core's, if any. `numpy_kernels.linalg` replaces this."""
    return None


def _kernels(a: Array) -> Any:
    n, core = a.shape[-1], core_kernels()
    return lapack_for(n) or (core.guarded if n >= _SHARED_SIZE else core)


@functools.cache
def _twin(op: Op) -> Op:
    twin: Op = type(type(op).__name__, (type(op),), {"guarded": True})()
    return twin


def _triangle(x: Expr, lower: bool) -> Expr:
    ones = np.tri(x.shape[-1], dtype=bool)
    return mask(x, constant(ones if lower else ones.T, x, BOOL))


class _Square(MatrixPrimitive):
    """An op on a square matrix, which takes `cubic` times n^3 operations."""

    cubic = 2.0
    guarded = False  # Whether it is the twin that runs the kernels of native/guarded/.

    def constant_time(self, *guarded: bool) -> Op | None:
        # A subclass from elsewhere may compute in another way, so it has to answer for itself.
        return _twin(self) if type(self).__module__ == __name__ else None

    def _core(self, a: Array) -> Any:
        return native.kernels().guarded if self.guarded else _kernels(a)

    def _side(self, a: Shape) -> int:
        require(a[0] == a[1], f"the matrices must be square, not {a[0]} x {a[1]}")
        return a[0]

    def output_shapes(self, a: Shape) -> Sequence[Shape]:
        return [(self._side(a),) * 2]

    def flops(self, a: Shape, b: Shape = (0, 0)) -> int:
        n, m = a[0], b[1]
        if not self.guarded and lapack_for(n):  # LAPACK has threads of its own.
            return 0
        if not self.cubic and n > _LANE_SIZE and m:  # A triangle is read in place, just once.
            return n * n * m // 2
        return int(self.cubic * n**3) + 2 * n * n * m + _ELEMENT_COST * (n * (n + m) + 4)

    def parts(self, a: Shape, b: Shape = (0, 0)) -> int:
        columns = a[0] if self.cubic else b[1]
        return -(-columns // _STRIP_COLUMNS) if a[0] >= _SHARED_SIZE and columns else 1

    def workspace(self, itemsize: int, a: Shape, b: Shape = (0, 0)) -> int:
        n, m, lanes = a[0], b[1], _VECTOR_BYTES // itemsize
        rows = n + -n % lanes
        if not self.guarded and (lapack := lapack_for(n)):
            return int(lapack.workspace(itemsize, n, m))
        if n >= _SHARED_SIZE or (self.guarded and max(n, m) > _LANE_SIZE):
            # Padded strips of the matrix and of b or the identity, panels, and the networks.
            strips = rows * ((n * bool(self.cubic) + (m or n)) * 4 // 3 + 64)
            networks = 12 * n * (n.bit_length() + 1) + _SORTING_BYTES
            return (strips + 2 * _PANEL_ROWS * (n + 128)) * itemsize + networks
        # As in native/lanes.h, columns.h and matrix.h, for the widest vectors.
        in_lanes = n * (n + max(n, m) + 2) * lanes if max(n, m) <= _LANE_SIZE else 0
        matrices = (rows + _PANEL_ROWS) * (n + 2 * lanes) * (4 if n <= _TEAM_SIZE else 1)
        return max(in_lanes, matrices + rows * (m + 2 * lanes)) * itemsize


def _invert(core: Any, threads: int, a: Array, inverse: Array, log: Array | None = None) -> None:
    if a.size:
        core.invert(a, inverse, np.empty(0, a.dtype) if log is None else log, threads)
    elif log is not None:
        log.fill(0)


def _eliminate(core: Any, threads: int, a: Array, *sides: Array, **forms: Array) -> None:
    """LU, for the `sides` b and x of a system, or the determinant's `sign`, `log` or `value`."""
    if not a.size:
        for form, out in forms.items():
            out.fill(form != "log")
        return
    b, x = sides or [np.empty((*a.shape[:2], 0), a.dtype)] * 2
    outputs = [forms.get(form, np.empty(0, a.dtype)) for form in ("sign", "log", "value")]
    core.solve(a, b, x, *outputs, threads)


class Inverse(_Square, name="inv"):
    """The inverse; all NaN for a matrix that is singular or not finite."""

    def compute(self, a: Array, out: Sequence[Array], threads: int = 1) -> None:
        _invert(self._core(a), threads, a, out[0])

    def partials(self, cotangents: Any, outputs: Exprs, inputs: Exprs) -> Any:
        turned = outputs[-1].mT
        return [-(turned @ cotangents[-1] @ turned)]


class LogdetInverse(Inverse, name="logdet_inverse"):
    """log|det| and the inverse, from one pivoted elimination."""

    def output_shapes(self, a: Shape) -> Sequence[Shape]:
        return [(), *super().output_shapes(a)]

    def compute(self, a: Array, out: Sequence[Array], threads: int = 1) -> None:
        _invert(self._core(a), threads, a, out[1], out[0])

    def partials(self, cotangents: Any, outputs: Exprs, inputs: Exprs) -> Any:
        terms = [] if cotangents[1] is None else super().partials(cotangents, outputs, inputs)
        if cotangents[0] is not None:
            terms.append(cotangents[0][..., None, None] * outputs[1].mT)
        return [sum(terms[1:], terms[0])]


class Slogdet(_Square, name="slogdet"):
    """The determinant's sign and log|det|: 0 and -inf if singular, NaN if not finite."""

    cubic = 2 / 3

    def output_shapes(self, a: Shape) -> Sequence[Shape]:
        self._side(a)
        return [(), ()]

    def compute(self, a: Array, out: Sequence[Array], threads: int = 1) -> None:
        _eliminate(self._core(a), threads, a, sign=out[0], log=out[1])

    def partials(self, cotangents: Any, outputs: Exprs, inputs: Exprs) -> Any:
        g = cotangents[1]
        return [None if g is None else g[..., None, None] * inverse(inputs[0]).mT]


class Determinant(Slogdet, name="det"):
    """The determinant. Its gradient is the matrix of cofactors."""

    def output_shapes(self, a: Shape) -> Sequence[Shape]:
        return super().output_shapes(a)[:1]

    def compute(self, a: Array, out: Sequence[Array], threads: int = 1) -> None:
        _eliminate(self._core(a), threads, a, value=out[0])

    def partials(self, cotangents: Any, outputs: Exprs, inputs: Exprs) -> Any:
        return [cotangents[0][..., None, None] * adjugate(inputs[0]).mT]


class Adjugate(_Square, name="adjugate"):
    """The transposed cofactors, of a singular matrix too. There its own gradient is NaN."""

    def workspace(self, itemsize: int, a: Shape, b: Shape = (0, 0)) -> int:
        return super().workspace(itemsize, a, a)

    def compute(self, a: Array, out: Sequence[Array], threads: int = 1) -> None:
        self._core(a).adjugate(a, out[0], threads)

    def partials(self, cotangents: Any, outputs: Exprs, inputs: Exprs) -> Any:
        g, turned = cotangents[0], inverse(inputs[0]).mT
        trace = (g * outputs[0]).sum((g.ndim - 2, g.ndim - 1))
        return [trace[..., None, None] * turned - turned @ g @ outputs[0].mT]


class Solve(_Square, name="solve"):
    """x with a @ x = b, by pivoted LU; all NaN if `a` is singular or not finite."""

    cubic = 2 / 3

    def output_shapes(self, a: Shape, b: Shape) -> Sequence[Shape]:  # type: ignore[override]
        require(
            self._side(a) == b[0],
            f"the right side needs {a[0]} rows, not {b[0]}. For a stack of vectors, pass "
            "b[..., None]",
        )
        return [b]

    def compute(self, a: Array, b: Array, out: Sequence[Array], threads: int = 1) -> None:
        _eliminate(self._core(a), threads, a, b, out[0])

    def partials(self, cotangents: Any, outputs: Exprs, inputs: Exprs) -> Any:
        for_b = solve(inputs[0].mT, cotangents[0])
        return [-(for_b @ outputs[0].mT), for_b]


class SolveLower(Solve, name="solve_lower"):
    """x with t @ x = b for the lower triangle t of `a`; all NaN if t is singular or not finite."""

    cubic = 0
    lower: ClassVar[bool] = True

    def compute(self, a: Array, b: Array, out: Sequence[Array], threads: int = 1) -> None:
        self._core(a).solve_triangular(a, b, out[0], self.lower, threads)

    def partials(self, cotangents: Any, outputs: Exprs, inputs: Exprs) -> Any:
        other = solve_upper if self.lower else solve_lower
        for_b = other(inputs[0].mT, cotangents[0])
        return [_triangle(-(for_b @ outputs[0].mT), self.lower), for_b]


class SolveUpper(SolveLower, name="solve_upper"):
    """x with t @ x = b for the upper triangle t of `a`; all NaN if t is singular or not finite."""

    lower = False


class Cholesky(_Square, name="cholesky"):
    """The lower factor, from the lower triangle; all NaN unless positive definite."""

    cubic = 1 / 3

    def compute(self, a: Array, out: Sequence[Array], threads: int = 1) -> None:
        self._core(a).cholesky(a, out[0], threads)

    def partials(self, cotangents: Any, outputs: Exprs, inputs: Exprs) -> Any:
        """L^-T S L^-1, where S is half of the lower triangle of L^T G, mirrored."""
        upper = outputs[0].mT
        lower = _triangle(upper @ _triangle(cotangents[0], True), True)
        diagonal = _triangle(lower, False)
        half = solve_upper(upper, (lower + lower.mT - diagonal) / 2)
        return [solve_upper(upper, half.mT)]


inverse = Inverse()
logdet_inverse = LogdetInverse()
slogdet = Slogdet()
determinant = Determinant()
adjugate = Adjugate()
solve = Solve()
solve_lower = SolveLower()
solve_upper = SolveUpper()
cholesky = Cholesky()
