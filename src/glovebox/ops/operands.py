"""NumPy's type promotion. Primitives take equal dtypes, so functions convert operands first."""

from typing import Any

import numpy as np

from glovebox.core.registry import find_function
from glovebox.core.secret import Secret, as_secret, constant
from glovebox.core.types import FLOAT64, DType
from glovebox.core.widening import widen


def is_weak(value: object) -> bool:
    """Python's numbers take the precision of the other operand."""
    return isinstance(value, int | float) and not isinstance(value, np.generic | bool)


def convert(value: Any, dtype: DType) -> Secret:
    if is_weak(value):
        with np.errstate(over="ignore"):
            return constant(value, dtype)
    if isinstance(value, Secret) and value.dtype == dtype:
        return value
    converted: Secret = find_function("astype")(value, dtype)
    return converted


def operand(value: Any) -> Any:
    """A Python number, or something with a dtype. A plain array keeps its own, however narrow."""
    is_plain = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return value if is_plain or is_weak(value) else as_secret(value)


def promote(*values: Any) -> list[Secret]:
    """The operands as Secrets of their common dtype."""
    operands = list(map(operand, values))
    dtype = widen(np.result_type(*[getattr(value, "dtype", value) for value in operands]))
    return [convert(value, dtype) for value in operands]


def floating(value: Any) -> Secret:
    """The operand as floats: integers and booleans become float64."""
    secret = as_secret(value)
    return secret if secret.dtype.kind == "f" else convert(secret, FLOAT64)
