"""The mean and standard deviation of a column, gathered batch by batch."""

import math

import numpy as np

_STEP = 1 << 16


class Moments:
    """The mean and population standard deviation of the finite values added so far.

    No square of a raw value is ever formed, so neither huge nor tiny values spoil the result, and
    a constant column has a deviation of exactly zero.
    """

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self.std = 0.0

    def add(self, array: np.ndarray) -> None:
        flat = array.reshape(-1)
        for start in range(0, len(flat), _STEP):
            values = flat[start : start + _STEP].astype(np.float64)
            finite = np.isfinite(values)
            if finite.any():
                self._add_finite(values if finite.all() else values[finite])

    def _add_finite(self, values: np.ndarray) -> None:
        # Dividing by a power of two is exact.
        scale = math.ldexp(1.0, math.frexp(max(values.max(), -values.min()))[1] - 1)
        values /= scale
        bound, origin = float(np.abs(values).max()), float(values[0])
        values -= origin
        mean = max(-bound, min(bound, origin + float(values.mean()))) * scale
        std = min(bound, float(values.std())) * scale

        new = len(values) / (self.count + len(values))
        old = self.count / (self.count + len(values))
        half_gap = mean / 2 - self.mean / 2
        between = 2 * math.sqrt(old * new) * half_gap
        self.std = math.hypot(math.sqrt(old) * self.std, math.sqrt(new) * std, between)
        self.mean = self.mean + new * half_gap + new * half_gap if self.count else mean
        self.count += len(values)
