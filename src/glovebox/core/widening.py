"""Maps the dtypes of a user's arrays to the five that the enclave has."""

import numpy as np
from numpy.typing import DTypeLike

from glovebox.core.types import DTYPES, FLOAT32, INT32, INT64, DType
from glovebox.errors import ShapeError

_WIDENED: dict[DType, DType] = {
    **{dtype: dtype for dtype in DTYPES.values()},
    **dict.fromkeys(map(np.dtype, ("i1", "u1", "i2", "u2")), INT32),
    np.dtype("u4"): INT64,
    np.dtype("f2"): FLOAT32,
}


def widen(dtype: DTypeLike) -> DType:
    """The smallest supported dtype that holds every value of `dtype`."""
    found = np.dtype(dtype)
    if (wide := _WIDENED.get(found if found.isnative else found.newbyteorder())) is None:
        raise ShapeError(f"dtype {found} is not supported; convert to one of {', '.join(DTYPES)}")
    return wide
