"""The noise that a call's measurements need. The enclave adds it, and the host predicts it.

Gaussian mechanisms with noise multipliers s_i compose to exactly one with 1 / s^2 = sum 1 / s_i^2,
even if each is chosen after seeing the last. docs/enforcement.md derives the terms for the tails.
"""

import bisect
import math

from glovebox.errors import PolicyError

# Noise multipliers: deviation over clipping norm. What could do with less gets the minimum.
MIN_NOISE, MAX_NOISE = 0.2, 2.0**24
# Sampled noise ends at this many deviations. An output past that reveals a row: delta pays for it.
TRUNCATION = 9.4
# The part of delta that pays for `small_tails`, and the part that is a margin for rounding.
TAILS, _MARGIN = 0.004, 0.001
# The noise is for a norm that is larger by at least this fraction. See `Clipped.error`.
ROUNDING = 2.0**-13
_PRECISION = 1.00001


def delta_at(epsilon: float, noise: float) -> float:
    """The analytic Gaussian bound, and the chance that a large shift passes the noise's end."""
    above, below = (math.erfc((epsilon * noise + x / noise) / math.sqrt(2)) for x in (-0.5, 0.5))
    return (above - math.exp(epsilon) * below) / 2 + math.exp(-((TRUNCATION - 1 / noise) ** 2) / 2)


def small_tails(noise: float, size: int) -> float:
    """The chance that a row which is spread over `size` sums takes one past the noise's end."""
    return 2.5e-18 * math.sqrt(size) / noise


def noise_for(epsilon: float, delta: float) -> float:
    """The least noise multiplier for one measurement that spends all of these."""
    steps, allowed = int(math.log(MAX_NOISE / MIN_NOISE, _PRECISION)), delta * (1 - TAILS - _MARGIN)

    def is_enough(step: int) -> bool:
        return delta_at(min(epsilon, 100), MIN_NOISE * _PRECISION**step) <= allowed

    if (least := bisect.bisect_left(range(steps), True, key=is_enough)) == steps:
        raise PolicyError(f"epsilon {epsilon:g} is too small to measure anything. Ask for more")
    return MIN_NOISE * _PRECISION**least
