"""Random tensors, as pure functions of a seed.

The generator is Philox-4x32-10, laid out as in TensorFlow's stateless ops, so a seeded Keras model
draws the same dropout masks here as in plain Keras. The seed is no key: this is not secrecy.
"""

from glovebox.core.op import Op
from glovebox.core.types import TensorType, named_dtype, require


class Uniform(Op, name="uniform"):
    """Uniform values in [0, 1), from a seed of two integers."""

    shape: tuple[int, ...]
    dtype: str

    def infer(self, seed: TensorType) -> TensorType:
        require(seed.shape == (2,) and seed.dtype.kind == "i", "a seed is two integers")
        dtype = named_dtype(self.dtype)
        require(dtype.kind == "f", "random values are float32 or float64")
        return TensorType(self.shape, dtype)

    def cost(self, out: TensorType, *inputs: TensorType) -> int:
        return 10 * out.size


class Normal(Uniform, name="normal"):
    """Standard normal values, from a seed of two integers, by the Box-Muller transform."""
