"""The noise that a call's measurements need. The enclave adds it, and the host predicts it.

Gaussian mechanisms with noise multipliers s_i compose to exactly one with 1 / s^2 = sum 1 / s_i^2,
even if each is chosen after seeing the last. docs/enforcement.md derives the terms for the tails.
"""

import math
from collections.abc import Callable

from glovebox.errors import PolicyError

# Noise multipliers: deviation over clipping norm. What could do with less gets the minimum.
MIN_NOISE, MAX_NOISE = 0.2, 2.0**24
# Sampled noise ends at this many deviations. An output past that reveals a row: delta pays for it.
TRUNCATION = 9.4
# The part of delta that pays for `small_tails`, and the part that is a margin for rounding.
TAILS, _MARGIN = 0.004, 0.001
# The noise is for a norm that is larger by at least this fraction. See `Clipped.error`.
ROUNDING = 2.0**-13


def least_noise(is_enough: Callable[[float], bool], precision: float) -> float:
    """The least noise multiplier that is enough, to within a factor of `precision`."""
    low, high = MIN_NOISE, MAX_NOISE
    while high > low * precision:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def noise_for(epsilon: float, delta: float) -> float:
    """The noise multiplier for one measurement that spends all of these."""

    def is_enough(noise: float) -> bool:
        loss = min(epsilon, 100)  # The least noise needs no more, and its exponential is finite.
        above, below = (math.erfc((loss * noise + x / noise) / math.sqrt(2)) for x in (-0.5, 0.5))
        past_the_end = math.exp(-((TRUNCATION - 1 / noise) ** 2) / 2)
        return (above - math.exp(loss) * below) / 2 + past_the_end <= delta * (1 - TAILS - _MARGIN)

    if not is_enough(MAX_NOISE):
        raise PolicyError(f"epsilon {epsilon:g} is too small to measure anything. Ask for more")
    return least_noise(is_enough, 1.00001)


def small_tails(noise: float, size: int) -> float:
    """The chance that a row which is spread over `size` sums takes one past the noise's end."""
    return 2.5e-18 * math.sqrt(size) / noise
