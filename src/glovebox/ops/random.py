"""The seeds of random ops. The host knows them: they keep nothing secret."""

import secrets
from typing import Any

import numpy as np

from glovebox.core.registry import tracing_front_end
from glovebox.core.secret import Secret, as_secret, constant
from glovebox.core.types import INT64
from glovebox.ops.axes import as_int


def draw_seed(seed: Any) -> Secret:
    """The seed of a random op, fixed now. Inside a traced graph it changes with every run.

    `seed` is None for a fresh one, an integer for a repeatable one, or two integers to use as is.
    """
    if seed is not None and not isinstance(seed, int | np.integer):
        return as_secret(seed)
    number = None if seed is None else as_int(seed, "a seed") % 2**63
    if front := tracing_front_end():
        return as_secret(front.step_seed(number))
    return constant([secrets.randbits(63) if number is None else number, 0], INT64)
