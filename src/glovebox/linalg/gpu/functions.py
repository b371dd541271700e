"""The functions on GPU arrays: batch axes, empty shapes, and the choice of a kernel or cuBLAS.

The caller has checked that `a` is [..., n, n], and `b` [..., n, k] with batch axes that broadcast.
"""

from typing import Any

from glovebox.core.types import broadcast_shapes
from glovebox.linalg.gpu import exchange, kernels, vendor


def logdet_inverse(a: Any) -> tuple[Any, Any]:
    logdet, inverse = _invert(a, "logdet", "inverse")
    return logdet, inverse


def slogdet(a: Any) -> tuple[Any, Any]:
    sign, logdet = _invert(a, "sign", "logdet")
    return sign, logdet


def det(a: Any) -> Any:
    return _invert(a, "det")[0]


def inv(a: Any) -> Any:
    return _invert(a, "inverse")[0]


def cholesky(a: Any) -> Any:
    def compute(cupy: Any, a: Any) -> list[Any]:
        if not a.size:
            return [cupy.empty(a.shape, a.dtype)]
        return [vendor.cholesky(cupy, _stack(a)).reshape(a.shape)]

    return exchange.run(compute, a)[0]


def solve(a: Any, b: Any) -> Any:
    def compute(cupy: Any, a: Any, b: Any) -> list[Any]:
        b = _broadcast(cupy, a, b)
        if not b.size:
            return [cupy.empty(b.shape, b.dtype)]
        # cuBLAS does not promise an exact zero pivot for equal rows, so our kernel judges too.
        found = kernels.eliminate(cupy, _stack(a), ["sign"])
        return [vendor.solve(cupy, a, b, regular=True if found is None else found.sign != 0)]

    return exchange.run(compute, a, b)[0]


def solve_triangular(a: Any, b: Any, lower: bool) -> Any:
    def compute(cupy: Any, a: Any, b: Any) -> list[Any]:
        b = _broadcast(cupy, a, b)
        if not b.size:
            return [cupy.empty(b.shape, b.dtype)]
        return [vendor.solve_triangular(cupy, a, b, lower)]

    return exchange.run(compute, a, b)[0]


def _invert(a: Any, *fields: str) -> list[Any]:
    """The named fields of `kernels.Inversion`, with the batch axes of `a`."""

    def compute(cupy: Any, a: Any) -> list[Any]:
        if a.size and (found := kernels.eliminate(cupy, a, fields)):
            return [getattr(found, f) for f in fields]
        batch = a.shape[:-2]
        if a.size:
            found = vendor.invert(cupy, _stack(a), "inverse" in fields)
        else:
            sign, logdet, det = (cupy.full(batch, value, a.dtype) for value in (1, 0, 1))
            found = kernels.Inversion(sign, logdet, det, cupy.empty(a.shape, a.dtype))
        return [getattr(found, f).reshape(a.shape if f == "inverse" else batch) for f in fields]

    return exchange.run(compute, a)


def _stack(a: Any) -> Any:
    return a.reshape(-1, *a.shape[-2:])


def _broadcast(cupy: Any, a: Any, b: Any) -> Any:
    return cupy.broadcast_to(b, broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
