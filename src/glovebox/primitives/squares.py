"""A primitive that only the enclave records, when it clips gradients. No program may name it."""

import numpy as np

from glovebox.core.op import Op
from glovebox.core.types import FLOAT32, FLOAT64, Array, TensorType, require


class Squares(Op):
    """Each float32 row's sum of squares, in float64, where none can overflow or underflow."""

    name = "squares"

    def infer(self, x: TensorType) -> TensorType:
        require(len(x.shape) == 2 and x.dtype == FLOAT32, "it takes a float32 matrix")
        return TensorType(x.shape[:1], FLOAT64)

    def scratch(self, out: TensorType, *inputs: TensorType) -> int:
        return super().scratch(out, inputs[0]._replace(dtype=FLOAT64))

    def kernel(self, x: Array, out: Array) -> None:
        np.einsum("ij,ij->i", x, x, out=out, dtype=FLOAT64)
