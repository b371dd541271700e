"""Linear algebra on stacks of matrices: Secrets, NumPy arrays, TensorFlow tensors or GPU arrays."""

from glovebox.linalg.functions import (
    cholesky,
    det,
    inv,
    logdet_inverse,
    slogdet,
    solve,
    solve_triangular,
)
from glovebox.linalg.matrix_op import MatrixOp

__all__ = [
    "MatrixOp",
    "cholesky",
    "det",
    "inv",
    "logdet_inverse",
    "slogdet",
    "solve",
    "solve_triangular",
]
