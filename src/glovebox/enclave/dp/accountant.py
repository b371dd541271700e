"""How much privacy a run spends: Renyi divergences of the Poisson-sampled Gaussian mechanism.

The divergence is that of Mironov, Talwar and Zhang (2019), and the conversion to epsilon and delta
that of Canonne, Kamath and Steinke (2020).
"""

import bisect
import functools
import math

import numpy as np

from glovebox.core.gaussian_dp import MAX_NOISE, TRUNCATION, least_noise
from glovebox.core.types import Array
from glovebox.errors import PolicyError

# Renyi orders. Each band has one integration grid, which must be wide enough for its top order.
_BANDS = (1 + np.arange(1, 100) / 10, np.arange(11.0, 64), 2.0 ** np.arange(7, 11))
_ORDERS = np.concatenate(_BANDS)
# The part of delta that pays for batches that are cut to their capacity.
_OVERFLOW = 0.01


def capacity(rows: int, rate: float, steps: int, delta: float) -> int:
    """A batch size that any row's others are unlikely to fill in any step. Delta pays if they do.

    The others' samples are independent of that row. Given any that leave it a slot in every step,
    nothing is cut and `epsilon` holds. So the chance adds to delta with no factor of e^epsilon.
    """
    others, most = rows - 1, math.log(_OVERFLOW * delta / steps)

    def is_enough(size: int) -> bool:
        # Each further term of the binomial tail is at most `ratio` times the one before.
        ratio = (others - size) * rate / ((size + 1) * (1 - rate))
        ways = math.lgamma(rows) - math.lgamma(size + 1) - math.lgamma(rows - size)
        first = ways + size * math.log(rate) + (others - size) * math.log1p(-rate)
        return first - math.log1p(-ratio) <= most

    return bisect.bisect_left(range(rows), True, math.ceil(rate * rows), key=is_enough)


def _log_moments(orders: Array, noise: float, rate: float) -> Array:
    """log E[(1 - rate + rate * likelihood ratio) ** order], over the noise without the row.

    The integrand is smooth and dies out at both ends, so the trapezoid rule is exact to rounding.
    """
    step = min(noise, 1) / 2
    z = np.arange(-12, orders[-1] / noise + 12, step)
    with np.errstate(divide="ignore", under="ignore"):
        ratio = np.logaddexp(np.log1p(-rate), math.log(rate) + (z - 0.5 / noise) / noise)
        logs = orders[:, None] * ratio - z * z / 2
        top = logs.max(1)
        total = np.exp(np.maximum(logs - top[:, None], -200)).sum(1)
    found: Array = top + np.log(total * step / math.sqrt(2 * math.pi))
    return found + 1e-14  # Rounding must not work in the host's favour, however many the steps.


def epsilon(noise: float, rate: float, steps: int, delta: float) -> float:
    """What `steps` noisy sums spend, when each takes each row with probability `rate`."""
    delta *= 1 - _OVERFLOW
    delta -= steps * rate * math.exp(-(max(0, TRUNCATION - 1 / noise) ** 2) / 2)
    if delta <= 0:
        return math.inf
    moments = np.concatenate([_log_moments(band, noise, rate) for band in _BANDS])
    slack = np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1)
    least = float((steps * moments / (_ORDERS - 1) + slack).min())
    return math.inf if math.isnan(least) else max(0.0, least)


@functools.lru_cache(256)
def calibrate(target: float, rate: float, steps: int, delta: float) -> float:
    """The least noise multiplier, within 0.1%, for which `epsilon` is at most `target`."""
    if (least := epsilon(MAX_NOISE, rate, steps, delta)) > target:
        raise PolicyError(
            f"no amount of noise is known to give epsilon {target:g} at delta {delta:g}. "
            f"Ask for {f'an epsilon above {least:.2g}' if least < math.inf else 'a larger delta'}"
        )
    return least_noise(lambda noise: epsilon(noise, rate, steps, delta) <= target, 1.001)
