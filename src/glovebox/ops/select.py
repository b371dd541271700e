"""Choosing between values, and converting between dtypes."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from glovebox.core.column_methods import find_column_method
from glovebox.core.function import function
from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import BOOL
from glovebox.errors import ShapeError
from glovebox.ops.meaning import chosen, same_width, takes_last_axis
from glovebox.ops.operands import promote
from glovebox.primitives.select import Cast, Where


@function
def astype(x: Any, dtype: DTypeLike) -> Secret:
    """Convert to bool, int32, int64, float32 or float64.

    Floats become integers by truncation, saturating at the type's limits. NaN becomes 0.
    """
    secret = as_secret(x)
    try:
        wanted = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    except TypeError:
        raise ShapeError(f"{dtype!r} is not a dtype") from None
    return secret if wanted == secret.dtype else Cast(wanted.name)(secret)


@function
def where(condition: Any, x: Any, y: Any) -> Secret:
    """`x` where `condition` holds, and `y` elsewhere."""
    condition = astype(condition, BOOL)
    if isinstance(x, str) or isinstance(y, str):
        named: Secret = find_column_method("where")(x, condition, y)
        return named
    x, y = same_width([x, y])
    if any(takes_last_axis(side) and side.ndim == condition.ndim + 1 for side in (x, y)):
        condition = condition[..., None]  # It chooses whole ids or texts.
    return chosen(condition, x, y, Where()(condition, *promote(x, y)))
