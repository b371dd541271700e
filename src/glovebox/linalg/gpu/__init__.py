"""`gb.linalg` for arrays on a CUDA device. CuPy is imported by the first computation."""

from glovebox.linalg.gpu.exchange import owns
from glovebox.linalg.gpu.functions import (
    cholesky,
    det,
    inv,
    logdet_inverse,
    slogdet,
    solve,
    solve_triangular,
)

__all__ = [
    "cholesky",
    "det",
    "inv",
    "logdet_inverse",
    "owns",
    "slogdet",
    "solve",
    "solve_triangular",
]
