"""Integers of 8 and 16 bits, which a replay holds as int32, and the rules for shifting bits."""

from typing import Any

import numpy as np

from glovebox.core.secret import Secret, as_secret
from glovebox.core.types import INT32
from glovebox.ops.elementwise import clip
from glovebox.primitives.index import gather
from glovebox.tensorflow.rules.registry import RuleContext, rule

NARROW = ("int8", "int16", "uint8", "uint16")


def wrapped(x: Secret, dtype: str) -> Secret:
    """The int32 values that are left of `x` in one of the NARROW dtypes."""
    limits = np.iinfo(dtype)
    return ((x.astype(INT32) - limits.min) & (limits.max - limits.min)) + limits.min


@rule("LeftShift", "RightShift")
def _shift(context: RuleContext, x: Any, bits: Any) -> Any:
    """As on TensorFlow's CPU, the number of bits is clipped to the dtype's width."""
    x, most = as_secret(x), 8 * context.dtype.itemsize - 1
    powers = as_secret(np.left_shift(1, np.arange(most + 1, dtype=x.dtype), dtype=x.dtype))
    bits = clip(bits, 0, most)
    if context.op.type == "LeftShift":
        return x * gather(powers, bits)
    # In two parts, as the highest power of two overflows.
    return x // gather(powers, bits // 2) // gather(powers, bits - bits // 2)
