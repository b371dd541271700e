"""What native/steps/normal.h computes, for an enclave without the C++ core."""

import math

import numpy as np

from glovebox.core.types import Array


def box_muller(words: Array, out: Array) -> None:
    """Random words to standard normal values. Small words give the tails, and lose no bits."""
    sizes, turns = words.reshape(2, -1)
    radii = np.sqrt(-2 * np.log((sizes + 0.5) * 2.0**-64))
    angles = (((turns >> 12) + 0.5) * 2.0**-52 - 0.5) * math.pi
    out.reshape(2, -1)[...] = radii * [np.cos(angles) * (1 - 2.0 * (turns & 1)), np.sin(angles)]
