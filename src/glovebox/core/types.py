"""The public part of a tensor: its shape and dtype."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glovebox.errors import ShapeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ["?", "i4", "i8", "f4", "f8"])
DTYPES: dict[str, DType] = {dtype.name: dtype for dtype in (BOOL, INT32, INT64, FLOAT32, FLOAT64)}
MAX_RANK = 32
MAX_ELEMENTS = 2**48


class TensorType(NamedTuple):
    """A shape and a dtype. The shape holds None only while a framework traces (see `pending`)."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


def check_shape(shape: Shape) -> None:
    """Refuse a shape that NumPy could not represent, even if it has no elements."""
    if len(shape) > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
    if shape and min(shape) < 0:
        raise ShapeError(f"sizes cannot be negative, got {shape}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ShapeError(f"shape {shape} is too large")


def named_dtype(name: str) -> DType:
    if name not in DTYPES:
        raise ShapeError(f"dtype {name} is not supported; use one of {', '.join(DTYPES)}")
    return DTYPES[name]


def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(shape == shapes[0] or not shape for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        others = set(sizes) - {1}
        if len(others) > 1:
            raise ShapeError(
                f"shapes {' and '.join(map(str, shapes))} do not broadcast: "
                "from the last axis back, sizes must be equal or 1"
            )
        result.append(others.pop() if others else 1)
    return tuple(result)


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShapeError(message)
